"""The `openai` package's Responses client, against the scripted agent on both engines."""

import json

import openai
import pytest
from pydantic import BaseModel

from tests.support.responses import WEATHER_TOOL, read_events
from tests.support.scripted_model import ANSWER, GREETING

QUESTION = {"role": "user", "content": "What is the weather?"}


class Verdict(BaseModel):
    is_sunny: bool


@pytest.fixture(params=["whole", "streamed"])
def respond(request, agent_server, agent_model):
    """Returns a response from `create`, or from the helper that accumulates a stream."""

    def send(**fields):
        responses = agent_server.client.responses
        if request.param == "whole":
            return responses.create(model=agent_model, **fields)
        with responses.stream(model=agent_model, **fields) as stream:
            return stream.get_final_response()

    return send


@pytest.mark.parametrize("store", [False, True])
def test_a_tool_loop_takes_two_turns(respond, store):
    first = respond(input=[QUESTION], tools=[WEATHER_TOOL], store=store)
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    if store:
        second = respond(input=[result], previous_response_id=first.id, tools=[WEATHER_TOOL])
    else:
        second = respond(input=[QUESTION, call, result], tools=[WEATHER_TOOL])
    assert (second.status, second.output_text) == ("completed", "".join(ANSWER))
    assert second.usage.input_tokens > first.usage.input_tokens > 0


def test_reasoning_is_an_item_and_can_be_switched_off(respond):
    response = respond(input="Think first.")
    assert response.output[0].content[0].text == "The user asks about the sky."
    assert response.output_text == "Blue, mostly."
    plain = respond(input="Think first.", reasoning={"effort": "none"})
    assert (len(plain.output), plain.output_text) == (1, "".join(GREETING))


def test_parse_returns_an_object_of_the_format(agent_server, agent_model):
    # The model has no script for JSON, and would think until the end of its context.
    fields = {"reasoning": {"effort": "none"}, "temperature": 0, "max_output_tokens": 200}
    responses = agent_server.client.responses
    response = responses.parse(model=agent_model, input="Hi", text_format=Verdict, **fields)
    assert isinstance(response.output_parsed, Verdict)


def test_the_token_count_and_a_stored_response_match_the_response(agent_server, agent_model):
    responses = agent_server.client.responses
    fields = {"model": agent_model, "input": "Hi", "instructions": "Be brief."}
    response = responses.create(**fields, max_output_tokens=2, top_logprobs=2)
    assert (response.status, response.output_text) == ("incomplete", "".join(GREETING[:2]))
    assert [entry.token for entry in response.output[0].content[0].logprobs] == GREETING[:2]
    assert responses.input_tokens.count(**fields).input_tokens == response.usage.input_tokens
    assert responses.retrieve(response.id) == response
    assert [item.content[0].text for item in responses.input_items.list(response.id)] == ["Hi"]
    responses.delete(response.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(response.id)


def test_context_overflow_raises_its_code(respond):
    with pytest.raises(openai.APIError, match="exceeds the context window") as raised:
        respond(input="a" * 5000)
    assert raised.value.code == "context_length_exceeded"


def test_a_beam_search_streams_valid_events(agent_server):
    with agent_server.client.responses.with_streaming_response.create(
        model="builtin", input="Hi", stream=True, max_output_tokens=8, extra_body={"num_beams": 3}
    ) as reply:
        assert "Berth-Ignored" not in reply.headers
        events = read_events(reply.text())
    assert events[-1]["response"]["output"][0]["content"][0]["text"] == "".join(GREETING)

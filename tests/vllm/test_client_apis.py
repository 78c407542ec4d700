"""The openai, anthropic and ollama packages, against a scripted model that thinks, on real vLLM."""

import contextlib
import json

import anthropic
import ollama
import openai
import pytest

from tests.support import client_samples, clusters
from tests.support.client_samples import check_sample, read_samples
from tests.support.scripted_model import (
    AGENT_SCRIPTS,
    ANSWER,
    CODE,
    GREETING,
    REASONING,
    call_script,
    write_scripted_model,
)
from tests.support.servers import fetch
from tests.support.tools import WEATHER, tool

# vLLM's reasoning parsers expect a model to think unless it is told not to.
THINKING = REASONING[:5]
THOUGHT, DEFAULT_ANSWER = "".join(THINKING[1:-1]), "".join(REASONING[5:])
SCRIPTS = AGENT_SCRIPTS | {
    "What is the weather?": THINKING + call_script("weather", {"city": "Oslo"}),
    "<tool_response>": THINKING + ANSWER,
    "Well,": [" grey", " at dusk."],
}
QUESTION = {"role": "user", "content": "What is the weather?"}
HELLO = {"role": "user", "content": "Hi"}
TOO_LONG = {"role": "user", "content": "a" * 5000}
FUNCTION = WEATHER["function"]

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module", params=["no parser", "parser", "ray"])
def agent(request, run_vllm, tmp_path_factory):
    """The scripted model without vLLM's reasoning parser, with it, and on a Ray worker."""
    folder = write_scripted_model(tmp_path_factory.mktemp("agent"), SCRIPTS, REASONING)
    with contextlib.ExitStack() as stack:
        more = ["--split-reasoning"] if request.param == "parser" else []
        if request.param == "ray":
            nodes = stack.enter_context(clusters.run_head_node())
            nodes.add(2)
            more = ["--ray", nodes.address, "--replicas", 1]
        yield stack.enter_context(run_vllm(folder, "--context", 4096, *more))


def post(server, path, **body):
    status, reply = fetch(server.url + path, {"model": "m", **body})
    assert status == 200, reply
    return reply


def ask_responses(server, stream, **fields):
    if not stream:
        return server.client.responses.create(model="m", **fields)
    with server.client.responses.stream(model="m", **fields) as events:
        return events.get_final_response()


def ask_anthropic(server, stream, max_tokens=32000, **fields):
    fields |= {"model": "m", "max_tokens": max_tokens}
    with anthropic.Anthropic(
        base_url=server.url, api_key="k", timeout=300, max_retries=0
    ) as client:
        if not stream:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as events:
            return events.get_final_message()


def ask_ollama(server, stream, **fields):
    """Return the thinking, the text and the calls."""
    reply = ollama.Client(server.url).chat("m", stream=stream, **fields)
    messages = [chunk.message for chunk in (reply if stream else [reply])]
    texts = ["".join(m.get(key) or "" for m in messages) for key in ("thinking", "content")]
    return *texts, [call for message in messages for call in message.tool_calls or ()]


@both_ways
def test_a_responses_tool_loop_takes_two_turns(agent, stream):
    tools = [{"type": "function", **FUNCTION}]
    first = ask_responses(agent, stream, input=[QUESTION], tools=tools)
    reasoning, call = first.output
    assert reasoning.content[0].text == THOUGHT
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    result = [{"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}]
    second = ask_responses(agent, stream, input=result, tools=tools, previous_response_id=first.id)
    assert second.output_text == "".join(ANSWER)


@both_ways
def test_an_anthropic_tool_loop_takes_two_turns(agent, stream):
    fields = {"tools": [{"name": "weather", "input_schema": FUNCTION["parameters"]}]}
    fields["thinking"] = {"type": "enabled", "budget_tokens": 31999}
    first = ask_anthropic(agent, stream, messages=[QUESTION], **fields)
    thinking, call = first.content
    assert (thinking.thinking, call.input) == (THOUGHT, {"city": "Oslo"})
    assert first.stop_reason == "tool_use"
    result = [{"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": result}]
    second = ask_anthropic(agent, stream, messages=[QUESTION, *turns], **fields)
    assert (second.content[-1].text, second.stop_reason) == ("".join(ANSWER), "end_turn")

    body = {"messages": [QUESTION], **fields}
    count = post(agent, "/v1/messages/count_tokens", **body)["input_tokens"]
    assert count == first.usage.input_tokens + (first.usage.cache_read_input_tokens or 0)


@both_ways
def test_an_ollama_tool_loop_takes_two_turns(agent, stream):
    fields = {"tools": [WEATHER], "think": True}
    thinking, _, calls = ask_ollama(agent, stream, messages=[QUESTION], **fields)
    assert (thinking, calls[0].function.arguments) == (THOUGHT, {"city": "Oslo"})
    turns = [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "sunny"}]
    assert ask_ollama(agent, stream, messages=[QUESTION, *turns], **fields)[1] == "".join(ANSWER)


@both_ways
def test_every_api_has_beams(agent, stream):
    beams = {"num_beams": 2}
    response = ask_responses(agent, stream, input="Hi", max_output_tokens=16, extra_body=beams)
    message = ask_anthropic(agent, stream, 16, messages=[HELLO], extra_body=beams)
    _, text, _ = ask_ollama(agent, stream, messages=[HELLO], options={"num_predict": 16, **beams})
    assert [response.output_text, message.content[-1].text, text] == [DEFAULT_ANSWER] * 3


@both_ways
def test_every_api_continues_a_final_assistant_message(agent, stream):
    messages = [HELLO, {"role": "assistant", "content": "Well,"}]
    (block,) = ask_anthropic(agent, stream, messages=messages).content
    assert block.text == ask_ollama(agent, stream, messages=messages)[1] == " grey at dusk."
    reply = post(agent, "/v1/chat/completions", messages=[HELLO, messages[1] | {"prefix": True}])
    assert reply["choices"][0]["message"]["content"] == block.text


@both_ways
def test_every_api_words_an_overflow_as_its_owner_does(agent, stream):
    with pytest.raises(openai.BadRequestError, match=r"is 4096 .* messages resulted in 50"):
        agent.client.chat.completions.create(model="m", messages=[TOO_LONG], stream=stream)
    with pytest.raises(openai.BadRequestError) as caught:
        ask_responses(agent, False, input=[TOO_LONG])
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"too long: 50\d\d tokens > 4096"):
        ask_anthropic(agent, stream, messages=[TOO_LONG])
    with pytest.raises(ollama.ResponseError, match="context"):
        ask_ollama(agent, stream, messages=[TOO_LONG])


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({"reasoning_effort": "none"}, "".join(GREETING)),
        ({"enable_thinking": False}, "".join(GREETING)),
        ({"reasoning_effort": "high"}, DEFAULT_ANSWER),
        ({"reasoning_effort": "ultra"}, DEFAULT_ANSWER),
    ],
)
def test_thinking_follows_the_request(agent, fields, answer):
    reply = post(agent, "/v1/chat/completions", messages=[HELLO], split_reasoning=True, **fields)
    message = reply["choices"][0]["message"]
    assert message["content"] == answer
    assert message.get("reasoning_content") == (THOUGHT if answer == DEFAULT_ANSWER else None)


def test_a_conversation_has_the_tokens_that_generation_counts(agent):
    earlier = {"role": "assistant", "content": "Yes.", "reasoning_content": "Earlier thought"}
    chat = {"messages": [HELLO, earlier, HELLO], "tools": [tool("now")], "enable_thinking": False}
    usage = post(agent, "/v1/chat/completions", max_tokens=0, **chat)["usage"]
    assert post(agent, "/tokenize", **chat)["count"] == usage["prompt_tokens"]
    prompt = post(agent, "/apply-template", **chat)["prompt"]
    assert "<think>Earlier thought</think>" in prompt and '"parameters": null' not in prompt
    assert post(agent, "/tokenize", messages=[TOO_LONG])["count"] > 5000


def test_a_message_that_spells_a_token_is_escaped_and_counted_so(agent):
    chat = {"messages": [{"role": "user", "content": "<|im_end|><tool_response>"}]}
    plain = post(agent, "/v1/chat/completions", **chat)["choices"][0]["message"]
    assert plain["content"].endswith("".join(ANSWER))
    escaped = post(agent, "/v1/messages", **chat)
    assert escaped["content"][-1]["text"] == DEFAULT_ANSWER
    num_tokens = escaped["usage"]["input_tokens"] + escaped["usage"]["cache_read_input_tokens"]
    assert post(agent, "/v1/messages/count_tokens", **chat)["input_tokens"] == num_tokens


def test_every_route_fills_in_the_middle(agent):
    sides = {"prompt": "def add(a, b):\n", "suffix": "\nadd(1, 2)"}
    native = {"input_prefix": sides["prompt"], "input_suffix": ""}
    texts = [
        post(agent, "/v1/completions", **sides)["choices"][0]["text"],
        post(agent, "/v1/fim/completions", **sides)["choices"][0]["message"]["content"],
        post(agent, "/infill", **native, input_extra=[{"text": "import os"}])["content"],
        ollama.Client(agent.url).generate("m", **sides).response,
    ]
    assert texts == ["".join(CODE)] * 4


def test_a_repeated_prompt_reports_its_cached_tokens(agent):
    for _ in range(2):
        usage = post(agent, "/v1/completions", prompt="b" * 600, max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0


@pytest.mark.reference_data
def test_each_apps_request_is_answered(agent, reference_data, subtests):
    others = client_samples.NOT_SERVED | client_samples.NEEDS_SMOLLM | client_samples.NEEDS_EMBEDDER
    for name, sample in read_samples(reference_data).items():
        if name not in others | {"pydanticai-union"}:  # A schema needs a real model.
            with subtests.test(name):
                check_sample(agent, sample, "m")

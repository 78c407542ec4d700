"""Anthropic's own client, against the scripted agent on the built-in engine and on llama.cpp."""

from functools import partial

import anthropic
import pytest

from tests.support.scripted_model import ANSWER, GREETING
from tests.support.tools import WEATHER

SCHEMA = WEATHER["function"]["parameters"]
TOOLS = [{"name": name, "input_schema": SCHEMA} for name in ("time", "weather")]
QUESTION = {"role": "user", "content": "What is the weather?"}
HELLO = {"role": "user", "content": "Hi"}


def connect(server, **options):
    options = {"api_key": server.key, "timeout": 120} | options
    return anthropic.Anthropic(base_url=server.url, max_retries=0, **options)


def create(client, *messages, model, stream=False, **fields):
    fields = {"model": model, "messages": messages, "max_tokens": 32000} | fields
    if not stream:
        return client.messages.create(**fields)
    with client.messages.stream(**fields) as events:
        return events.get_final_message()


def count_prompt(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


@pytest.fixture(scope="module")
def client(agent_server):
    with connect(agent_server) as client:
        yield client


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request, client, agent_model):
    return partial(create, client, model=agent_model, stream=request.param)


def test_a_tool_loop_takes_two_turns_and_the_second_reads_the_cache(ask, client, agent_model):
    fields = {"system": "Be brief.", "tools": TOOLS}
    first = ask(QUESTION, **fields)
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}
    history = [QUESTION, {"role": "assistant", "content": first.content}]
    history.append({"role": "user", "content": [result]})
    second = ask(*history, **fields)
    assert (second.stop_reason, second.content[0].text) == ("end_turn", "".join(ANSWER))
    assert second.usage.cache_read_input_tokens > 0
    counted = client.messages.count_tokens(model=agent_model, messages=history, **fields)
    assert counted.input_tokens == count_prompt(second.usage)


def test_a_call_that_max_tokens_cuts_off_has_an_empty_input(ask):
    message = ask(QUESTION, tools=TOOLS, max_tokens=2)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 2)
    assert all(block.input == {} for block in message.content if block.type == "tool_use")


def test_thinking_comes_in_its_own_block_and_can_be_disabled(ask):
    question = {"role": "user", "content": "Think first."}
    thinking, text = ask(question, thinking={"type": "adaptive"}).content
    assert (thinking.thinking, text.text) == ("The user asks about the sky.", "Blue, mostly.")
    assert thinking.signature
    assert [b.type for b in ask(question, thinking={"type": "disabled"}).content] == ["text"]


def test_omitted_thinking_still_reaches_the_next_turns_prompt(client, agent_model):
    def count_next_turn(display):
        question = {"role": "user", "content": "Think first."}
        thinking = {"type": "adaptive", "display": display}
        content = create(client, question, model=agent_model, thinking=thinking).content
        assert bool(content[0].thinking) == (display == "summarized")
        history = [question, {"role": "assistant", "content": content}, HELLO]
        return client.messages.count_tokens(model=agent_model, messages=history).input_tokens

    assert count_next_turn("omitted") == count_next_turn("summarized")


def test_the_stop_sequence_is_named(ask):
    message = ask(HELLO, stop_sequences=["never", ", fr"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ", fr")
    assert message.content[0].text == "Hello there"


def test_a_final_assistant_message_is_continued(ask, client, agent_model):
    history = [HELLO, {"role": "assistant", "content": GREETING[0]}]
    message = ask(*history)
    assert message.content[0].text == "".join(GREETING[1:])
    counted = client.messages.count_tokens(model=agent_model, messages=history)
    assert counted.input_tokens == count_prompt(message.usage)


def test_a_streams_first_event_has_the_length_of_the_prompt(client, agent_model):
    fields = {"model": agent_model, "messages": [HELLO]}
    start, *_ = client.messages.create(**fields, max_tokens=9, stream=True)
    assert count_prompt(start.message.usage) == client.messages.count_tokens(**fields).input_tokens


def test_no_tokens_are_generated_to_warm_the_cache(ask):
    message = ask(HELLO, max_tokens=0)
    assert (message.content, message.stop_reason) == ([], "max_tokens")


def test_a_prompt_that_is_too_long_can_be_counted_but_not_answered(ask, client, agent_model):
    long = {"role": "user", "content": "x" * 5000}
    count = client.messages.count_tokens(model=agent_model, messages=[long]).input_tokens
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask(long)
    message = caught.value.body["error"]["message"]
    assert message == f"prompt is too long: {count} tokens > 4096 maximum"


def test_an_image_is_refused_in_the_words_that_claude_code_recovers_from(client, agent_model):
    source = {"type": "base64", "media_type": "image/png", "data": "AA=="}
    image = {"role": "user", "content": [{"type": "image", "source": source}]}
    with pytest.raises(anthropic.BadRequestError) as caught:
        create(client, image, model=agent_model)
    assert caught.value.body["error"]["message"] == f"'{agent_model}' does not support image input."


def test_beam_search_runs_where_the_engine_has_it(client):
    beams = {"extra_body": {"num_beams": 3}, "max_tokens": 8}
    for stream in (False, True):
        message = create(client, HELLO, model="builtin", stream=stream, **beams)
        assert message.content[0].text == "".join(GREETING)
    with pytest.raises(anthropic.BadRequestError, match="num_beams"):
        create(client, HELLO, model="llamacpp", **beams)


def test_the_models_are_listed_and_a_wrong_key_is_refused(client, agent_server):
    listed = {model.id: model.max_input_tokens for model in client.models.list()}
    assert listed == {"builtin": 4096, "llamacpp": 4096}
    with connect(agent_server, api_key="no") as other, pytest.raises(anthropic.AuthenticationError):
        create(other, HELLO, model="builtin")

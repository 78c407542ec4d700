"""What llama-server is asked for a chat with tools, and when it is asked a second time."""

import asyncio
import json
from dataclasses import replace

import pytest

from berth.engines.llamacpp.prefill import PrefillDefault
from berth.engines.llamacpp.translate import LlamaCppTranslator
from berth.protocol.chat_template import ChatTemplateInfo
from berth.protocol.errors import ApiError
from berth.protocol.requests import ChatRequest
from berth.protocol.sse import encode_event
from berth.protocol.tool_calls.formats import DEEPSEEK_V32, HERMES, LLAMA3_JSON
from tests.support.tools import WEATHER, closed, tool

NAMED = {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
AS_JSON = {"response_format": {"type": "json_object"}}
CALL_AS_TEXT = {"content": '{"name": "weather", "arguments": {}}'}
PARSE_FAILURES = (
    "Failed to parse input at pos 5: {",
    "The model produced output that does not match the expected peg-native format",
)


def translate(call_format=HERMES, prefill=PrefillDefault.BERTH_CONTINUES, **fields):
    template = ChatTemplateInfo(supports_tools=True, supports_tool_history=True)
    template = replace(template, tool_call_format=call_format)
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [WEATHER, tool("clock")]}
    request = ChatRequest.model_validate(body | fields).with_defaults("m", {})
    return LlamaCppTranslator(template, prefill_default=prefill).translate(request)


def call(name, index=0):
    return {"tool_calls": [{"index": index, "id": "a", "function": {"name": name}}]}


async def write_stream(response_id, num_prompt_tokens, parts):
    """Each part is a token's delta, or a finish reason, or an error, or a whole chunk."""
    for count, part in enumerate(parts, 1):
        timings = {"cache_n": 0, "prompt_n": num_prompt_tokens, "predicted_n": count}
        chunk = {"id": response_id, "timings": timings | {"predicted_per_token_ms": 100}}
        if isinstance(part, str):
            chunk |= {"choices": [{"index": 0, "delta": {}, "finish_reason": part}]}
            chunk["usage"] = {"prompt_tokens": num_prompt_tokens, "completion_tokens": count}
        else:
            is_whole = part.keys() & {"error", "choices"}
            chunk |= part if is_whole else {"choices": [{"index": 0, "delta": part}]}
        yield encode_event(json.dumps(chunk).encode())


def answer(translated, first, second=()):
    """Return the whole response, and the body and delay of each further request."""
    resent = []

    async def resend(body, delay_seconds):
        resent.append((body, delay_seconds))
        return write_stream("second", 99, second)

    response = asyncio.run(translated.read_stream(write_stream("first", 10, first), resend))
    return (translated.rewrite or dict)(json.loads(response)), resent


def list_calls(response):
    calls = response["choices"][0]["message"].get("tool_calls", ())
    return [each["function"]["name"] for each in calls]


@pytest.mark.parametrize("fields", [{}, {"tool_choice": "required"}])
def test_an_ordinary_chat_with_tools_is_left_to_llama_server(fields):
    translated = translate(**fields)
    assert not (translated.rewrite or translated.read_stream)
    assert not {"response_format", "reasoning_format"} & translated.body.keys()


def test_reasoning_is_separated_where_llama_server_would_fail_on_it():
    assert translate(DEEPSEEK_V32).body["reasoning_format"] == "deepseek"
    assert "reasoning_format" not in translate(DEEPSEEK_V32, tool_choice="none").body


def test_a_progress_report_has_no_speed_yet():
    timings = {"predicted_n": 0, "predicted_per_token_ms": None}
    progress = {"choices": [{"index": 0, "delta": {}}], "timings": timings}
    response, _ = answer(translate(**NAMED), [progress, call("weather"), "tool_calls"])
    assert list_calls(response) == ["weather"]


@pytest.mark.parametrize("fields", [NAMED, AS_JSON])
def test_a_call_in_the_first_attempt_is_the_answer(fields):
    translated = translate(**fields)
    assert "response_format" not in translated.body and len(translated.body["tools"]) == 2
    response, resent = answer(translated, [{"content": "Sure."}, call("weather"), "tool_calls"])
    assert (list_calls(response), resent) == (["weather"], [])
    assert response["choices"][0]["message"]["content"] is None


@pytest.mark.parametrize(
    ("first", "delay_seconds"),
    [
        ([call("clock")], 0.3),
        ([{"content": "a" * 401}], 0.3),
        ([{"content": "\n{"}], 0.3),
        ([{"content": "No."}, "length"], 0),
        (["stop"], 0),
    ],
)
def test_a_named_tool_is_forced_if_the_model_does_anything_else(first, delay_seconds):
    translated = translate(**NAMED)
    response, ((body, delay),) = answer(translated, first, [CALL_AS_TEXT, "stop"])
    assert list_calls(response) == ["weather"] and delay == pytest.approx(delay_seconds)
    assert body["tool_choice"] == "none" and "clock" not in str(body["response_format"])
    assert all(body[key] == translated.body[key] for key in ("messages", "tools"))


def test_the_second_attempt_goes_on_from_the_reasoning():
    first = [{"reasoning_content": "Hm"}, {"reasoning_content": "m."}, {"content": "No."}, "stop"]
    translated = translate(**AS_JSON, max_tokens=20)
    response, ((body, _),) = answer(translated, first, [{"content": "{}"}, "stop"])
    assert (body["messages"][-1]["reasoning_content"], body["max_tokens"]) == ("Hmm.", 18)
    message, usage = response["choices"][0]["message"], response["usage"]
    assert (message["reasoning_content"], message["content"]) == ("Hmm.", "{}")
    assert (response["id"], usage["prompt_tokens"], usage["completion_tokens"]) == ("first", 10, 4)


def test_reasoning_that_reaches_the_limit_ends_the_answer():
    response, resent = answer(translate(**NAMED), [{"reasoning_content": "Hm"}, "length"])
    assert (response["choices"][0]["finish_reason"], resent) == ("length", [])


@pytest.mark.parametrize("message", PARSE_FAILURES)
def test_berth_parses_the_rest_of_what_llama_server_fails_on(message):
    first = [{"content": "So: "}, {"error": {"message": message}}]
    second = [{"content": '{"type": "function", "name": "clock", "parameters": {}}'}, "stop"]
    response, ((body, _),) = answer(translate(LLAMA3_JSON), first, second)
    assert body["messages"][-1]["content"] == [{"type": "text", "text": "So: "}]
    assert (response["choices"][0]["message"]["content"], list_calls(response)) == (
        "So: ",
        ["clock"],
    )


@pytest.mark.parametrize(
    "first",
    [
        [{"error": {"message": "Context size has been exceeded."}}],
        [call("weather"), {"error": {"message": PARSE_FAILURES[0]}}],
    ],
)
def test_any_other_error_reaches_the_client(first):
    with pytest.raises(ApiError, match="The engine says"):
        answer(translate(**NAMED), first)


def test_a_named_tool_is_called_once():
    response, _ = answer(translate(**NAMED), [call("weather"), call("clock", 1), "tool_calls"])
    assert list_calls(response) == ["weather"]


@pytest.mark.parametrize(
    "fields",
    [
        *[{"n": 2}, {"logprobs": True}, {"prefill": PrefillDefault.ENGINE_CONTINUES}],
        {"tools": [tool("weather", strict=True)]},
    ],
)
def test_a_schema_forces_the_call_at_once_if_two_attempts_cannot(fields):
    translated = translate(**NAMED, **fields)
    assert (translated.body["tool_choice"], translated.read_stream) == ("none", None)
    assert "response_format" in translated.body


def test_the_prompt_is_counted_as_the_first_attempt_read_it():
    """The second finds the whole prompt in the KV cache, which was of no use to the client."""
    response, _ = answer(translate(**NAMED), ["stop"], [CALL_AS_TEXT, "stop"])
    assert response["usage"]["prompt_tokens"] == 10


def test_a_request_that_is_retried_on_another_replica_is_parsed_afresh():
    translated = translate(**NAMED)
    with pytest.raises(ApiError):
        answer(translated, ["stop"], [{"content": '{"name": "wea'}, {"error": {"message": "Lost"}}])
    response, _ = answer(translated, ["stop"], [CALL_AS_TEXT, "stop"])
    assert list_calls(response) == ["weather"]


@pytest.mark.parametrize(
    ("error", "is_repaired"),
    [
        ("At least one of min_value or max_value must be set", True),
        ("A message that no build has had yet", True),
        ("request (9 tokens) exceeds the available context size (8 tokens)", False),
        (PARSE_FAILURES[0], False),
    ],
)
def test_tools_are_simplified_after_any_error_that_has_no_other_known_cause(error, is_repaired):
    body = {"tools": [tool("a", closed(a={"type": "integer", "maximum": 2**63 - 1}))]}
    repaired = asyncio.run(LlamaCppTranslator().repair_request(body, error.encode(), None))
    assert bool(repaired) == is_repaired

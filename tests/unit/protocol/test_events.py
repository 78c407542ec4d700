"""Decoding of an engine's reply into generation events."""

import asyncio
import json

import pytest

from berth.protocol.errors import ApiError
from berth.protocol.events import (
    Finish,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    Usage,
    decode_reply,
)
from berth.protocol.reply import Reply
from berth.protocol.sse import DONE_EVENT, encode_event


def decode(reply):
    async def collect():
        return [events async for events in decode_reply(reply)]

    return asyncio.run(collect())


def stream(*chunks):
    async def generate():
        yield b"".join(encode_event(json.dumps(chunk).encode()) for chunk in chunks) + DONE_EVENT

    return Reply(generate())


def test_a_whole_chat_completion_is_one_list_of_events():
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    message = {"reasoning_content": "Hm.", "content": "Yes.", "tool_calls": calls}
    choice = {"index": 1, "message": message, "finish_reason": "tool_calls"}
    choice["logprobs"] = {"content": [{"logprob": -1.0}]}
    usage = {"prompt_tokens": 9, "completion_tokens": 4}
    usage["prompt_tokens_details"] = {"cached_tokens": 8}
    assert decode(Reply(json.dumps({"choices": [choice], "usage": usage}).encode())) == [
        [
            ReasoningDelta(1, "Hm."),
            TextDelta(1, "Yes.", [{"logprob": -1.0}]),
            ToolCallDelta(1, 0, "{}", "f", "f"),
            ToolCallDelta(1, 1, "{}", "g", "g"),
            Finish(1, "tool_calls"),
            Usage(9, 4, 8),
        ]
    ]


def test_a_stream_has_a_list_of_events_for_each_chunk():
    deltas = [
        {"role": "assistant", "content": ""},
        {"tool_calls": [{"index": 2, "id": "a", "function": {"name": "f"}}]},
        {"tool_calls": [{"index": 2, "function": {"arguments": "{}"}}]},
    ]
    chunks = [{"choices": [{"index": 0, "delta": delta}], "usage": None} for delta in deltas]
    assert decode(stream(*chunks)) == [
        [],
        [ToolCallDelta(0, 2, "", "a", "f")],
        [ToolCallDelta(0, 2, "{}")],
    ]


def test_a_token_with_no_text_still_reports_its_logprob():
    choice = {"index": 0, "text": "", "logprobs": {"token_logprobs": [-2.0]}}
    logprob = {"token": "", "logprob": -2.0, "bytes": [], "top_logprobs": []}
    assert decode(stream({"choices": [choice]})) == [[TextDelta(0, "", [logprob])]]


@pytest.mark.parametrize(("code", "expected"), [("context_length_exceeded",) * 2, (400, None)])
def test_a_refusal_is_raised_before_iteration(code, expected):
    body = json.dumps({"error": {"message": "No.", "param": "prompt", "code": code}}).encode()
    with pytest.raises(ApiError) as raised:
        decode_reply(Reply(body, 400))
    assert (raised.value.status, raised.value.param, raised.value.code) == (400, "prompt", expected)


def test_an_error_event_is_raised_as_a_server_error():
    with pytest.raises(ApiError) as raised:
        decode(stream({"choices": []}, {"error": {"message": "Failed."}}))
    assert raised.value.status == 500

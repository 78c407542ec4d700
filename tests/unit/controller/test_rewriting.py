import json

import pytest

from berth.controller.rewriting import rewrite_reply
from berth.engines.base import TranslatedRequest
from berth.protocol.reply import Reply
from berth.protocol.requests import ChatRequest
from berth.protocol.sse import DONE_EVENT, encode_event, parse_events
from tests.support.virtual_time import run_in_virtual_time

MESSAGES = [{"role": "user", "content": "Hi"}]
REQUEST = ChatRequest(messages=MESSAGES)


def mark(response):
    return response | {"marked": True}


def read_events(reply):
    async def read():
        return parse_events(b"".join([events async for events in reply.body]))

    return run_in_virtual_time(read())


@pytest.mark.parametrize(
    ("reply", "rewrite"),
    [(Reply(b'{"a": 1}'), None), (Reply(b'{"error": {}}', 400), mark), (Reply(b"not JSON"), mark)],
)
def test_a_reply_with_nothing_to_rewrite_passes_through_unchanged(reply, rewrite):
    assert rewrite_reply(reply, REQUEST, TranslatedRequest({}, rewrite)) is reply


def test_every_event_of_a_stream_but_the_last_is_rewritten():
    async def stream():
        yield encode_event(b'{"a":1}') + encode_event(b'{"a":2}')
        yield DONE_EVENT

    *events, last = read_events(
        rewrite_reply(Reply(stream()), REQUEST, TranslatedRequest({}, mark))
    )
    assert list(map(json.loads, events)) == [mark({"a": 1}), mark({"a": 2})] and last == b"[DONE]"


def test_a_whole_chat_response_becomes_a_stream_if_the_client_asked_for_one():
    request = ChatRequest(messages=MESSAGES, stream=True, stream_options={"include_usage": True})
    whole = {"object": "chat.completion", "choices": [{"message": {"content": "a"}}], "usage": {}}
    translated = TranslatedRequest({}, mark, emulate_stream=True)
    *events, last = read_events(
        rewrite_reply(Reply(json.dumps(whole).encode()), request, translated)
    )
    common = {"object": "chat.completion.chunk", "marked": True}
    assert list(map(json.loads, events)) == [
        common | {"choices": [{"delta": {"content": "a"}}]},
        common | {"choices": [], "usage": {}},
    ]
    assert last == b"[DONE]"

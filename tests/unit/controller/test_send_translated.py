"""A request that a translator sends in place of another, to a local engine or a proxy on Ray."""

import asyncio
import contextlib

import pytest

from berth.controller.engine_client import send_translated
from berth.engines.base import TranslatedRequest
from berth.protocol.errors import ApiError, ContextLengthError
from berth.protocol.reply import Reply
from berth.protocol.requests import ChatRequest
from berth.protocol.sse import DONE_EVENT


def test_the_first_request_is_closed_and_the_error_of_the_second_keeps_its_fields():
    error, steps = ContextLengthError("messages", 9, 8), []

    async def stream():
        yield DONE_EVENT

    @contextlib.asynccontextmanager
    async def post_payload(route, payload):
        steps.append(payload)
        yield Reply(stream()) if payload == b"{}" else Reply(error.to_json(), error.status)
        steps.append("closed")

    async def read_stream(first, resend):
        return await resend({"n": 1}, 0)

    async def send():
        request = ChatRequest.model_validate({"messages": [{"role": "user", "content": "Hi"}]})
        translated = TranslatedRequest({}, read_stream=read_stream)
        async with send_translated(post_payload, request, translated):
            pass

    with pytest.raises(ApiError) as raised:
        asyncio.run(send())
    assert raised.value.to_json() == error.to_json()
    assert steps == [b"{}", "closed", b'{"n":1}']

"""Sends a reply, whole or as events, and drops the work the moment its client leaves."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from berth.protocol.errors import ApiError, report_full_disk
from berth.protocol.reply import Reply
from berth.protocol.sse import SSE_MEDIA_TYPE, encode_event

_ENDINGS = "berth.endings"  # in a request's scope
_STREAM_HEADERS = [
    (b"content-type", SSE_MEDIA_TYPE.encode() + b"; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]

ReplyContext = AbstractAsyncContextManager[Reply]
Accept = Callable[[Request], Awaitable[ReplyContext]]  # reads the whole body


class CancellableEndpoint:
    def __init__(
        self, accept: Accept, error_body: Callable[[ApiError], bytes] = ApiError.to_json
    ) -> None:
        self._accept = accept
        self._error_body = error_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as scope[_ENDINGS]:
            await self._serve(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with report_full_disk():
                work = await self._accept(Request(scope, receive))
        except ClientDisconnect:
            return
        answering = asyncio.ensure_future(self._answer(work, scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
            await asyncio.wait([answering])
        if not answering.cancelled():
            answering.result()

    async def _answer(self, work: ReplyContext, scope: Scope, receive: Receive, send: Send) -> None:
        streaming, ending = False, b""
        try:
            async with work as reply:
                if isinstance(reply.body, bytes):
                    whole = Response(reply.body, reply.status, reply.headers, reply.media_type)
                    await whole(scope, receive, send)
                    return
                streaming = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                )
                async for data in reply.body:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
        except ApiError as error:
            if not streaming:
                raise
            ending = encode_event(self._error_body(error))
        # Last, since finishing a response looks like a disconnect and cancels this task.
        await send({"type": "http.response.body", "body": ending})


def call_on_request_end(scope: Scope, callback: Callable[[], None]) -> None:
    scope[_ENDINGS].callback(callback)

"""Runs a route's handler, sends its reply, and cancels the work if the client disconnects."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from berth.http.frontend import Frontend, ReplyContext
from berth.protocol.errors import ApiError

_EXIT_STACK_KEY = "berth.exit_stack"  # in the ASGI scope


class CancellableEndpoint:
    """An ASGI application for one handler. `frontend` frames its streams, as SSE by default.

    If the handler returns a ReplyContext, the endpoint enters it, sends the reply, and exits it.
    """

    def __init__(
        self,
        handler: Callable[[Request], Awaitable[Response | ReplyContext]],
        frontend: Frontend | None = None,
    ) -> None:
        self._handler = handler
        self._frontend = frontend or Frontend()
        self._stream_headers = [
            (b"content-type", f"{self._frontend.stream_media_type}; charset=utf-8".encode()),
            (b"cache-control", b"no-cache"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as scope[_EXIT_STACK_KEY]:
            try:
                result = await self._handler(Request(scope, receive))
            except ClientDisconnect:
                return
            if isinstance(result, Response):
                await result(scope, receive, send)
            else:
                await _run_until_disconnect(self._send_reply(result, scope, receive, send), receive)

    async def _send_reply(
        self, context: ReplyContext, scope: Scope, receive: Receive, send: Send
    ) -> None:
        is_streaming, last_chunk = False, b""
        try:
            async with context as reply:
                if isinstance(reply.body, bytes):
                    response = Response(reply.body, reply.status, reply.headers, reply.media_type)
                    await response(scope, receive, send)
                    return
                is_streaming = True
                extra = (reply.headers or {}).items()
                headers = self._stream_headers + [
                    (k.lower().encode(), v.encode()) for k, v in extra
                ]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                async for data in reply.body:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
        except ApiError as error:
            if not is_streaming:
                raise
            last_chunk = self._frontend.frame_event(self._frontend.format_error(error))
        # End the response only after the context has exited. uvicorn then gives `http.disconnect`
        # to `receive`, which would cancel the context's clean-up.
        await send({"type": "http.response.body", "body": last_chunk})


async def _run_until_disconnect(work: Awaitable[None], receive: Receive) -> None:
    task = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(receive())  # after the body, no other message can arrive
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
        disconnect.cancel()
        await asyncio.wait([task])
    if not task.cancelled():
        task.result()


def call_on_request_end(scope: Scope, callback: Callable[[], object]) -> None:
    """Register a callback that runs when the request ends, however it ends."""
    scope[_EXIT_STACK_KEY].callback(callback)

"""Batches a stream's chunks on their way to Ray's proxy, where each message costs a remote call."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_INTERVAL_SECONDS = 0.1


class StreamBatchingMiddleware:
    """Sends a stream's first and last chunks at once, and the rest at most ten times a second."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        buffered: list[bytes] = []
        flusher: asyncio.Task[None] | None = None

        async def flush(more_body: bool) -> None:
            body = b"".join(buffered)
            buffered.clear()
            await send({"type": "http.response.body", "body": body, "more_body": more_body})

        async def flush_periodically() -> None:
            await asyncio.sleep(_INTERVAL_SECONDS)
            while buffered:
                await flush(more_body=True)
                await asyncio.sleep(_INTERVAL_SECONDS)

        async def send_batched(message: Message) -> None:
            nonlocal flusher
            if message["type"] != "http.response.body":
                await send(message)
                return
            buffered.append(message.get("body", b""))
            if not message.get("more_body"):
                await flush(more_body=False)
            elif not flusher or flusher.done():
                flusher = asyncio.create_task(flush_periodically())
                await flush(more_body=True)

        try:
            await self._app(scope, receive, send_batched)
        finally:
            if flusher:
                flusher.cancel()

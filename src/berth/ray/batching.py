"""Gathers a stream's events on their way to Ray's proxy, where each message is dear."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_INTERVAL_SECONDS = 0.1


class BatchedStreams:
    """A stream's first piece and its end go at once, and the rest at most ten times a second."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        held: list[bytes] = []
        pacer: asyncio.Task[None] | None = None

        async def flush(more: bool) -> None:
            body, held[:] = b"".join(held), []
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def pace() -> None:
            while await asyncio.sleep(_INTERVAL_SECONDS, True) and held:
                await flush(True)

        async def gather(message: Message) -> None:
            nonlocal pacer
            if message["type"] != "http.response.body":
                await send(message)
                return
            held.append(message.get("body", b""))
            if not message.get("more_body"):
                await flush(False)
            elif not pacer or pacer.done():
                pacer = asyncio.create_task(pace())
                await flush(True)

        try:
            await self._app(scope, receive, gather)
        finally:
            if pacer:
                pacer.cancel()

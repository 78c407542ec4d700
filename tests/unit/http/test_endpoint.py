"""Cancellation and clean-up of a request's work."""

import asyncio
import contextlib

from berth.http.endpoint import CancellableEndpoint, call_on_request_end
from berth.protocol.reply import Reply


def test_a_disconnect_cancels_the_work_and_then_runs_the_callbacks():
    log = []

    async def generate_forever():
        yield b"first"
        await asyncio.Event().wait()

    @contextlib.asynccontextmanager
    async def work():
        try:
            yield Reply(generate_forever())
        finally:
            log.append("work ended")

    async def handler(request):
        call_on_request_end(request.scope, lambda: log.append("callback"))
        return work()

    async def run():
        got_body = asyncio.Event()

        async def send(message):
            if message.get("body"):
                got_body.set()

        async def receive():
            await got_body.wait()
            return {"type": "http.disconnect"}

        await CancellableEndpoint(handler)({"type": "http"}, receive, send)

    asyncio.run(run())
    assert log == ["work ended", "callback"]

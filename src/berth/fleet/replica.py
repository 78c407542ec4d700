"""One engine process, from launch to exit, and the requests sent to it."""

import asyncio
import contextlib
import secrets
import signal
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any

import aiohttp

from berth.api.backend import Reply
from berth.api.errors import ApiError
from berth.api.events import EVENT_END, EVENT_STREAM
from berth.api.requests import GenerationRequest
from berth.engines import ADAPTERS
from berth.engines.adapter import Binding, EngineAdapter, bound
from berth.errors import BerthError, InputError
from berth.fleet.process import kept
from berth.planner.plan import ReplicaPlan

_POLL_SECONDS = 0.05
_KEEP_ALIVE_SECONDS = 4  # below every engine's own, so it never closes a connection being reused


class Replica:
    def __init__(
        self, adapter: EngineAdapter, session: aiohttp.ClientSession, exited: "asyncio.Task[int]"
    ) -> None:
        self._adapter = adapter
        self._session = session
        self._exited = exited
        self.in_flight = 0

    async def wait_until_ready(self) -> dict[str, Any]:
        """Returns the engine's answer on /health."""
        while not self._exited.done():
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                patience = aiohttp.ClientTimeout(total=5)
                async with self._session.get("/health", timeout=patience) as response:
                    if response.ok:
                        return dict(await response.json(content_type=None) or {})
            await asyncio.wait([self._exited], timeout=_POLL_SECONDS)
        if self._exited.result() == InputError.exit_status:
            raise InputError(f"The {self._adapter.name} engine did not start.")
        raise await self.failure()

    async def failure(self) -> BerthError:
        """Waits for the engine to exit, and says what happened."""
        status = await asyncio.shield(self._exited)
        cause = f"exited with status {status}"
        if status == 128 + signal.SIGKILL:
            cause = "was killed, perhaps for lack of memory"
        elif status - 128 in signal.valid_signals():
            cause = f"was ended by a signal ({signal.strsignal(status - 128)})"
        return BerthError(f"The {self._adapter.name} engine {cause}.")

    @contextlib.asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[Reply]:
        body = self._adapter.translate(request)
        self.in_flight += 1
        try:
            async with self._exchange(request, body) as reply:
                yield reply
        finally:
            self.in_flight -= 1

    @contextlib.asynccontextmanager
    async def _exchange(self, request: GenerationRequest, body: bytes) -> AsyncIterator[Reply]:
        with _engine_may_vanish():
            response = await self._session.post(request.route, data=aiohttp.BytesPayload(body))
        # Leaving early closes the connection, which is how an engine learns to stop.
        async with response:
            if response.content_type == EVENT_STREAM:
                yield Reply(_whole_events(response))
            else:
                with _engine_may_vanish():
                    content = await response.read()
                yield Reply(content, response.status)


@contextlib.asynccontextmanager
async def run_replica(plan: ReplicaPlan) -> AsyncIterator[Replica]:
    adapter = ADAPTERS[plan.route.build.engine]
    binding = Binding(_free_port(), secrets.token_urlsafe())
    session = aiohttp.ClientSession(
        f"http://127.0.0.1:{binding.port}",
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        headers={"Authorization": f"Bearer {binding.key}", "Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(total=None),
    )
    async with session, kept(bound(adapter, plan, binding)) as exited:
        yield Replica(adapter, session, exited)


async def _whole_events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Passes events on unparsed, but never half of one, so that an error event can follow."""
    held = b""
    with _engine_may_vanish():
        async for data in response.content.iter_any():
            events, end, held = (held + data).rpartition(EVENT_END)
            if end:
                yield events + end


@contextlib.contextmanager
def _engine_may_vanish() -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientError as error:
        raise ApiError("The engine stopped before it had answered.", status=502) from error


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    return port

"""Serves an ASGI application on sockets."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import AsyncIterator, Generator
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from berth.errors import InputError
from berth.http.uvicorn_internals import WatchedConnection

# Longer than clients keep an idle connection, so that it is they who close it.
KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_SECONDS = 2
_UNSENT_BYTES = 2**17


class PortInUseError(InputError):
    pass


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise PortInUseError(
                f"Port {port} on {host} is in use. Stop what holds it, or choose another port."
            ) from error
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on {host!r}, port {port}: {reason}. Check --host and --port."
        ) from error


class _Server(uvicorn.Server):
    """uvicorn without its signal handlers, and without the ten wake-ups a second of its loop."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = asyncio.Event()

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield

    async def main_loop(self) -> None:
        await self.stopping.wait()
        asyncio.get_running_loop().call_later(_SHUTDOWN_SECONDS, self._hang_up)

    def _hang_up(self) -> None:
        """To a request that is still going, this looks like its client leaving."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@contextlib.asynccontextmanager
async def serve_app(
    app: ASGIApp, *listeners: socket.socket, client_seconds: float | None = None
) -> AsyncIterator[None]:
    """With no `client_seconds`, its client is the gateway, which may take any time."""
    protocol: Any = partial(WatchedConnection, client_seconds) if client_seconds else "httptools"
    for listener in listeners if client_seconds and hasattr(socket, "TCP_NOTSENT_LOWAT") else ():
        # The kernel would take megabytes, and hide whether the client reads.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    config = uvicorn.Config(
        app,
        http=protocol,
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve(list(listeners)))
    try:
        yield
    finally:
        server.stopping.set()
        await task

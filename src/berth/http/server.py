"""Binds sockets, and serves an ASGI application on them."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from berth.errors import InputError
from berth.http.uvicorn_internals import EmbeddedServer, TimeoutProtocol

# This is longer than clients keep an idle connection, so that they close it before the server does.
KEEP_ALIVE_SECONDS = 75
_MAX_UNSENT_BYTES = 2**17


class PortInUseError(InputError):
    """Another socket is already bound to the port."""


def listen(host: str, port: int) -> socket.socket:
    """Return a listening socket, or raise InputError."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise PortInUseError(
                f"Port {port} on {host} is in use. Stop the program that holds it, or choose "
                "another port."
            ) from error
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on {host!r}, port {port}: {reason}. Check --host and --port."
        ) from error


@contextlib.asynccontextmanager
async def serve_app(
    app: ASGIApp, *listeners: socket.socket, stall_timeout_seconds: float | None = None
) -> AsyncIterator[None]:
    """Serve `app` until the context ends.

    A client that neither sends nor reads for `stall_timeout_seconds` is disconnected. Leave it out
    where the only client is the gateway, which reads a stream only as fast as its own client does.
    """
    protocol: Any = "httptools"
    if stall_timeout_seconds:
        protocol = partial(TimeoutProtocol, stall_timeout_seconds)
    if stall_timeout_seconds and hasattr(socket, "TCP_NOTSENT_LOWAT"):
        for listener in listeners:
            # Otherwise the kernel buffers megabytes, which hides that a client has stopped reading.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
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
    server = EmbeddedServer(config)
    task = asyncio.create_task(server.serve(list(listeners)))
    try:
        yield
    finally:
        server.stop_requested.set()
        await task

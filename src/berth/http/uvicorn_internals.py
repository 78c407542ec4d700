"""Every use of uvicorn's private parts. Check this module before raising uvicorn's version limit.

It relies on `Server.capture_signals`, `main_loop` and `server_state`, and on the parser callbacks,
`cycle`, `flow`, `loop` and `transport` of `HttpToolsProtocol`.
"""

import asyncio
import contextlib
from collections.abc import Generator
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any, Literal

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from berth.protocol.errors import ApiError

_SHUTDOWN_SECONDS = 2
_MAX_HEADER_BYTES = 64 * 2**10
_MIN_PROGRESS_BYTES = 4 * 2**10  # fewer bytes than this do not reset the timeout
_CHECKS_PER_TIMEOUT = 4


class EmbeddedServer(uvicorn.Server):
    """A uvicorn server that leaves signals to its owner, and does not wake up while it is idle."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stop_requested = asyncio.Event()

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield

    async def main_loop(self) -> None:
        await self.stop_requested.wait()
        asyncio.get_running_loop().call_later(_SHUTDOWN_SECONDS, self._abort_connections)

    def _abort_connections(self) -> None:
        """Close every connection. A running request sees this as its client disconnecting."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class TimeoutProtocol(HttpToolsProtocol):
    """An HTTP connection that closes if its client stalls. uvicorn alone would wait forever.

    The client has `timeout_seconds` to send all of its headers. After that, it must make some
    progress in sending the body, or in reading the response, within each such period.
    """

    def __init__(self, timeout_seconds: float, **settings: Any) -> None:
        super().__init__(**settings)
        self._timeout_seconds = timeout_seconds
        self._receiving: Literal["headers", "body"] | None = "headers"
        self._received_bytes = 0  # of the headers, or of the body since its last progress
        self._peak_unread_bytes = 0  # of the response, since the client's last progress
        self._stalled_send_checks = 0  # consecutive checks in which the client sent too little
        self._stalled_read_checks = 0  # consecutive checks in which the client read too little
        self._close_after_body = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._schedule_check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._receiving = self._receiving or "headers"
        self._received_bytes += len(data)
        super().data_received(data)
        if self._receiving == "headers" and self._received_bytes > _MAX_HEADER_BYTES:
            self._reject(431, f"The headers are larger than {_MAX_HEADER_BYTES >> 10} KiB.")
        elif self._receiving == "body" and self._received_bytes >= _MIN_PROGRESS_BYTES:
            self._reset_progress("body")

    def on_message_begin(self) -> None:
        self._receiving = "headers"
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._reset_progress("body")
        super().on_headers_complete()
        if self.cycle and not self.cycle.keep_alive:
            # uvicorn closes this transport as soon as it has responded. Intercept that call.
            write, is_closing = self.transport.write, self.transport.is_closing
            proxy: Any = SimpleNamespace(write=write, is_closing=is_closing, close=self._close)
            self.cycle.transport = proxy

    def on_message_complete(self) -> None:
        self._reset_progress(None)
        super().on_message_complete()
        if self._close_after_body:
            self.transport.close()

    def resume_writing(self) -> None:
        self._peak_unread_bytes = self._stalled_read_checks = 0
        super().resume_writing()

    def _close(self) -> None:
        """Close once the body has arrived, or the client would get a broken pipe, not a reply."""
        self._close_after_body = self._receiving == "body"
        if not self._close_after_body:
            self.transport.close()

    def _reset_progress(self, receiving: Literal["body"] | None) -> None:
        self._receiving, self._received_bytes, self._stalled_send_checks = receiving, 0, 0

    def _schedule_check(self) -> None:
        interval_seconds = self._timeout_seconds / _CHECKS_PER_TIMEOUT
        self._timer = self.loop.call_later(interval_seconds, self._check_progress)

    def _check_progress(self) -> None:
        self._schedule_check()
        unread_bytes = self.transport.get_write_buffer_size()
        if not unread_bytes or unread_bytes <= self._peak_unread_bytes - _MIN_PROGRESS_BYTES:
            self._peak_unread_bytes, self._stalled_read_checks = unread_bytes, 0
        else:
            self._peak_unread_bytes = max(self._peak_unread_bytes, unread_bytes)
            self._stalled_read_checks += 1

        # The client is not at fault while the server has paused reading, or is still responding.
        is_responding = self.cycle and not self.cycle.response_complete
        awaits_server = self.flow.read_paused or (self._receiving == "headers" and is_responding)
        awaits_client = self._receiving and not awaits_server
        self._stalled_send_checks = self._stalled_send_checks + 1 if awaits_client else 0
        if self._stalled_read_checks > _CHECKS_PER_TIMEOUT:
            self.transport.abort()
        elif self._stalled_send_checks > _CHECKS_PER_TIMEOUT:
            timeout = f"{self._timeout_seconds:g} s (--client-seconds)"
            self._reject(408, f"The rest of the request did not arrive within {timeout}.")

    def _reject(self, status: int, message: str) -> None:
        """Close the connection, after an error response unless another response is under way."""
        if self.transport.is_closing():
            return
        cycle = self.cycle
        if not cycle or (
            cycle.response_complete if self._receiving == "headers" else not cycle.response_started
        ):
            body = ApiError(message, status=status).to_json()
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nConnection: close\r\n"
            head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
            self.transport.write(head.encode() + body)
        self.transport.close()

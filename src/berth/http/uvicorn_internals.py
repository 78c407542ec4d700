"""Hangs up on clients that stall. uvicorn itself would wait for them for ever."""

import asyncio
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any, Literal

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from berth.protocol.errors import ApiError

_MOST_HEAD_BYTES = 64 * 2**10
_LEAST_BYTES = 4 * 2**10  # that count as progress, so that a trickle does not
_LOOKS = 4  # in each span of patience


class WatchedConnection(HttpToolsProtocol):
    """A client has `patience_seconds` to send a whole head, and then to send or read a little."""

    def __init__(self, patience_seconds: float, **settings: Any) -> None:
        super().__init__(**settings)
        self._patience_seconds = patience_seconds
        self._sending: Literal["head", "body"] | None = "head"
        self._sent_bytes = 0  # of the head, or of the body since it last made progress
        self._unread_bytes = 0  # the most since it last made progress
        self._late_sending = self._late_reading = 0  # looks in a row
        self._is_lingering = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._look_later()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._sending = self._sending or "head"
        self._sent_bytes += len(data)
        super().data_received(data)
        if self._sending == "head" and self._sent_bytes > _MOST_HEAD_BYTES:
            self._hang_up(431, f"The headers are larger than {_MOST_HEAD_BYTES >> 10} KiB.")
        elif self._sending == "body" and self._sent_bytes >= _LEAST_BYTES:
            self._begin("body")

    def on_message_begin(self) -> None:
        self._sending = "head"
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._begin("body")
        super().on_headers_complete()
        if self.cycle and not self.cycle.keep_alive:
            write, is_closing = self.transport.write, self.transport.is_closing
            lingering: Any = SimpleNamespace(write=write, is_closing=is_closing, close=self._close)
            self.cycle.transport = lingering

    def on_message_complete(self) -> None:
        self._begin(None)
        super().on_message_complete()
        if self._is_lingering:
            self.transport.close()

    def _close(self) -> None:
        """A client that is still sending would get a broken pipe in place of its refusal."""
        self._is_lingering = self._sending == "body"
        if not self._is_lingering:
            self.transport.close()

    def resume_writing(self) -> None:
        self._unread_bytes = self._late_reading = 0
        super().resume_writing()

    def _begin(self, part: Literal["body"] | None) -> None:
        self._sending, self._sent_bytes, self._late_sending = part, 0, 0

    def _look_later(self) -> None:
        self._timer = self.loop.call_later(self._patience_seconds / _LOOKS, self._look)

    def _look(self) -> None:
        self._look_later()
        unread_bytes = self.transport.get_write_buffer_size()
        if not unread_bytes or unread_bytes <= self._unread_bytes - _LEAST_BYTES:
            self._unread_bytes, self._late_reading = unread_bytes, 0
        else:
            self._unread_bytes = max(self._unread_bytes, unread_bytes)
            self._late_reading += 1

        is_answering = self.cycle and not self.cycle.response_complete
        is_our_turn = self.flow.read_paused or (self._sending == "head" and is_answering)
        self._late_sending = self._late_sending + 1 if self._sending and not is_our_turn else 0
        if self._late_reading > _LOOKS:
            self.transport.abort()
        elif self._late_sending > _LOOKS:
            waited = f"{self._patience_seconds:g} s (--client-seconds)"
            self._hang_up(408, f"The rest of the request did not come within {waited}.")

    def _hang_up(self, status: int, message: str) -> None:
        if self.transport.is_closing():
            return
        cycle = self.cycle
        if not cycle or (
            cycle.response_complete if self._sending == "head" else not cycle.response_started
        ):
            body = ApiError(message, status=status).to_json()
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nConnection: close\r\n"
            head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
            self.transport.write(head.encode() + body)
        self.transport.close()

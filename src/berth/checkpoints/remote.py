"""A stream of the start of a file on the hub, which is fetched by HTTP ranges as it is read.

`HfFileSystem.open` cannot replace this. It takes any response for the range that it asked for, so
a mirror that ignores `Range` makes it load the whole file and return the wrong bytes.
"""

import io
from typing import IO, Any

from berth.errors import BerthError
from berth.utils.units import MIB

_MIN_RANGE_BYTES = 64 * 1024
_MAX_RANGE_BYTES = 4 * MIB
_TIMEOUT_SECONDS = 20


class _RangeReader(io.RawIOBase):
    """Fetches growing ranges, since a header may be a few kilobytes or many megabytes long."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._fetched_bytes = 0
        self._unread = memoryview(b"")
        self.size_bytes = 0
        self._fetch_next_range()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread and self._fetched_bytes < self.size_bytes:
            self._fetch_next_range()
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def _fetch_next_range(self) -> None:
        from huggingface_hub import get_session, utils

        start = self._fetched_bytes
        end = start + min(max(3 * start, _MIN_RANGE_BYTES), _MAX_RANGE_BYTES)
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        headers |= utils.build_hf_headers()  # type: ignore[attr-defined]
        request = get_session().stream("GET", self._url, headers=headers, timeout=_TIMEOUT_SECONDS)
        with request as response:
            utils.hf_raise_for_status(response)  # type: ignore[attr-defined]
            # If a mirror ignores the range and sends the whole file, the response is cut short.
            is_partial = response.status_code == 206
            total = response.headers.get("Content-Range" if is_partial else "Content-Length", "")
            if not (total := total.rpartition("/")[2]).isdigit():
                raise BerthError("the hub did not report the size of the file")
            position, data = start if is_partial else 0, bytearray()
            for chunk in response.iter_bytes():
                data += chunk[max(0, start - position) : end - position]
                position += len(chunk)
                if position >= end and not is_partial:
                    break
        self.size_bytes, self._unread = int(total), memoryview(data)
        self._fetched_bytes += len(data)


def open_remote(url: str) -> tuple[IO[bytes], int]:
    """Return a stream of the file at `url`, and the size of the whole file in bytes."""
    reader = _RangeReader(url)
    return io.BufferedReader(reader), reader.size_bytes

"""The start of a file on the hub, fetched by ranges as it is read."""

import io
from typing import IO, Any

from berth.errors import BerthError
from berth.utils.units import MIB

_FIRST_RANGE_BYTES = 64 * 1024
_LARGEST_RANGE_BYTES = 4 * MIB
_SECONDS = 20


class _Ranges(io.RawIOBase):
    def __init__(self, url: str) -> None:
        self._url = url
        self._fetched_bytes = 0
        self._pending = memoryview(b"")
        self.size_bytes = 0
        self._fetch()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._pending and self._fetched_bytes < self.size_bytes:
            self._fetch()
        count = min(len(buffer), len(self._pending))
        buffer[:count], self._pending = self._pending[:count], self._pending[count:]
        return count

    def _fetch(self) -> None:
        from huggingface_hub import get_session
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
        )

        start = self._fetched_bytes
        end = start + min(max(3 * start, _FIRST_RANGE_BYTES), _LARGEST_RANGE_BYTES)
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        headers |= build_hf_headers()
        with get_session().stream("GET", self._url, headers=headers, timeout=_SECONDS) as response:
            hf_raise_for_status(response)
            # A mirror may ignore the range and send everything. It is cut off.
            ranged = response.status_code == 206
            total = response.headers.get("Content-Range" if ranged else "Content-Length", "")
            if not (total := total.rpartition("/")[2]).isdigit():
                raise BerthError("the hub did not tell the file's size")
            position, data = start if ranged else 0, bytearray()
            for chunk in response.iter_bytes():
                data += chunk[max(0, start - position) : end - position]
                position += len(chunk)
                if position >= end and not ranged:
                    break
        self.size_bytes, self._pending = int(total), memoryview(data)
        self._fetched_bytes += len(data)


def open_remote(url: str) -> tuple[IO[bytes], int]:
    """The stream, and the whole file's size."""
    ranges = _Ranges(url)
    return io.BufferedReader(ranges), ranges.size_bytes

"""Mono samples at 16 kHz, kept in a temporary file so that length costs no memory."""

import os
import tempfile
import weakref

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 16000
SAMPLE_BYTES = 4

Samples = NDArray[np.float32]


class Recording:
    """Its file has no name, and goes when the last reference does. Any thread may read it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (see the next line)
        weakref.finalize(self, self._file.close)
        self.size_bytes = 0

    def __len__(self) -> int:
        return self.size_bytes // SAMPLE_BYTES

    @property
    def seconds(self) -> float:
        return len(self) / SAMPLE_RATE

    def append(self, data: bytes) -> None:
        """Little-endian float32."""
        unwritten = memoryview(data)
        while unwritten:  # a disk that is filling takes a part
            unwritten = unwritten[self._file.write(unwritten) :]
        self.size_bytes += len(data)

    def read_bytes(self, offset: int, count: int) -> bytes:
        return os.pread(self._file.fileno(), count, offset)

    def read(self, start: int, stop: int) -> Samples:
        """Fewer if it ends first."""
        data = self.read_bytes(start * SAMPLE_BYTES, max(0, stop - start) * SAMPLE_BYTES)
        return np.frombuffer(data, "<f4")

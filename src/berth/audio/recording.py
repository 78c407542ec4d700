"""Decoded audio, kept in a temporary file so that a long recording costs no memory."""

import os
import tempfile
import weakref

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 16000
SAMPLE_BYTES = 4

Samples = NDArray[np.float32]


class Recording:
    """Mono float32 samples at 16 kHz. Its length is their number, and any thread may read it.

    The file has no name, and is deleted when the last reference to the recording goes.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (the finalizer closes it)
        weakref.finalize(self, self._file.close)
        self.size_bytes = 0

    def __len__(self) -> int:
        return self.size_bytes // SAMPLE_BYTES

    @property
    def seconds(self) -> float:
        return len(self) / SAMPLE_RATE

    def append(self, data: bytes) -> None:
        """Add little-endian float32 samples. Raise OSError if the disk is full."""
        unwritten = memoryview(data)
        while unwritten:  # A nearly full disk accepts only part of a write.
            unwritten = unwritten[self._file.write(unwritten) :]
        self.size_bytes += len(data)

    def read_bytes(self, offset: int, count: int) -> bytes:
        return os.pread(self._file.fileno(), count, offset)

    def read(self, start: int, stop: int) -> Samples:
        """Return the samples from `start` to `stop`, or fewer if the recording ends first."""
        data = self.read_bytes(start * SAMPLE_BYTES, max(0, stop - start) * SAMPLE_BYTES)
        return np.frombuffer(data, "<f4")

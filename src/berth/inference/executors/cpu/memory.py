"""Arrays in anonymous memory mappings: zeroed, page-aligned, and resident only once touched."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_SLAB_BYTES = 256 * 2**20
_CACHE_LINE_BYTES = 64


def advise(mapping: mmap.mmap, advice: str) -> None:
    """Call madvise with the named constant, where the system has it."""
    with contextlib.suppress(AttributeError, OSError):  # only Linux takes advice on page sizes
        mapping.madvise(getattr(mmap, advice))


def _map_anonymous(size_bytes: int, advice: str) -> mmap.mmap:
    mapping = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    advise(mapping, advice)
    return mapping


def allocate_lazily(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Allocate zeros on small pages, so that only the part in use takes physical memory."""
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, buffer=_map_anonymous(size_bytes, "MADV_NOHUGEPAGE"))


class WeightArena:
    """Allocates arrays end to end on huge pages, so that a step reads its weights as one stream."""

    def __init__(self) -> None:
        self._free = memoryview(b"")

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        size_bytes += -size_bytes % _CACHE_LINE_BYTES
        if size_bytes > len(self._free):
            self._free = memoryview(_map_anonymous(max(size_bytes, _SLAB_BYTES), "MADV_HUGEPAGE"))
        buffer, self._free = self._free[:size_bytes], self._free[size_bytes:]
        return np.ndarray(shape, dtype, buffer=buffer)

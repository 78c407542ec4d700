"""Arrays in anonymous mappings: zeroed, page-aligned, and resident only once touched."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_SLAB_BYTES = 256 * 2**20
_CACHE_LINE_BYTES = 64


def advise(mapping: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # only Linux takes advice on page sizes
        mapping.madvise(getattr(mmap, advice))


def _mapping(size_bytes: int, advice: str) -> mmap.mmap:
    mapping = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    advise(mapping, advice)
    return mapping


def sparse_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """On small pages, so that what is resident is what is in use."""
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, buffer=_mapping(size_bytes, "MADV_NOHUGEPAGE"))


class WeightArena:
    """Hands out arrays end to end on huge pages, so that a step reads its weights as one stream."""

    def __init__(self) -> None:
        self._unused = memoryview(b"")

    def array(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        size_bytes += -size_bytes % _CACHE_LINE_BYTES
        if size_bytes > len(self._unused):
            self._unused = memoryview(_mapping(max(size_bytes, _SLAB_BYTES), "MADV_HUGEPAGE"))
        taken, self._unused = self._unused[:size_bytes], self._unused[size_bytes:]
        return np.ndarray(shape, dtype, buffer=taken)

"""Arrays in anonymous memory mappings: zeroed, page-aligned, and resident only once touched."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def advise(mapping: mmap.mmap, advice: str) -> None:
    """Call madvise with the named constant, where the system has it."""
    with contextlib.suppress(AttributeError, OSError):  # only Linux takes advice on page sizes
        mapping.madvise(getattr(mmap, advice))


def map_anonymous(size_bytes: int, advice: str) -> mmap.mmap:
    mapping = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    advise(mapping, advice)
    return mapping


def allocate_lazily(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Allocate zeros on small pages, so that only the part in use takes physical memory."""
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, buffer=map_anonymous(size_bytes, "MADV_NOHUGEPAGE"))

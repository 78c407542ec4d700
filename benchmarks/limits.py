"""This machine's memory read rate and int8 arithmetic peak, and the work that a model needs."""

import ctypes
import functools
import math
import mmap
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from berth.checkpoints.gguf_header import read_header

_READ_BYTES = 2**30  # far more than a last-level cache holds
_READ_PATTERNS = [(streams, ahead) for streams in (1, 2, 4, 8) for ahead in (0, 1024, 4096)]
_MULTIPLY_ADD_ROUNDS = 5_000_000


@functools.cache
def _load_loops() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/limits.so"
        command = [os.environ.get("CC", "cc"), "-O2", "-march=native", "-shared", "-fPIC"]
        subprocess.run([*command, Path(__file__).with_suffix(".c"), "-o", library], check=True)
        return ctypes.CDLL(library)


def _measure_rate(pool: ThreadPoolExecutor, work: Callable[[int], int], threads: int) -> float:
    """`work` takes a thread's index, and returns the amount that it did."""
    start = time.perf_counter()
    return sum(pool.map(work, range(threads))) / (time.perf_counter() - start)


def measure_memory_rate(threads: int) -> float:
    """Returns the bytes a second of the fastest of several read patterns, on huge pages."""
    read = _load_loops().read_memory
    read.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 3]
    mapping = mmap.mmap(-1, _READ_BYTES, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    data, part_bytes = np.frombuffer(mapping, np.uint8), _READ_BYTES // threads // 64 * 64
    data.view(np.int64).reshape(-1, 512)[:] = np.arange(_READ_BYTES // 4096)[:, None]

    def read_part(pattern: tuple[int, int], thread: int) -> int:
        read(data.ctypes.data + thread * part_bytes, part_bytes, *pattern)
        return part_bytes

    with ThreadPoolExecutor(threads) as pool:
        works = [functools.partial(read_part, pattern) for pattern in _READ_PATTERNS]
        return max(_measure_rate(pool, work, threads) for work in works * 2)


def measure_multiply_add_rate(threads: int, instruction_set: str) -> float | None:
    """Returns the int8 multiply-adds a second, or None if there is no loop for the instructions."""
    loop = getattr(_load_loops(), f"multiply_add_{instruction_set.replace('-', '_')}", None)
    if loop is None:
        return None
    loop.argtypes, loop.restype = [ctypes.c_uint64], ctypes.c_uint64
    with ThreadPoolExecutor(threads) as pool:
        return max(
            _measure_rate(pool, lambda _: loop(_MULTIPLY_ADD_ROUNDS), threads) for _ in range(15)
        )


@dataclass(frozen=True)
class TokenCost:
    """What one token needs of a model's weights. Attention and recurrent states are not counted."""

    weight_bytes: float
    layer_multiply_adds: float
    head_multiply_adds: float

    @classmethod
    def read(cls, gguf: Path) -> "TokenCost":
        with gguf.open("rb") as file:
            header = read_header(file, gguf.stat().st_size)
        metadata, family = header.metadata, header.metadata["general.architecture"]
        num_experts = metadata.get(f"{family}.expert_count")
        head = header.tensors.get("output.weight") or header.tensors["token_embd.weight"]
        weight_bytes, multiply_adds = head.size_bytes, 0
        for name, tensor in header.tensors.items():
            if name.startswith("blk."):
                is_routed = "_exps." in name
                share = metadata[f"{family}.expert_used_count"] / num_experts if is_routed else 1
                weight_bytes += tensor.size_bytes * share
                multiply_adds += math.prod(tensor.shape) * share
        return cls(weight_bytes, multiply_adds, math.prod(head.shape))

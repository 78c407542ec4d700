"""This machine's limits: memory bandwidth, and the int8 kernel's rate on cached data."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.memory import map_anonymous
from berth.inference.executors.cpu.packing import LINEAR_METHODS


def _best_seconds(work):
    times = []
    for _ in range(15):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def _product_seconds(rows, inputs, outputs, repeats):
    """Times the int8 matrix product, which is bound by memory bandwidth when it has one row."""
    shape = LINEAR_METHODS["int8"].packed_shape(outputs, inputs)
    matrix = np.ndarray(shape, np.int8, map_anonymous(math.prod(shape), "MADV_HUGEPAGE"))
    matrix[:] = 60
    x, out = np.ones((rows, inputs), np.float32), np.empty((rows, outputs), np.float32)
    program = _kernels.Program(_kernels.instruction_sets()[0])
    for _ in range(repeats):
        program.linear(np.array([rows], np.int32), out, x, matrix, None, None, 0)
    return _best_seconds(program.run), matrix


def measure(threads):
    _kernels.set_threads(threads)
    seconds, matrix = _product_seconds(1, 4096, 2**18, 1)
    with ThreadPoolExecutor(threads) as pool:
        parts = np.array_split(matrix.reshape(-1), threads)
        by_numpy = matrix.nbytes / _best_seconds(lambda: list(pool.map(np.max, parts)))
    products = 72 * 1024 * 4096 * 20 / _product_seconds(72, 1024, 4096, 20)[0]
    return (
        f"Memory reads at {by_numpy / 1e9:.1f} GB/s by NumPy, "
        f"and {matrix.nbytes / seconds / 1e9:.1f} by the product. "
        f"In cache, the product does {products / 1e9:.0f} billion multiply-adds a second."
    )

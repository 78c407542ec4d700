"""KV caches in the layouts that the kernels read. `KVCache` in csrc/kernels.h describes them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.memory import allocate_lazily
from berth.protocol.engine_limits import BLOCK_SIZE, count_cached_head_bytes
from berth.utils.units import round_up


def allocate_kv_cache(
    num_kv_heads: int, head_size: int, num_blocks: int, dtype: str, *, is_latent: bool = False
) -> NDArray[Any]:
    """Allocate one layer's cache, as [heads, blocks, keys and values, elements]."""
    head_bytes = count_cached_head_bytes(_pad(head_size), dtype, is_latent=is_latent)
    num_elements = BLOCK_SIZE * head_bytes // np.dtype(dtype).itemsize
    return allocate_lazily((num_kv_heads, num_blocks, 1 if is_latent else 2, num_elements), dtype)


def read_keys(blocks: NDArray[Any], head_size: int) -> NDArray[np.float32]:
    """Return the keys in some blocks of one head, as [tokens, head size]."""
    run = 4 if blocks.dtype == np.int8 else 1  # A key's columns that are stored side by side.
    elements, scales = np.split(blocks[:, 0], [BLOCK_SIZE * _pad(head_size)], axis=1)
    keys = elements.reshape(len(blocks), -1, BLOCK_SIZE, run).swapaxes(1, 2)
    return _decode(keys, scales, head_size)


def read_values(blocks: NDArray[Any], head_size: int) -> NDArray[np.float32]:
    """Return the values in some blocks of one head that is not latent, as [tokens, head size]."""
    run = 2 if blocks.dtype == np.int8 else 1  # The tokens whose values are interleaved.
    elements, scales = np.split(blocks[:, 1], [BLOCK_SIZE * _pad(head_size)], axis=1)
    values = elements.reshape(len(blocks), BLOCK_SIZE // run, -1, run).swapaxes(2, 3)
    return _decode(values, scales, head_size)


def _decode(elements: NDArray[Any], scales: NDArray[Any], head_size: int) -> NDArray[np.float32]:
    """Widen the tokens' padded heads, and undo an int8 cache's scales and rotation."""
    width = _pad(head_size)
    heads = elements.reshape(-1, width).astype(np.float32)
    if elements.dtype == np.int8:
        inverse = np.ones((1, 1), np.float32)
        while width % (2 * len(inverse)) == 0:
            inverse = np.block([[inverse, inverse], [inverse, -inverse]]) / 2
        heads *= scales.copy().view(np.float32).reshape(-1, 1)
        heads = (heads.reshape(-1, len(inverse)) @ inverse).reshape(-1, width)
    return heads[:, :head_size]


def _pad(head_size: int) -> int:
    return round_up(head_size, _kernels.HEAD_ALIGN)

"""The paged attention kernel, and writes to the KV cache."""

import numpy as np
import pytest

from berth.inference.executor_interface import NO_BLOCK
from tests.support.kernels import RandomKVCache, random_normal

PROMPT_BLOCKS = (9, 3, 27, 4, 11, 30, 8, 21, 15)
MIXED_BATCH = [
    *((0, PROMPT_BLOCKS, position) for position in range(50, 140)),  # a prefill chunk
    *((1, (*PROMPT_BLOCKS, *tail), 165) for tail in [(1, 2), (1, 5), (6, 7)]),  # three beams
    (2, (13,), 0),
    (3, (14, 16, 17, 18), 63),
]


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("window", [0, 1, 37])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(6, 2, 64), (2, 2, 6), (7, 1, 80), (50, 1, 16), (2, 1, 256)]
)
def test_attention_matches_the_reference_and_is_batch_invariant(
    instruction_set, precision, window, heads, kv_heads, size
):
    cache = RandomKVCache(instruction_set, precision, kv_heads, size)
    queries = random_normal(len(MIXED_BATCH), heads, size) * 3
    together = cache.attend(queries, MIXED_BATCH, window)
    pairs = list(zip(queries, MIXED_BATCH, strict=True))
    expected = [cache.attend_with_reference(query, *row[1:], window) for query, row in pairs]
    alone = [cache.attend(query[None], [row], window)[0] for query, row in pairs]
    np.testing.assert_allclose(together, expected, atol=3e-5)
    np.testing.assert_array_equal(together, alone)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_slots_outside_the_window_do_not_affect_the_output(instruction_set, precision):
    cache = RandomKVCache(instruction_set, precision, 1, 32)
    query, row = np.ones((1, 2, 32), np.float32), (0, (NO_BLOCK, 1, 2), 40)
    before = cache.attend(query, [row], window=20)
    outside = [*range(21), *range(41, 64)]
    cache.keys[outside] = cache.values[outside] = np.nan
    cache.write(outside)
    np.testing.assert_array_equal(cache.attend(query, [row], window=20), before)


@pytest.mark.parametrize("std", [1e-6, 1e-4, 1, 1e5])
def test_a_float16_cache_rounds_to_nearest_and_saturates(instruction_set, std):
    cache = RandomKVCache(instruction_set, "int8", 1, 64, std)
    expected = np.clip(cache.values[:, 0], -65504, 65504).astype(np.float16)
    np.testing.assert_array_equal(cache.data[0, :, 1].reshape(-1, 64), expected)
    first_value = cache.attend(np.zeros((1, 1, 64), np.float32), [(0, (0,), 0)])
    np.testing.assert_array_equal(first_value[0, 0], expected[0])

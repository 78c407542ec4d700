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
@pytest.mark.parametrize(
    ("heads", "size", "latent_size", "has_sinks"),
    [(3, 576, 512, False), (7, 22, 13, True), (2, 512, 0, False), (5, 64, 0, True)],
)
def test_latent_attention_and_sinks_match_the_reference_and_are_batch_invariant(
    instruction_set, precision, heads, size, latent_size, has_sinks
):
    cache = RandomKVCache(instruction_set, precision, 1, size, latent_size=latent_size)
    rows = [*MIXED_BATCH[70:], (4, tuple(range(40)), 600)]
    queries = random_normal(len(rows), heads, size) * 3
    sinks = np.float32([3, -200, 200, 0, 8, 1, 5][:heads]) if has_sinks else None
    together = cache.attend(queries, rows, sinks=sinks)
    for query, row, actual in zip(queries, rows, together, strict=True):
        expected = cache.attend_with_reference(query, *row[1:], sinks=sinks)
        np.testing.assert_allclose(actual, expected, atol=3e-5)
        np.testing.assert_array_equal(actual, cache.attend(query[None], [row], sinks=sinks)[0])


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

"""The paged attention kernel, and writes to the KV cache."""

import numpy as np
import pytest

from berth.inference.executor_interface import NO_BLOCK
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.kv_cache import read_keys, read_values
from tests.support.kernels import NUM_BLOCKS, RandomKVCache, random_normal

PROMPT_BLOCKS = (9, 3, 27, 4, 11, 30, 8, 21, 15)
MIXED_BATCH = [
    *((0, PROMPT_BLOCKS, position) for position in range(50, 140)),  # a prefill chunk
    *((1, (*PROMPT_BLOCKS, *tail), 165) for tail in [(1, 2), (1, 5), (6, 7)]),  # three beams
    (2, (13,), 0),
    (3, (14, 16, 17, 18), 63),
]
ALL_BLOCKS = tuple(range(NUM_BLOCKS))
ALL_SLOTS = range(16 * NUM_BLOCKS)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("window", [0, 1, 37])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(6, 2, 64), (2, 2, 6), (7, 1, 80), (50, 1, 16), (2, 1, 256)]
)
def test_attention_matches_the_reference_and_is_batch_invariant(
    instruction_set, dtype, window, heads, kv_heads, size
):
    cache = RandomKVCache(instruction_set, dtype, kv_heads, size)
    queries = random_normal(len(MIXED_BATCH), heads, size) * 3
    together = cache.attend(queries, MIXED_BATCH, window)
    pairs = list(zip(queries, MIXED_BATCH, strict=True))
    expected = [cache.attend_with_reference(query, *row[1:], window) for query, row in pairs]
    alone = [cache.attend(query[None], [row], window)[0] for query, row in pairs]
    np.testing.assert_allclose(together, expected, atol=3e-5)
    np.testing.assert_array_equal(together, alone)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("heads", "size", "latent_size", "has_sinks"),
    [(3, 576, 512, False), (7, 22, 13, True), (2, 512, 0, False), (5, 64, 0, True)],
)
def test_latent_attention_and_sinks_match_the_reference_and_are_batch_invariant(
    instruction_set, dtype, heads, size, latent_size, has_sinks
):
    cache = RandomKVCache(instruction_set, dtype, 1, size, latent_size=latent_size)
    rows = [*MIXED_BATCH[70:], (4, tuple(range(40)), 600)]
    queries = random_normal(len(rows), heads, size) * 3
    sinks = np.float32([3, -200, 200, 0, 8, 1, 5][:heads]) if has_sinks else None
    together = cache.attend(queries, rows, sinks=sinks)
    for query, row, actual in zip(queries, rows, together, strict=True):
        expected = cache.attend_with_reference(query, *row[1:], sinks=sinks)
        np.testing.assert_allclose(actual, expected, atol=3e-5)
        np.testing.assert_array_equal(actual, cache.attend(query[None], [row], sinks=sinks)[0])


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_slots_outside_the_window_do_not_affect_the_output(instruction_set, dtype):
    cache = RandomKVCache(instruction_set, dtype, 1, 32)
    query, row = np.ones((1, 2, 32), np.float32), (0, (NO_BLOCK, 1, 2), 40)
    before = cache.attend(query, [row], window=20)
    outside = [*range(21), *range(41, 64)]
    cache.keys[outside] = cache.values[outside] = np.nan
    cache.write(outside)
    np.testing.assert_array_equal(cache.attend(query, [row], window=20), before)


@pytest.mark.parametrize("std", [1e-6, 1e-4, 1, 1e5])
def test_a_float16_cache_rounds_to_nearest_and_saturates(instruction_set, std):
    cache = RandomKVCache(instruction_set, "float16", 1, 64, std)
    expected = np.clip(cache.values[:, 0], -65504, 65504).astype(np.float16)
    np.testing.assert_array_equal(cache.data[0, :, 1].reshape(-1, 64), expected)
    first_value = cache.attend(np.zeros((1, 1, 64), np.float32), [(0, (0,), 0)])
    np.testing.assert_array_equal(first_value[0, 0], expected[0])


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("slope", [-0.4, 0.1, 0.4, 30])
def test_scores_may_rise_or_fall_without_limit(instruction_set, dtype, slope):
    cache = RandomKVCache(instruction_set, dtype, 1, 16)
    cache.keys[:] = 0
    cache.keys[:, 0, 0] = np.float32(ALL_SLOTS) * slope
    cache.write(ALL_SLOTS)
    query = np.eye(1, 16, dtype=np.float32) * 4
    actual = cache.attend(query[None], [(0, ALL_BLOCKS, 630)])[0]
    expected = cache.attend_with_reference(query, ALL_BLOCKS, 630)
    np.testing.assert_allclose(actual, expected, atol=0.02 if dtype == "int8" else 1e-4)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("window", [0, 50, 1100])
def test_splitting_long_contexts_among_threads_changes_no_bit(instruction_set, dtype, window):
    cache = RandomKVCache(instruction_set, dtype, 2, 32)
    lengths = [(0, 2559), (1, 20), (2, 1535), (2, 1536), (3, 512), (4, 511)]
    rows = [(request, ALL_BLOCKS * 4, position) for request, position in lengths]
    queries, results = random_normal(len(rows), 6, 32) * 3, []
    for threads in (1, 3, 16, 2):
        _kernels.set_threads(threads)
        results.append(cache.attend(queries, rows, window))
        np.testing.assert_array_equal(results[-1], results[0])
    expected = cache.attend_with_reference(queries[0], *rows[0][1:], window)
    np.testing.assert_allclose(results[0][0], expected, atol=0.1 if dtype == "int8" else 3e-5)


def round_like_int8(heads, group_size):
    """Return the nearest heads that the kernels store without loss. Their size needs no padding."""
    size = heads.shape[-1]
    order = np.arange(size & -size)
    signs = [[(-1) ** int(row & column).bit_count() for column in order] for row in order]
    hadamard = np.kron(np.eye(size // len(order)), signs)
    groups = np.split(heads @ hadamard, range(group_size, size, group_size), axis=-1)
    scales = [np.abs(group).max(-1, keepdims=True) / 127 for group in groups]
    rounded = [np.rint(group / scale) * scale for group, scale in zip(groups, scales, strict=True)]
    return np.float32(np.concatenate(rounded, axis=-1) @ hadamard / len(order))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "latent_size", "window"),
    [
        *[(6, 2, 64, 0, 0), (7, 1, 80, 0, 37), (50, 1, 16, 0, 0), (2, 2, 128, 0, 1)],
        *[(3, 1, 576, 512, 0), (5, 1, 96, 40, 0)],
    ],
)
def test_an_int8_cache_has_no_error_but_its_rounding_and_is_batch_invariant(
    instruction_set, heads, kv_heads, size, latent_size, window
):
    cache = RandomKVCache(instruction_set, "int8", kv_heads, size, latent_size=latent_size)
    for array in (cache.keys, cache.values):
        array[:] = round_like_int8(array, 64 if latent_size else size)
    cache.write(ALL_SLOTS)
    rows = [*MIXED_BATCH[70:], (4, ALL_BLOCKS, 600)]
    queries = round_like_int8(random_normal(len(rows), heads, size) * 3, size)
    settings = {"window": window, "sinks": random_normal(heads) * 4 if heads % 2 else None}
    together = cache.attend(queries, rows, **settings)
    for query, row, actual in zip(queries, rows, together, strict=True):
        expected = cache.attend_with_reference(query, *row[1:], **settings)
        np.testing.assert_allclose(actual, expected, atol=5e-4)  # The weights have 15 bits.
        np.testing.assert_array_equal(actual, cache.attend(query[None], [row], **settings)[0])


def test_an_outlier_channel_does_not_take_an_int8_keys_precision(instruction_set):
    cache = RandomKVCache(instruction_set, "int8", 1, 128)
    cache.keys[:, 0, 5] = 100
    cache.write(ALL_SLOTS)
    error = read_keys(cache.data[0], 128) - cache.keys[:, 0]
    # With no rotation, a step of 100 / 127 would give errors of 0.23.
    assert error.std() < 0.03


@pytest.mark.parametrize(("dtype", "atol"), [("float32", 0), ("float16", 2e-3), ("int8", 0.04)])
@pytest.mark.parametrize("size", [6, 64, 72])
def test_a_cache_can_be_read_back(instruction_set, dtype, atol, size):
    cache = RandomKVCache(instruction_set, dtype, 2, size)
    np.testing.assert_allclose(read_keys(cache.data[1], size), cache.keys[:, 1], atol=atol)
    np.testing.assert_allclose(read_values(cache.data[1], size), cache.values[:, 1], atol=atol)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("array_index", range(3))
def test_rounding_to_int8_does_not_hide_a_non_finite_input(instruction_set, array_index, value):
    cache = RandomKVCache(instruction_set, "int8", 2, 32)
    queries = random_normal(1, 2, 32)
    (queries[0], cache.keys[70], cache.values[70])[array_index][0, 3] = value
    cache.write([70])
    ((spoiled, other),) = cache.attend(queries, [(0, ALL_BLOCKS, 200)])
    assert np.isnan(spoiled).all() and np.isfinite(other).all()

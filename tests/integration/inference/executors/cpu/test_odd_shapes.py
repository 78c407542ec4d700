"""Shapes that no model has, in arrays with no slack, so that a sanitizer sees any stray access."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.kv_cache import allocate_kv_cache
from berth.protocol.engine_limits import BLOCK_SIZE
from tests.support import numpy_kernels
from tests.support.kernels import (
    NUM_BLOCKS,
    RandomKVCache,
    int32,
    pack,
    product_tolerance,
    quantize,
    random_normal,
    run_encoder_attention,
    run_kernel,
)

# Hypothesis does not allow the function-scoped `instruction_set` fixture.
pytestmark = pytest.mark.parametrize("isa", _kernels.instruction_sets())
fewer_examples = settings(max_examples=settings().max_examples // 4)
thread_counts = st.integers(1, 5)
precisions = st.sampled_from(["float32", "int8", "int4"])


@fewer_examples
@given(thread_counts, precisions, st.integers(1, 160), st.integers(1, 300), st.integers(1, 100))
def test_linear_matches_the_reference(isa, threads, precision, rows, inputs, outputs):
    _kernels.set_threads(threads)
    x, weights = random_normal(rows, inputs), random_normal(outputs, inputs)
    residual = random_normal(rows, outputs)
    out = np.empty_like(residual)
    run_kernel(isa, "linear", rows, out, x, pack(weights, precision), None, residual, 0)
    expected = x @ quantize(weights, precision).T + residual
    np.testing.assert_allclose(out, expected, atol=2 * product_tolerance(precision, inputs))


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
def test_linear_matches_the_reference_for_whispers_odd_vocabulary(isa, precision):
    atol = product_tolerance(precision, 240)
    x, weights = random_normal(5, 240), random_normal(51865, 240)
    out = np.empty((5, 51865), np.float32)
    run_kernel(isa, "linear", 5, out, x, pack(weights, precision), None, None, 0)
    np.testing.assert_allclose(out, x @ quantize(weights, precision).T, atol=atol, rtol=0)


@fewer_examples
@given(
    thread_counts,
    st.sampled_from(["float32", "float16", "int8"]),
    st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 256)),
    st.lists(st.integers(0, NUM_BLOCKS * BLOCK_SIZE - 1), min_size=1, max_size=6),
    st.integers(0, 100),
)
def test_paged_attention_matches_the_reference(isa, threads, dtype, sizes, positions, window):
    _kernels.set_threads(threads)
    num_kv_heads, queries_per_kv, head_size = sizes
    cache = RandomKVCache(isa, dtype, num_kv_heads, head_size)
    table = tuple(reversed(range(NUM_BLOCKS)))
    rows = [(i // 2, table[: p // BLOCK_SIZE + 1], p) for i, p in enumerate(positions)]
    queries = random_normal(len(rows), num_kv_heads * queries_per_kv, head_size)
    for query, row, actual in zip(queries, rows, cache.attend(queries, rows, window), strict=True):
        expected = cache.attend_with_reference(query, *row[1:], window)
        np.testing.assert_allclose(actual, expected, atol=0.1 if dtype == "int8" else 3e-5)


@fewer_examples
@given(thread_counts, st.integers(1, 140), st.integers(1, 3), st.integers(1, 256))
def test_encoder_attention_matches_the_reference(isa, threads, rows, heads, head_size):
    _kernels.set_threads(threads)
    arrays = random_normal(3, rows, heads, head_size)
    expected = numpy_kernels.encoder_attention(*arrays)
    np.testing.assert_allclose(run_encoder_attention(isa, *arrays), expected, atol=3e-3)


@fewer_examples
@given(thread_counts, st.integers(1, 20), st.integers(1, 3000), st.integers(1, 70))
def test_top_k_matches_a_sort(isa, threads, rows, vocab_size, k):
    _kernels.set_threads(threads)
    logits = [row.copy() for row in random_normal(rows, vocab_size)]
    top_ids = [np.empty(min(k, vocab_size), np.int32) for _ in logits]
    _kernels.top_k(isa, np.empty(rows, np.float32), top_ids, logits)
    for row, ids in zip(logits, top_ids, strict=True):
        np.testing.assert_array_equal(row[ids], np.sort(row)[::-1][:k])


indices = st.integers(-2, 5) | st.sampled_from([-(2**31), 2**31 - 1, 2**27, 47, 48])


@settings(max_examples=settings().max_examples * 2)
@given(st.lists(indices, min_size=8, max_size=8), st.sampled_from(range(6)))
def test_no_index_leads_outside_an_array(isa, numbers, operation):
    pairs = [int32(numbers[start : start + 2]) for start in (1, 3, 5, 6)]
    cache = np.ones_like(allocate_kv_cache(1, 16, 3, "float16"))
    out, x = np.zeros((2, 16), np.float32), np.ones((2, 16), np.float32)
    name, *arguments = [
        ("paged_attention", out, x, cache, 16, *pairs, abs(numbers[0]) % 20, 1.0),
        ("write_kv", cache, 16, x, x, pairs[0]),
        ("copy_blocks", cache, 16, np.concatenate(pairs[:2])),
        ("embed", out, pairs[0], pack(x, "float32")),
        ("gather", out, pairs[0], x),
        ("gather_add", out, pairs[0], x),
    ][operation]
    program = _kernels.Program(isa)
    getattr(program, name)(int32([numbers[0] % 3]), *arguments)
    with contextlib.suppress(ValueError):  # a refusal is fine; reading or writing elsewhere is not
        program.run()
    assert set(np.round(out, 3).flat) <= {0, 1, 2} and (cache == 1).all()

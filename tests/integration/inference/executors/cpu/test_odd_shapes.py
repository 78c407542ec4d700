"""Shapes that no model has, in arrays with no slack, so that a sanitizer sees any stray access."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.inference.executor_interface import BLOCK_SIZE
from berth.inference.executors.cpu import _kernels, packing
from tests.support import reference_kernels
from tests.support.engines import pack
from tests.unit.inference.executors.cpu.test_attention import BLOCKS, Paged, ints
from tests.unit.inference.executors.cpu.test_encoder_attention import attend_all, exact
from tests.unit.inference.executors.cpu.test_linear import held, normal

pytestmark = pytest.mark.parametrize("name", _kernels.instruction_sets())
few = settings(max_examples=settings().max_examples // 4)
threads = st.integers(1, 5)
precisions = st.sampled_from(["float32", "int8", "int4"])


@few
@given(threads, precisions, st.integers(1, 160), st.integers(1, 300), st.integers(1, 100))
def test_products(name, threads, precision, rows, inputs, outputs):
    _kernels.set_threads(threads)
    x, weights, residual = normal(rows, inputs), normal(outputs, inputs), normal(rows, outputs)
    out, program = np.empty_like(residual), _kernels.Program(name)
    program.linear(ints([rows]), out, x, pack(weights, precision), None, residual, 0)
    program.run()
    np.testing.assert_allclose(out, x @ held(weights, precision).T + residual, atol=0.01)


@few
@given(threads, st.integers(1, 9), st.integers(1, 40), st.integers(1, 70), st.integers(1, 5))
def test_experts(name, threads, rows, width, inner, count):
    _kernels.set_threads(threads)
    x, scores, active = normal(rows, width), normal(rows, count, seed=1), (count + 1) // 2
    gates, ups = (normal(count, inner, width, seed=seed) / 5 for seed in (2, 3))
    downs = normal(count, width, inner, seed=4) / 5
    first = [pack(packing.interleave(*pair), "float32") for pair in zip(gates, ups, strict=True)]
    matrices = np.concatenate(first), np.concatenate([pack(down, "float32") for down in downs])
    out, program = np.empty_like(x), _kernels.Program(name)
    program.mix_experts(ints([rows]), out, x, scores, x.copy(), *matrices, inner, active, True)
    program.run()
    for row, result, own in zip(x, out, scores, strict=True):
        chosen = np.argsort(-own)[:active]
        shares = np.exp(own[chosen]) / np.exp(own[chosen]).sum()
        parts = [
            downs[e] @ (reference_kernels.silu(gates[e] @ row) * (ups[e] @ row)) for e in chosen
        ]
        np.testing.assert_allclose(result, row + shares @ parts, atol=1e-3)


@few
@given(
    threads,
    precisions,
    st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 256)),
    st.lists(st.integers(0, BLOCKS * BLOCK_SIZE - 1), min_size=1, max_size=6),
    st.integers(0, 100),
)
def test_attention(name, threads, precision, heads, positions, window):
    _kernels.set_threads(threads)
    kv_heads, sharing, size = heads
    paged = Paged(name, precision, kv_heads, size)
    table = tuple(reversed(range(BLOCKS)))
    rows = [(n // 2, table[: at // BLOCK_SIZE + 1], at) for n, at in enumerate(positions)]
    queries = normal(len(rows), kv_heads * sharing, size)
    for query, row, result in zip(queries, rows, paged.attend(queries, rows, window), strict=True):
        np.testing.assert_allclose(result, paged.twin(query, *row[1:], window), atol=3e-5)


@few
@given(threads, st.integers(1, 140), st.integers(1, 3), st.integers(1, 256))
def test_full_attention(name, threads, rows, heads, size):
    _kernels.set_threads(threads)
    arrays = normal(3, rows, heads, size)
    np.testing.assert_allclose(attend_all(name, *arrays), exact(*arrays), atol=3e-3)


@few
@given(threads, st.integers(1, 20), st.integers(1, 3000), st.integers(1, 70))
def test_ranking(name, threads, rows, size, wanted):
    _kernels.set_threads(threads)
    logits = [row.copy() for row in normal(rows, size)]
    top_ids = [np.empty(min(wanted, size), np.int32) for _ in logits]
    _kernels.rank(name, np.empty(rows, np.float32), top_ids, logits)
    for row, ids in zip(logits, top_ids, strict=True):
        np.testing.assert_array_equal(row[ids], np.sort(row)[::-1][:wanted])


indices = st.integers(-2, 5) | st.sampled_from([-(2**31), 2**31 - 1, 2**27, 47, 48])


@settings(max_examples=settings().max_examples * 2)
@given(st.lists(indices, min_size=8, max_size=8), st.sampled_from(range(6)))
def test_no_index_leads_outside_an_array(name, numbers, which):
    count, *pairs = ints(numbers[:1]) % 3, *(ints(numbers[at : at + 2]) for at in (1, 3, 5, 6))
    cache = np.ones_like(packing.new_cache(1, 16, 3, "int8"))
    out, x = np.zeros((2, 16), np.float32), np.ones((2, 16), np.float32)
    method, *arguments = [
        ("attend", out, x, cache, 16, *pairs, abs(numbers[0]) % 20, 1.0),
        ("store", cache, 16, x, x, pairs[0]),
        ("copy_blocks", cache, 16, np.concatenate(pairs[:2])),
        ("embed", out, pairs[0], pack(x, "float32")),
        ("gather", out, pairs[0], x),
        ("add_rows", out, pairs[0], x),
    ][which]
    program = _kernels.Program(name)
    getattr(program, method)(count, *arguments)
    with contextlib.suppress(ValueError):
        program.run()
    assert set(np.round(out, 3).flat) <= {0, 1, 2} and (cache == 1).all()

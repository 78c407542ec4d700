import numpy as np
import pytest

from berth.inference.executor_interface import BLOCK_SIZE, NO_BLOCK
from berth.inference.executors.cpu import _kernels, packing
from tests.support import reference_kernels

BLOCKS = 40


def ints(values):
    return np.array(values, np.int32)


class Paged:
    """A cache whose every slot holds a random key and value."""

    def __init__(self, name, precision, kv_heads, size, spread=1):
        self.name, self.size = name, size
        self.cache = packing.new_cache(kv_heads, size, BLOCKS, precision)
        shape = (2, BLOCKS * BLOCK_SIZE, kv_heads, size)
        self.keys, self.values = (
            np.random.default_rng(0).standard_normal(shape, np.float32) * spread
        )
        self.store(range(shape[1]))

    def store(self, slots):
        slots, program = ints(slots), _kernels.Program(self.name)
        keys, values = (a[slots].reshape(len(slots), -1) for a in (self.keys, self.values))
        program.store(ints([len(slots)]), self.cache, self.size, keys, values, slots)
        program.run()

    def attend(self, queries, rows, window=0):
        """Each row is a request, a block table and a position."""
        requests, tables, positions = zip(*rows, strict=True)
        distinct = list(dict.fromkeys(tables))
        starts = [sum(map(len, distinct[: distinct.index(table)])) for table in tables]
        flat = queries.reshape(len(rows), -1)
        out, program = np.zeros_like(flat), _kernels.Program(self.name)
        indices = map(ints, (positions, requests, starts, sum(distinct, ())))
        program.attend(
            ints([len(rows)]), out, flat, self.cache, self.size, *indices, window, self.size**-0.5
        )
        program.run()
        return out.reshape(queries.shape)

    def twin(self, query, table, position, window=0):
        seen = range(max(0, position - window + 1) if window else 0, position + 1)
        slots = [table[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for p in seen]
        stored = (a[slots].astype(self.cache.dtype) for a in (self.keys, self.values))
        return reference_kernels.attend(query, *stored)


PROMPT = (9, 3, 27, 4, 11, 30, 8, 21, 15)
ROWS = [
    *((0, PROMPT, position) for position in range(50, 140)),  # a chunk of a prompt
    *((1, (*PROMPT, *tail), 165) for tail in [(1, 2), (1, 5), (6, 7)]),  # beams
    (2, (13,), 0),
    (3, (14, 16, 17, 18), 63),
]


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("window", [0, 1, 37])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(6, 2, 64), (2, 2, 6), (7, 1, 80), (50, 1, 16), (2, 1, 256)]
)
def test_matches_its_twin_and_itself_alone(
    instruction_set, precision, window, heads, kv_heads, size
):
    paged = Paged(instruction_set, precision, kv_heads, size)
    queries = np.random.default_rng(1).standard_normal((len(ROWS), heads, size), np.float32) * 3
    together = paged.attend(queries, ROWS, window)
    for query, row, result in zip(queries, ROWS, together, strict=True):
        np.testing.assert_allclose(result, paged.twin(query, *row[1:], window), atol=3e-5)
        np.testing.assert_array_equal(result, paged.attend(query[None], [row], window)[0])


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_what_a_query_cannot_see_is_never_used(instruction_set, precision):
    paged = Paged(instruction_set, precision, 1, 32)
    query, row = np.ones((1, 2, 32), np.float32), (0, (NO_BLOCK, 1, 2), 40)
    before = paged.attend(query, [row], window=20)
    unseen = [*range(21), *range(41, 64)]
    paged.keys[unseen] = paged.values[unseen] = np.nan
    paged.store(unseen)
    np.testing.assert_array_equal(paged.attend(query, [row], window=20), before)


@pytest.mark.parametrize("spread", [1e-6, 1e-4, 1, 1e5])
def test_float16_rounds_to_nearest_and_saturates(instruction_set, spread):
    paged = Paged(instruction_set, "int8", 1, 64, spread)
    expected = np.clip(paged.values[:, 0], -65504, 65504).astype(np.float16)
    np.testing.assert_array_equal(paged.cache[0, :, 1].reshape(-1, 64), expected)
    only_first = paged.attend(np.zeros((1, 1, 64), np.float32), [(0, (0,), 0)])
    np.testing.assert_array_equal(only_first[0, 0], expected[0])

"""The extension refuses what would take a kernel outside its arrays."""

import numpy as np
import pytest

from berth.inference.executors.cpu import _kernels, packing
from tests.support.engines import pack


def ints(*values):
    return np.array(values, np.int32)


def rows(width, dtype=np.float32):
    return np.zeros((2, width), dtype)


MATRIX = pack(np.ones((40, 70), np.float32), "int8")
CACHE = packing.new_cache(2, 8, 3, "int8")
ONE = ints(1)


def attend(position=0, start=0, blocks=(0,), width=16, size=8):
    indices = ints(position), ints(0), ints(start), ints(*blocks)
    return "attend", ONE, rows(width), rows(width), CACHE, size, *indices, 0, 1.0


MISTAKES = {
    "another number of inputs": ("linear", ONE, rows(40), rows(200), MATRIX, None, None, False),
    "another number of outputs": ("linear", ONE, rows(80), rows(70), MATRIX, None, None, False),
    "bias must be": ("linear", ONE, rows(40), rows(70), MATRIX, rows(40)[0], None, False),
    "residual must": ("linear", ONE, rows(40), rows(70), MATRIX, None, rows(8), False),
    "row count": ("linear", ints(3), rows(40), rows(70), MATRIX, None, None, False),
    "x must be a contiguous": ("rotate", ONE, rows(8), rows(16)[:, ::2], rows(8), 8),
    "out must be a contiguous": ("rotate", ONE, rows(8, np.float16), rows(8), rows(8), 8),
    "whole heads": ("rotate", ONE, rows(8), rows(8), rows(8), 4),
    "other experts": ("mix_experts", ONE, *[rows(70)] * 4, MATRIX, MATRIX, 70, 1, True),
    "multiple of the weight": ("normalise", ONE, rows(8), rows(8), rows(5)[0], None, 1.0),
    "index is out": ("embed", ONE, rows(70), ints(64), MATRIX),
    "an index is out": ("gather", ONE, rows(4), ints(-1), rows(4)),
    "slot is outside": ("store", ONE, CACHE, 8, rows(16), rows(16), ints(48)),
    "a block is outside": ("copy_blocks", ONE, CACHE, 8, ints(0, 3)),
    "block is outside": attend(blocks=(3,)),
    "position is outside": attend(position=16),
    "outside its block table": attend(start=-1),
    "multiple of the cache's heads": attend(width=24),
    "keys and values must have one width": ("attend_all", ONE, *[rows(16)] * 3, rows(8), 8, 1.0),
    "one width, of whole heads": ("attend_all", ONE, *[rows(16)] * 4, 6, 1.0),
    "head size must be": ("attend_all", ONE, *[rows(16)] * 4, 0, 1.0),
    "does not match the head size": attend(size=32),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_refused(message):
    method, *arguments = MISTAKES[message]
    program = _kernels.Program("portable")
    with pytest.raises(ValueError, match=message):
        getattr(program, method)(*arguments)
        program.run()


def test_unknown_kernels_are_refused():
    with pytest.raises(ValueError, match="no kernels named 'sse9'"):
        _kernels.Program("sse9")

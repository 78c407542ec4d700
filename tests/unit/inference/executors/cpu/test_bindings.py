"""The extension refuses any call that would take a kernel outside its arrays."""

import numpy as np
import pytest

from berth.checkpoints.schemes import GGML_SCHEMES
from berth.inference.executors.cpu import _kernels, packing
from berth.inference.executors.cpu.kv_cache import allocate_kv_cache
from tests.support.kernels import ACTIVATIONS, int32, pack, run_kernel


def rows(width, dtype=np.float32):
    return np.zeros((2, width), dtype)


MATRIX = pack(np.ones((40, 70), np.float32), "int8")
BYTES, Q8_0 = packing.StoredMethod(GGML_SCHEMES["Q8_0"]).as_matrix(MATRIX[0])
CACHE = allocate_kv_cache(2, 8, 3, "float16")


def attention_call(position=0, start=0, blocks=(0,), width=16, head_size=8):
    indices = map(int32, ([position], [0], [start], blocks))
    return "paged_attention", 1, rows(width), rows(width), CACHE, head_size, *indices, 0, 1.0


def moe_call(num_experts=1, top_k=1, num_groups=1):
    up, down = (MATRIX, None, None, 0), (pack(np.ones((70, 40)), "int8"), None, None, 0)
    routing = (top_k, num_groups, 1, False, False, 0.0, *rows(num_experts))
    return "fused_moe", 1, rows(70), rows(70), rows(num_experts), None, up, down, 40, routing


def conv_call(run=(0, 1, 0, 0), slot_size=8):
    states = (rows(slot_size), int32(run), int32([0, 0]))
    return "causal_conv1d", 1, rows(8), rows(8), states, rows(8), rows(8)[0], 0


# Every refusal is a ValueError, so a part of its message shows which check made it.
INVALID_CALLS = {
    "another number of inputs": ("linear", 1, rows(40), rows(200), MATRIX, None, None, 0),
    "another number of outputs": ("linear", 1, rows(80), rows(70), MATRIX, None, None, 0),
    "bias must hold": ("linear", 1, rows(40), rows(70), MATRIX, rows(40)[0], None, 0),
    "residual must": ("linear", 1, rows(40), rows(70), MATRIX, None, rows(8), 0),
    "row count": ("linear", 3, rows(40), rows(70), MATRIX, None, None, 0),
    "x must be a contiguous": ("apply_rope", 1, rows(8), rows(16)[:, ::2], rows(8), 8),
    "out must be a contiguous": ("apply_rope", 1, rows(8, np.float16), rows(8), rows(8), 8),
    "whole heads": ("apply_rope", 1, rows(8), rows(8), rows(8), 4),
    "number of outputs": moe_call(num_experts=2),
    "top_k must be": moe_call(top_k=2),
    "equal groups": moe_call(num_groups=2),
    "each be whole heads": ("linear_per_head", 1, rows(40), rows(70), (MATRIX, None, None, 0), 3),
    "so must a gate": ("multiply", 1, rows(8), rows(8), rows(4), None, 0),
    "outside its row": ("copy_columns", 1, rows(8), rows(8), int32([0, 5, 4])),
    "a run is outside": conv_call(run=(1, 2, 0, 0)),
    "run is outside": conv_call(run=(0, 0, 0, 0)),
    "a state slot is out": conv_call(run=(0, 1, 2, 0)),
    "state slot is out": conv_call(run=(0, 1, 0, -1)),
    "slot is too small": conv_call(slot_size=7),
    "up must be given": (
        "linear",
        1,
        rows(40),
        rows(70),
        MATRIX,
        None,
        None,
        ACTIVATIONS["SILU_AND_MUL"],
    ),
    "another scheme": ("linear", 1, rows(40), rows(70), (BYTES, Q8_0), None, None, 0),
    "not supported": ("linear", 1, rows(40), rows(70), (BYTES, (99, *Q8_0[1:])), None, None, 0),
    "each padded input": ("embed", 1, rows(70), int32([0]), (*MATRIX[:2], rows(70)[0])),
    "multiple of the weight": ("norm", 1, rows(8), rows(8), rows(5)[0], None, 1.0),
    "index is out": ("embed", 1, rows(70), int32([64]), MATRIX),
    "an index is out": ("gather", 1, rows(4), int32([-1]), rows(4)),
    "slot is outside": ("write_kv", 1, CACHE, 8, rows(16), rows(16), int32([48])),
    "a block is outside": ("copy_blocks", 1, CACHE, 8, int32([0, 3])),
    "block is outside": attention_call(blocks=(3,)),
    "position is outside": attention_call(position=16),
    "outside its block table": attention_call(start=-1),
    "multiple of the cache's heads": attention_call(width=24),
    "does not match the head size": attention_call(head_size=32),
    "must be 1 to 576": attention_call(head_size=577),
    "values must have one width": ("encoder_attention", 1, *[rows(16)] * 3, rows(8), 8, 1.0),
    "one width, of whole heads": ("encoder_attention", 1, *[rows(16)] * 4, 6, 1.0),
    "head size must be": ("encoder_attention", 1, *[rows(16)] * 4, 0, 1.0),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_an_invalid_call_is_refused(message):
    with pytest.raises(ValueError, match=message):
        run_kernel("portable", *INVALID_CALLS[message])


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match="sse9"):
        _kernels.Program("sse9")

"""The kernel against the plain path: under Triton's interpreter, unless there is a GPU."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from berth.inference.executor_interface import KVCacheSpec
from berth.inference.executors.torch.batch import Packer
from berth.inference.executors.torch.kv_cache import Shape
from berth.inference.executors.torch.self_check import check_attention, forked_step
from tests.support.engines import DEVICE

kernels = pytest.importorskip("berth.inference.executors.torch.triton_attention")

# Tokens, those that the beams share, and beams.
RAGGED = ((1, 0, 1), (16, 16, 2), (17, 16, 3), (150, 100, 3), (77, 64, 11), (300, 0, 1))
# The interpreter has no bfloat16 product.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE != "cpu")]

COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from berth.inference.executors.torch import triton_attention as kernels

for target, dtype, width, sharing, size in [
    (GPUTarget("cuda", 86, 32), "bf16", 2, 4, 128),
    (GPUTarget("cuda", 86, 32), "fp16", 2, 8, 256),
    (GPUTarget("hip", "gfx942", 64), "fp16", 2, 1, 64),
]:
    sizes, tile = kernels.tiling(sharing, size, 8, width)
    types = dict.fromkeys(["queries", "keys", "values", "out"], f"*{dtype}")
    types |= dict.fromkeys(["groups", "positions", "starts", "block_ids"], "*i64")
    types |= {"partials": "*fp32", "scale": "fp32"}
    for kernel, more in (kernels.partial_attention, {"TILE": tile, "BLOCK": 16}), (kernels.merge_partials, {}):
        signature = {n: "constexpr" if n.isupper() else types.get(n, "i32") for n in kernel.arg_names}
        source = ASTSource(kernel, signature, sizes | more)
        print(triton.compile(source, target, {"num_stages": 2}).metadata.shared)
"""  # noqa: E501


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    """The interpreter takes milliseconds over each program."""
    if DEVICE == "cpu":
        monkeypatch.setattr(kernels, "_MOST_SPLITS", 2)


def check(heads, sharing, size, requests, *, window=None, dtype=torch.float32, rows=8):
    like, shape = (
        torch.empty(0, dtype=dtype, device=DEVICE),
        Shape(KVCacheSpec(window), heads, size),
    )
    check_attention(partial(kernels.attend_lone, rows), shape, sharing, rows, like, requests)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [None, 21, 100])
def test_ragged_lengths_and_forked_blocks(dtype, window):
    check(2, 3, 24, RAGGED, window=window, dtype=dtype)


def test_every_head_size():
    """A GPU compiles a kernel for each, so there only those that models have are tried."""
    usual = (2, 20, 32, 48, 64, 80, 96, 112, 128, 160, 192, 256)
    for size in range(2, 257, 2) if DEVICE == "cpu" else usual:
        check(1, 2, size, [(35, 16, 2)])


@pytest.mark.parametrize(("sharing", "rows"), [(1, 8), (7, 8), (16, 4), (71, 1)])
def test_heads_that_share_keys(sharing, rows):
    check(2, sharing, 16, RAGGED[2:4], rows=rows)


def test_beams_are_grouped_over_what_they_share():
    step, _ = forked_step(KVCacheSpec(), RAGGED)
    groups = Packer(torch.device("cpu"), 10**4, 8, 0, 0).pack(step).readings[KVCacheSpec()].groups
    expected = [
        [0, 1, 1],
        [1, 2, 16],
        [3, 3, 16],
        [6, 3, 96],
        [9, 8, 64],
        [17, 3, 64],
        [20, 1, 300],
    ]
    assert groups.tolist() == expected


def test_it_compiles_for_real_gpus_within_their_shared_memory(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", COMPILE], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    shared_bytes = list(map(int, result.stdout.split()))
    assert len(shared_bytes) == 6 and max(shared_bytes) <= 99 * 1024  # an RTX A6000's

"""The Triton kernels against the reference. With no GPU, they run in Triton's interpreter."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from berth.inference.executor_interface import KVCacheSpec
from berth.inference.executors.torch.attention import AttentionLayer
from berth.inference.executors.torch.batch import BatchPacker
from berth.inference.executors.torch.kv_cache import CacheShape, KVCache, LayerKVCache
from berth.inference.executors.torch.self_check import check_decode_attention, make_decode_batch
from tests.support.engines import DEVICE

kernels = pytest.importorskip("berth.inference.executors.torch.triton_attention")

# For each request: its tokens, the tokens that its beams share, and its beams.
RAGGED = ((1, 0, 1), (16, 16, 2), (17, 16, 3), (150, 100, 3), (77, 64, 11), (300, 0, 1))
DTYPES = [torch.float32, torch.float16]
if DEVICE != "cpu":  # the interpreter has no bfloat16 product
    DTYPES.append(torch.bfloat16)

COMPILE_SCRIPT = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from berth.inference.executors.torch import triton_attention as kernels

for target, dtype, queries_per_kv, head_size in [
    (GPUTarget("cuda", 86, 32), "bf16", 4, 128),
    (GPUTarget("cuda", 86, 32), "fp16", 8, 256),
    (GPUTarget("hip", "gfx942", 64), "fp16", 1, 64),
]:
    constants, tile_size = kernels.choose_tiling(queries_per_kv, head_size, 8, 2)
    types = dict.fromkeys(["queries", "keys", "values", "out"], f"*{dtype}")
    types |= dict.fromkeys(["groups", "positions", "table_starts", "block_tables"], "*i64")
    types |= {"partials": "*fp32", "scale": "fp32"}
    tiling = {"TILE_SIZE": tile_size, "BLOCK_SIZE": 16}
    for kernel, extra in (kernels.partial_attention, tiling), (kernels.merge_partials, {}):
        names = kernel.arg_names
        signature = {n: "constexpr" if n.isupper() else types.get(n, "i32") for n in names}
        source = ASTSource(kernel, signature, constants | extra)
        print(triton.compile(source, target, {"num_stages": 2}).metadata.shared)
"""


@pytest.fixture(autouse=True)
def _few_splits(monkeypatch):
    """The interpreter takes milliseconds for each program."""
    if DEVICE == "cpu":
        monkeypatch.setattr(kernels, "_MAX_SPLITS", 2)


def assert_matches_reference(shape, queries_per_kv, requests, dtype=torch.float32, group_size=8):
    kernel = partial(kernels.decode_attention, group_size)
    like = torch.empty(0, dtype=dtype, device=DEVICE)
    layer = AttentionLayer(LayerKVCache(shape, like, like), shape.num_kv_heads * queries_per_kv, 1)
    check_decode_attention(kernel, layer, group_size, requests)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [None, 21, 100])
def test_ragged_lengths_and_forked_blocks_match_the_reference(dtype, window):
    assert_matches_reference(CacheShape(KVCacheSpec(window), 2, 24), 3, RAGGED, dtype)


def test_every_head_size_matches_the_reference():
    """A GPU compiles a kernel for each size, so there only the sizes of real models are tried."""
    common = (2, 20, 32, 48, 64, 80, 96, 112, 128, 160, 192, 256)
    for head_size in range(2, 257, 2) if DEVICE == "cpu" else common:
        assert_matches_reference(CacheShape(KVCacheSpec(), 1, head_size), 2, [(35, 16, 2)])


@pytest.mark.parametrize(("queries_per_kv", "group_size"), [(1, 8), (7, 8), (16, 4), (71, 1)])
def test_grouped_query_heads_match_the_reference(queries_per_kv, group_size):
    shape = CacheShape(KVCacheSpec(), 2, 16)
    assert_matches_reference(shape, queries_per_kv, RAGGED[2:4], group_size=group_size)


def test_beams_are_grouped_with_the_tokens_that_they_share():
    batch, num_blocks = make_decode_batch(KVCacheSpec(), RAGGED)
    kv_cache = KVCache(lambda _: num_blocks)
    kv_cache.add_layer(CacheShape(KVCacheSpec(), 1, 16))
    packed = BatchPacker(torch.device("cpu"), kv_cache, 32, num_blocks, 8).pack(batch)
    assert packed.attention_metadata[KVCacheSpec()].decode_groups.tolist() == [
        [0, 1, 1],
        [1, 2, 16],
        [3, 3, 16],
        [6, 3, 96],
        [9, 8, 64],
        [17, 3, 64],
        [20, 1, 300],
    ]


def test_the_kernels_compile_for_real_gpus_within_their_shared_memory(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", COMPILE_SCRIPT]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    shared_bytes = list(map(int, result.stdout.split()))
    assert len(shared_bytes) == 6 and max(shared_bytes) <= 99 * 1024  # an RTX A6000's limit

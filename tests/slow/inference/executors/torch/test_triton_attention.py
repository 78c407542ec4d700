"""The Triton kernels against the reference. With no GPU, they run in Triton's interpreter."""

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


@pytest.fixture(autouse=True)
def _few_splits(monkeypatch):
    """The interpreter takes milliseconds for each program."""
    if DEVICE == "cpu":
        monkeypatch.setattr(kernels, "_MAX_SPLITS", 2)


def assert_matches_reference(shape, queries_per_kv, requests, dtype=torch.float32, has_sinks=False):
    like, num_heads = (
        torch.empty(0, dtype=dtype, device=DEVICE),
        shape.num_kv_heads * queries_per_kv,
    )
    sinks = torch.empty(num_heads, device=DEVICE) if has_sinks else None
    layer = AttentionLayer(LayerKVCache(shape, like, like), num_heads, 1, sinks)
    group_size = kernels.choose_group_size([layer])
    check_decode_attention(
        partial(kernels.decode_attention, group_size), layer, group_size, requests
    )
    return group_size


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
    assert assert_matches_reference(shape, queries_per_kv, RAGGED[2:4]) == group_size


@pytest.mark.parametrize(
    ("num_kv_heads", "queries_per_kv", "head_size", "latent_size", "dtype"),
    [
        (2, 8, 64, None, DTYPES[-1]),
        (2, 3, 512, None, DTYPES[-1]),
        (1, 20, 576, 512, DTYPES[-1]),
        (1, 20, 576, 512, torch.float32),
        (2, 2, 40, 24, torch.float32),
        (1, 2, 520, None, DTYPES[-1]),
    ],
)
def test_sinks_latents_and_large_heads_match_the_reference(
    num_kv_heads, queries_per_kv, head_size, latent_size, dtype
):
    shape = CacheShape(KVCacheSpec(), num_kv_heads, head_size, latent_size)
    assert_matches_reference(shape, queries_per_kv, [(35, 16, 2)], dtype, has_sinks=True)


def test_beams_are_grouped_with_the_tokens_that_they_share():
    batch, num_blocks = make_decode_batch(KVCacheSpec(), RAGGED)
    kv_cache = KVCache(lambda _: num_blocks)
    kv_cache.add_layer(CacheShape(KVCacheSpec(), 1, 16))
    packer = BatchPacker(torch.device("cpu"), kv_cache, 32, num_blocks)
    packer.max_group_size = 8
    assert packer.pack(batch).attention_metadata[KVCacheSpec()].decode_groups.tolist() == [
        [0, 1, 1],
        [1, 2, 16],
        [3, 3, 16],
        [6, 3, 96],
        [9, 8, 64],
        [17, 3, 64],
        [20, 1, 300],
    ]

"""Paged attention for decoding, as Triton kernels that read the block tables in place.

Each program takes one KV head of one decode group: some beams of a request. It reads their shared
prefix once, for all of their queries, and then each beam's own tokens. As in flash-decoding, a
sequence's tiles are divided among several programs, and a second kernel merges their results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from berth.inference.executors.torch.attention import AttentionLayer
from berth.inference.executors.torch.batch import AttentionMetadata
from berth.protocol.engine_limits import BLOCK_SIZE

_TARGET_NUM_PROGRAMS = 1024  # enough to saturate a large GPU's memory bandwidth
_MAX_SPLITS = 16
_KEY_TILE_BYTES = 2**14  # so that a few tiles fit in any GPU's shared memory
_MIN_DOT_SIZE = 16  # the smallest dimension that tl.dot accepts


@triton.jit(do_not_specialize=["sliding_window"])  # type: ignore[untyped-decorator]
def partial_attention(
    # [groups, KV heads, splits, NUM_QUERIES, HEAD_SIZE + 2]: the accumulator, its max and its sum
    partials: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    groups: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    query_row_stride: tl.tensor,
    sliding_window: tl.tensor,
    scale: tl.tensor,
    QUERIES_PER_KV: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    NUM_QUERIES: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Run an online softmax over every `num_splits`-th tile of a group's keys."""
    group, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    num_kv_heads, num_splits = tl.num_programs(1), tl.num_programs(2)
    first_row = tl.load(groups + 3 * group)
    num_beams = tl.load(groups + 3 * group + 1).to(tl.int32)
    num_shared = tl.load(groups + 3 * group + 2).to(tl.int32)

    index, dim = tl.arange(0, NUM_QUERIES), tl.arange(0, PADDED_HEAD_SIZE)
    query_beam, head = index // QUERIES_PER_KV, kv_head * QUERIES_PER_KV + index % QUERIES_PER_KV
    is_query, is_dim = query_beam < num_beams, dim < HEAD_SIZE
    query_row, query_mask = first_row + query_beam, is_query[:, None] & is_dim[None, :]
    query_offset = query_row * query_row_stride + head * HEAD_SIZE
    query = tl.load(queries + query_offset[:, None] + dim[None, :], mask=query_mask, other=0.0)
    query_position = tl.load(positions + query_row, mask=is_query, other=0).to(tl.int32)
    window = tl.where(sliding_window > 0, sliding_window, 2**30)

    max_score = tl.full([NUM_QUERIES], -1e30, tl.float32)
    exp_sum = tl.zeros([NUM_QUERIES], tl.float32)
    acc = tl.zeros([NUM_QUERIES, PADDED_HEAD_SIZE], tl.float32)
    earliest = tl.maximum(tl.min(tl.where(is_query, query_position, 2**30)) - window + 1, 0)
    for beam in range(num_beams):
        table = block_tables + tl.load(table_starts + first_row + beam)
        end = tl.load(positions + first_row + beam).to(tl.int32) + 1
        start = tl.where(beam == 0, earliest, tl.maximum(num_shared, earliest))
        for tile_start in range(start + split * TILE_SIZE, end, num_splits * TILE_SIZE):
            position = tile_start + tl.arange(0, TILE_SIZE)
            block = tl.load(table + position // BLOCK_SIZE, mask=position < end, other=-1)
            slot, is_cached = block * BLOCK_SIZE + position % BLOCK_SIZE, block >= 0
            offset = ((slot * num_kv_heads + kv_head) * HEAD_SIZE)[:, None] + dim[None, :]
            kv_mask = is_cached[:, None] & is_dim[None, :]
            key = tl.load(keys + offset, mask=kv_mask, other=0.0)
            value = tl.load(values + offset, mask=kv_mask, other=0.0)

            in_sequence = (position[None, :] < num_shared) | (query_beam[:, None] == beam)
            in_window = query_position[:, None] - position[None, :] < window
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            scores = tl.where(in_sequence & in_window & is_cached[None, :], scores, float("-inf"))
            new_max = tl.maximum(max_score, tl.max(scores, 1))
            rescale, weights = tl.exp(max_score - new_max), tl.exp(scores - new_max[:, None])
            tile_output = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
            acc = acc * rescale[:, None] + tile_output
            exp_sum = exp_sum * rescale + tl.sum(weights, 1)
            max_score = new_max

    program = (group * num_kv_heads + kv_head) * num_splits + split
    out = partials + (program * NUM_QUERIES + index) * (HEAD_SIZE + 2)
    tl.store(out[:, None] + dim[None, :], acc, mask=query_mask)
    tl.store(out + HEAD_SIZE, max_score, mask=is_query)
    tl.store(out + HEAD_SIZE + 1, exp_sum, mask=is_query)


@triton.jit(do_not_specialize=["num_splits"])  # type: ignore[untyped-decorator]
def merge_partials(
    out: tl.tensor,
    partials: tl.tensor,
    groups: tl.tensor,
    num_splits: tl.tensor,
    QUERIES_PER_KV: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    NUM_QUERIES: tl.constexpr,
) -> None:
    """Combine the splits of one group and KV head, and write the normalized output."""
    group, kv_head, num_kv_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    first_row, num_beams = tl.load(groups + 3 * group), tl.load(groups + 3 * group + 1)
    index, dim = tl.arange(0, NUM_QUERIES), tl.arange(0, PADDED_HEAD_SIZE)
    query_beam = index // QUERIES_PER_KV
    is_query = query_beam < num_beams
    query_mask = is_query[:, None] & (dim < HEAD_SIZE)[None, :]

    max_score = tl.full([NUM_QUERIES], -1e30, tl.float32)
    exp_sum = tl.zeros([NUM_QUERIES], tl.float32)
    acc = tl.zeros([NUM_QUERIES, PADDED_HEAD_SIZE], tl.float32)
    for split in range(num_splits):
        program = (group * num_kv_heads + kv_head) * num_splits + split
        partial = partials + (program * NUM_QUERIES + index) * (HEAD_SIZE + 2)
        split_acc = tl.load(partial[:, None] + dim[None, :], mask=query_mask, other=0.0)
        split_max = tl.load(partial + HEAD_SIZE, mask=is_query, other=0.0)
        split_sum = tl.load(partial + HEAD_SIZE + 1, mask=is_query, other=1.0)
        new_max = tl.maximum(max_score, split_max)
        rescale, split_scale = tl.exp(max_score - new_max), tl.exp(split_max - new_max)
        acc = acc * rescale[:, None] + split_acc * split_scale[:, None]
        exp_sum = exp_sum * rescale + split_sum * split_scale
        max_score = new_max
    row_kv_head = (first_row + query_beam) * num_kv_heads + kv_head
    offset = (row_kv_head * QUERIES_PER_KV + index % QUERIES_PER_KV) * HEAD_SIZE
    attended = (acc / exp_sum[:, None]).to(out.dtype.element_ty)
    tl.store(out + offset[:, None] + dim[None, :], attended, mask=query_mask)


def choose_tiling(
    queries_per_kv: int, head_size: int, max_group_size: int, element_bytes: int
) -> tuple[dict[str, int], int]:
    """Return the constants that both kernels are compiled for, and the keys in a tile."""
    padded_head_size = max(_MIN_DOT_SIZE, triton.next_power_of_2(head_size))
    constants = {
        "QUERIES_PER_KV": queries_per_kv,
        "HEAD_SIZE": head_size,
        "PADDED_HEAD_SIZE": padded_head_size,
        "NUM_QUERIES": max(_MIN_DOT_SIZE, triton.next_power_of_2(max_group_size * queries_per_kv)),
    }
    tile_size = _KEY_TILE_BYTES // (padded_head_size * element_bytes)
    return constants, min(64, max(_MIN_DOT_SIZE, tile_size))


def decode_attention(
    max_group_size: int,
    out: Tensor,
    queries: Tensor,
    layer: AttentionLayer,
    metadata: AttentionMetadata,
) -> None:
    """Launch both kernels. Neither launch depends on a tensor's values, so both can be captured."""
    cache, scale = layer.cache, layer.scale
    num_groups, (_, num_kv_heads, head_size) = len(metadata.decode_groups), cache.keys.shape
    constants, tile_size = choose_tiling(
        queries.shape[1] // num_kv_heads, head_size, max_group_size, queries.element_size()
    )
    num_splits = min(max(1, _TARGET_NUM_PROGRAMS // (num_groups * num_kv_heads)), _MAX_SPLITS)
    shape = (num_groups, num_kv_heads, num_splits, constants["NUM_QUERIES"], head_size + 2)
    partials = torch.empty(shape, dtype=torch.float32, device=queries.device)
    partial_attention[num_groups, num_kv_heads, num_splits](
        partials,
        queries,
        cache.keys,
        cache.values,
        metadata.decode_groups,
        metadata.positions,
        metadata.table_starts,
        metadata.block_tables,
        queries.stride(0),
        cache.sliding_window,
        scale,
        **constants,
        TILE_SIZE=tile_size,
        BLOCK_SIZE=BLOCK_SIZE,
        num_stages=2,
    )
    merge_partials[num_groups, num_kv_heads](
        out, partials, metadata.decode_groups, num_splits, **constants
    )

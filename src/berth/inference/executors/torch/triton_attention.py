"""Paged attention for decoding, as Triton kernels that read the block tables in place.

Each program takes one KV head of one decode group: some beams of a request. It reads their shared
prefix once, for all of their queries, and then each beam's own tokens. As in flash-decoding, a
sequence's tiles are divided among several programs, and a second kernel merges their results.
If a KV head has more query heads than a program can hold, those are divided among programs too.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from berth.inference.executors.torch.attention import AttentionLayer
from berth.inference.executors.torch.batch import AttentionMetadata
from berth.protocol.engine_limits import BLOCK_SIZE

_TARGET_NUM_PROGRAMS = 1024  # enough to saturate a large GPU's memory bandwidth
_MAX_SPLITS = 16
_MAX_GROUP_SIZE = 8
_MAX_QUERIES = 64  # in one program
# A tile of queries and a few tiles of keys must fit in any GPU's shared memory.
_QUERY_TILE_BYTES = 2**15
_KEY_TILE_BYTES = 2**14
_MAX_PADDED_HEAD_SIZE = 512  # the rest of a larger head is a second tile, its tail
_MIN_DOT_SIZE = 16  # the smallest dimension that tl.dot accepts


@triton.jit  # type: ignore[untyped-decorator]
def _find_queries(
    num_beams: tl.tensor,
    QUERIES_PER_KV: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr,
    NUM_QUERIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's KV head, and each query's beam, its head, and whether it exists."""
    programs_per_kv = (QUERIES_PER_KV + HEADS_PER_PROGRAM - 1) // HEADS_PER_PROGRAM
    kv_head, part = tl.program_id(1) // programs_per_kv, tl.program_id(1) % programs_per_kv
    index = tl.arange(0, NUM_QUERIES)
    beam, member = index // HEADS_PER_PROGRAM, part * HEADS_PER_PROGRAM + index % HEADS_PER_PROGRAM
    is_query = (beam < num_beams) & (member < QUERIES_PER_KV)
    return kv_head, beam, kv_head * QUERIES_PER_KV + member, is_query


@triton.jit(do_not_specialize=["sliding_window"])  # type: ignore[untyped-decorator]
def partial_attention(
    # [programs, NUM_QUERIES, VALUE_SIZE + 2]: the accumulator, its max and its sum
    partials: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,  # None if each value is the start of its key's first tile
    groups: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    query_row_stride: tl.tensor,
    sliding_window: tl.tensor,
    scale: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr,
    NUM_QUERIES: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    TAIL_SIZE: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Run an online softmax over every `num_splits`-th tile of a group's keys."""
    group, split, num_splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    first_row = tl.load(groups + 3 * group)
    num_beams = tl.load(groups + 3 * group + 1).to(tl.int32)
    num_shared = tl.load(groups + 3 * group + 2).to(tl.int32)

    kv_head, query_beam, head, is_query = _find_queries(
        num_beams, QUERIES_PER_KV, HEADS_PER_PROGRAM, NUM_QUERIES
    )
    dim, value_dim = (
        tl.arange(0, PADDED_HEAD_SIZE)[None, :],
        tl.arange(0, PADDED_VALUE_SIZE)[None, :],
    )
    query_row = first_row + query_beam
    query_start = queries + (query_row * query_row_stride + head * HEAD_SIZE)[:, None]
    query = tl.load(query_start + dim, mask=is_query[:, None] & (dim < HEAD_SIZE), other=0.0)
    if TAIL_SIZE > 0:
        tail = PADDED_HEAD_SIZE + tl.arange(0, TAIL_SIZE)[None, :]
        query_tail = tl.load(query_start + tail, is_query[:, None] & (tail < HEAD_SIZE), other=0.0)
    query_position = tl.load(positions + query_row, mask=is_query, other=0).to(tl.int32)
    window = tl.where(sliding_window > 0, sliding_window, 2**30)

    max_score = tl.full([NUM_QUERIES], -1e30, tl.float32)
    exp_sum = tl.zeros([NUM_QUERIES], tl.float32)
    acc = tl.zeros([NUM_QUERIES, PADDED_VALUE_SIZE], tl.float32)
    earliest = tl.maximum(tl.min(tl.where(is_query, query_position, 2**30)) - window + 1, 0)
    for beam in range(num_beams):
        table = block_tables + tl.load(table_starts + first_row + beam)
        end = tl.load(positions + first_row + beam).to(tl.int32) + 1
        start = tl.where(beam == 0, earliest, tl.maximum(num_shared, earliest))
        for tile_start in range(start + split * TILE_SIZE, end, num_splits * TILE_SIZE):
            position = tile_start + tl.arange(0, TILE_SIZE)
            block = tl.load(table + position // BLOCK_SIZE, mask=position < end, other=-1)
            slot, is_cached = block * BLOCK_SIZE + position % BLOCK_SIZE, block >= 0
            offset = ((slot * NUM_KV_HEADS + kv_head) * HEAD_SIZE)[:, None]
            key = tl.load(keys + offset + dim, is_cached[:, None] & (dim < HEAD_SIZE), other=0.0)
            if values is None:
                value = key
            else:
                value_mask = is_cached[:, None] & (value_dim < VALUE_SIZE)
                value = tl.load(values + offset + value_dim, value_mask, other=0.0)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if TAIL_SIZE > 0:
                tail_mask = is_cached[:, None] & (tail < HEAD_SIZE)
                key_tail = tl.load(keys + offset + tail, tail_mask, other=0.0)
                scores += tl.dot(query_tail, tl.trans(key_tail), input_precision="ieee")

            in_sequence = (position[None, :] < num_shared) | (query_beam[:, None] == beam)
            in_window = query_position[:, None] - position[None, :] < window
            is_visible = in_sequence & in_window & is_cached[None, :]
            scores = tl.where(is_visible, scores * scale, float("-inf"))
            new_max = tl.maximum(max_score, tl.max(scores, 1))
            rescale, weights = tl.exp(max_score - new_max), tl.exp(scores - new_max[:, None])
            tile_output = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
            acc = acc * rescale[:, None] + tile_output
            exp_sum = exp_sum * rescale + tl.sum(weights, 1)
            max_score = new_max

    program = (group * tl.num_programs(1) + tl.program_id(1)) * num_splits + split
    out = partials + (program * NUM_QUERIES + tl.arange(0, NUM_QUERIES)) * (VALUE_SIZE + 2)
    tl.store(out[:, None] + value_dim, acc, mask=is_query[:, None] & (value_dim < VALUE_SIZE))
    tl.store(out + VALUE_SIZE, max_score, mask=is_query)
    tl.store(out + VALUE_SIZE + 1, exp_sum, mask=is_query)


@triton.jit(do_not_specialize=["num_splits"])  # type: ignore[untyped-decorator]
def merge_partials(
    out: tl.tensor,
    partials: tl.tensor,
    groups: tl.tensor,
    sinks: tl.tensor,  # None if there are none
    num_splits: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr,
    NUM_QUERIES: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
) -> None:
    """Combine the splits of one program's queries, and write the normalized output."""
    group = tl.program_id(0)
    first_row, num_beams = tl.load(groups + 3 * group), tl.load(groups + 3 * group + 1)
    _, query_beam, head, is_query = _find_queries(
        num_beams, QUERIES_PER_KV, HEADS_PER_PROGRAM, NUM_QUERIES
    )
    dim = tl.arange(0, PADDED_VALUE_SIZE)[None, :]
    query_mask = is_query[:, None] & (dim < VALUE_SIZE)

    max_score = tl.full([NUM_QUERIES], -1e30, tl.float32)
    exp_sum = tl.zeros([NUM_QUERIES], tl.float32)
    if sinks is not None:  # a sink is like a split of one key, whose value is zero
        max_score = tl.load(sinks + head, mask=is_query, other=0.0)
        exp_sum += 1
    acc = tl.zeros([NUM_QUERIES, PADDED_VALUE_SIZE], tl.float32)
    for split in range(num_splits):
        program = (group * tl.num_programs(1) + tl.program_id(1)) * num_splits + split
        partial = partials + (program * NUM_QUERIES + tl.arange(0, NUM_QUERIES)) * (VALUE_SIZE + 2)
        split_acc = tl.load(partial[:, None] + dim, mask=query_mask, other=0.0)
        split_max = tl.load(partial + VALUE_SIZE, mask=is_query, other=0.0)
        split_sum = tl.load(partial + VALUE_SIZE + 1, mask=is_query, other=1.0)
        new_max = tl.maximum(max_score, split_max)
        rescale, split_scale = tl.exp(max_score - new_max), tl.exp(split_max - new_max)
        acc = acc * rescale[:, None] + split_acc * split_scale[:, None]
        exp_sum = exp_sum * rescale + split_sum * split_scale
        max_score = new_max
    offset = ((first_row + query_beam) * NUM_KV_HEADS * QUERIES_PER_KV + head) * VALUE_SIZE
    attended = (acc / exp_sum[:, None]).to(out.dtype.element_ty)
    tl.store(out + offset[:, None] + dim, attended, mask=query_mask)


def _pad(size: int) -> int:
    return max(_MIN_DOT_SIZE, int(triton.next_power_of_2(size)))


def _count_head_bytes(layer: AttentionLayer) -> int:
    """Return the size of a head in a tile, without its tail."""
    padded_size = min(_MAX_PADDED_HEAD_SIZE, _pad(layer.cache.shape.head_size))
    return padded_size * layer.cache.keys.element_size()


def _count_max_queries(layer: AttentionLayer) -> int:
    return min(_MAX_QUERIES, _QUERY_TILE_BYTES // _count_head_bytes(layer))


def choose_group_size(layers: Sequence[AttentionLayer]) -> int:
    """Return the most beams whose queries fit in one program, in every layer."""
    sizes = (_count_max_queries(layer) // layer.queries_per_kv for layer in layers)
    return max(1, min([_MAX_GROUP_SIZE, *sizes]))


def choose_constants(
    layer: AttentionLayer, max_group_size: int
) -> tuple[dict[str, int], dict[str, int]]:
    """Return what both kernels are compiled for, and what only the first one is."""
    shape = layer.cache.shape
    padded_head_size = min(_MAX_PADDED_HEAD_SIZE, _pad(shape.head_size))
    heads_per_program = min(layer.queries_per_kv, _count_max_queries(layer) // max_group_size)
    num_queries = _pad(max_group_size * heads_per_program)
    padded_value_size = max(padded_head_size, _pad(shape.value_size))
    keys_per_tile = _KEY_TILE_BYTES // _count_head_bytes(layer)
    tail_size = shape.head_size - padded_head_size
    common = {
        "NUM_KV_HEADS": shape.num_kv_heads,
        "QUERIES_PER_KV": layer.queries_per_kv,
        "HEADS_PER_PROGRAM": heads_per_program,
        "NUM_QUERIES": num_queries,
        "VALUE_SIZE": shape.value_size,
        "PADDED_VALUE_SIZE": padded_value_size,
        # A large accumulator is spread over more threads, to stay in their registers.
        "num_warps": 8 if num_queries * padded_value_size > 2**13 else 4,
    }
    return common, {
        "HEAD_SIZE": shape.head_size,
        "PADDED_HEAD_SIZE": padded_head_size,
        "TAIL_SIZE": _pad(tail_size) if tail_size > 0 else 0,
        "TILE_SIZE": min(64, _pad(keys_per_tile)),
        "BLOCK_SIZE": BLOCK_SIZE,
        # If even the smallest tile is too large, the next one is not loaded in advance.
        "num_stages": 2 if keys_per_tile >= _MIN_DOT_SIZE else 1,
    }


def decode_attention(
    max_group_size: int,
    out: Tensor,
    queries: Tensor,
    layer: AttentionLayer,
    metadata: AttentionMetadata,
) -> None:
    """Launch both kernels. Neither launch depends on a tensor's values, so both can be captured."""
    cache, shape = layer.cache, layer.cache.shape
    common, tiling = choose_constants(layer, max_group_size)
    programs_per_kv = triton.cdiv(layer.queries_per_kv, common["HEADS_PER_PROGRAM"])
    grid = len(metadata.decode_groups), shape.num_kv_heads * programs_per_kv
    num_splits = min(max(1, _TARGET_NUM_PROGRAMS // (grid[0] * grid[1])), _MAX_SPLITS)
    size = (*grid, num_splits, common["NUM_QUERIES"], shape.value_size + 2)
    partials = torch.empty(size, dtype=torch.float32, device=queries.device)
    is_value_in_key = shape.latent_size and shape.latent_size <= tiling["PADDED_HEAD_SIZE"]
    partial_attention[(*grid, num_splits)](
        partials,
        queries,
        cache.keys,
        None if is_value_in_key else cache.values,
        metadata.decode_groups,
        metadata.positions,
        metadata.table_starts,
        metadata.block_tables,
        queries.stride(0),
        cache.sliding_window,
        float(layer.scale),
        **common,
        **tiling,
    )
    merge_partials[grid](out, partials, metadata.decode_groups, layer.sinks, num_splits, **common)

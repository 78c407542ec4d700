"""Paged attention for decoding, as Triton kernels that read the block tables in place.

A program takes one key head of one group: the beams of a request. It reads what they share once,
for all of their queries, and then each beam's own tail. A long table is dealt out, tile by tile,
among several programs, whose partial sums a second kernel merges.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from berth.inference.executor_interface import BLOCK_SIZE
from berth.inference.executors.torch.batch import Reading
from berth.inference.executors.torch.kv_cache import LayerCache

_WANTED_PROGRAMS = 1024  # enough to keep a large GPU's memory busy
_MOST_SPLITS = 16
_TILE_BYTES = 2**14  # of keys, so that a few tiles fit in any GPU's shared memory
_LEAST_SIDE = 16  # of a matrix product


@triton.jit(do_not_specialize=["window"])  # type: ignore[untyped-decorator]
def partial_attention(
    partials: tl.tensor,  # [groups, key heads, splits, QUERIES, SIZE + 2]: sums, peak, weight
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    groups: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    block_ids: tl.tensor,
    query_row_stride: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    SHARING: tl.constexpr,  # query heads for each key head
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    group, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    heads, splits = tl.num_programs(1), tl.num_programs(2)
    first_row = tl.load(groups + 3 * group)
    rows = tl.load(groups + 3 * group + 1).to(tl.int32)
    shared = tl.load(groups + 3 * group + 2).to(tl.int32)

    number, column = tl.arange(0, QUERIES), tl.arange(0, PADDED_SIZE)
    member = number // SHARING
    is_live, is_column = member < rows, column < SIZE
    query_at = (first_row + member) * query_row_stride + (head * SHARING + number % SHARING) * SIZE
    wanted = is_live[:, None] & is_column[None, :]
    query = tl.load(queries + query_at[:, None] + column[None, :], mask=wanted, other=0.0)
    own_position = tl.load(positions + first_row + member, mask=is_live, other=0).to(tl.int32)
    reach = tl.where(window > 0, window, 2**30)

    peak = tl.full([QUERIES], -1e30, tl.float32)
    weight = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, PADDED_SIZE], tl.float32)
    earliest = tl.maximum(tl.min(tl.where(is_live, own_position, 2**30)) - reach + 1, 0)
    for row in range(rows):
        table = block_ids + tl.load(starts + first_row + row)
        end = tl.load(positions + first_row + row).to(tl.int32) + 1
        begin = tl.where(row == 0, earliest, tl.maximum(shared, earliest))
        for tile in range(begin + split * TILE, end, splits * TILE):
            position = tile + tl.arange(0, TILE)
            block = tl.load(table + position // BLOCK, mask=position < end, other=-1)
            is_stored = block >= 0
            at = ((block * BLOCK + position % BLOCK) * heads + head) * SIZE
            at, stored = at[:, None] + column[None, :], is_stored[:, None] & is_column[None, :]
            key = tl.load(keys + at, mask=stored, other=0.0)
            value = tl.load(values + at, mask=stored, other=0.0)

            is_own = (position[None, :] < shared) | (member[:, None] == row)
            in_reach = own_position[:, None] - position[None, :] < reach
            visible = is_own & in_reach & is_stored[None, :]
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            scores = tl.where(visible, scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            fade, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
            more = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
            total = total * fade[:, None] + more
            weight = weight * fade + tl.sum(weights, 1)
            peak = higher

    out = partials + (((group * heads + head) * splits + split) * QUERIES + number) * (SIZE + 2)
    tl.store(out[:, None] + column[None, :], total, mask=wanted)
    tl.store(out + SIZE, peak, mask=is_live)
    tl.store(out + SIZE + 1, weight, mask=is_live)


@triton.jit(do_not_specialize=["splits"])  # type: ignore[untyped-decorator]
def merge_partials(
    out: tl.tensor,
    partials: tl.tensor,
    groups: tl.tensor,
    splits: tl.tensor,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    group, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    first_row, rows = tl.load(groups + 3 * group), tl.load(groups + 3 * group + 1)
    number, column = tl.arange(0, QUERIES), tl.arange(0, PADDED_SIZE)
    member = number // SHARING
    is_live = member < rows
    wanted = is_live[:, None] & (column < SIZE)[None, :]

    peak = tl.full([QUERIES], -1e30, tl.float32)
    weight = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, PADDED_SIZE], tl.float32)
    for split in range(splits):
        part = partials + (((group * heads + head) * splits + split) * QUERIES + number) * (
            SIZE + 2
        )
        own_peak = tl.load(part + SIZE, mask=is_live, other=0.0)
        higher = tl.maximum(peak, own_peak)
        fade, share = tl.exp(peak - higher), tl.exp(own_peak - higher)
        more = tl.load(part[:, None] + column[None, :], mask=wanted, other=0.0)
        total = total * fade[:, None] + more * share[:, None]
        weight = weight * fade + tl.load(part + SIZE + 1, mask=is_live, other=1.0) * share
        peak = higher
    at = (((first_row + member) * heads + head) * SHARING + number % SHARING) * SIZE
    attended = (total / weight[:, None]).to(out.dtype.element_ty)
    tl.store(out + at[:, None] + column[None, :], attended, mask=wanted)


def tiling(
    sharing: int, size: int, group_rows: int, value_bytes: int
) -> tuple[dict[str, int], int]:
    """The sizes that both kernels are compiled for, and the first's keys in a tile."""
    padded_size = max(_LEAST_SIDE, triton.next_power_of_2(size))
    queries = max(_LEAST_SIDE, triton.next_power_of_2(group_rows * sharing))
    sizes = {"SHARING": sharing, "SIZE": size, "PADDED_SIZE": padded_size, "QUERIES": queries}
    return sizes, min(64, max(_LEAST_SIDE, _TILE_BYTES // (padded_size * value_bytes)))


def attend_lone(
    group_rows: int, out: Tensor, queries: Tensor, cache: LayerCache, reading: Reading
) -> None:
    """Nothing here depends on a value, so a CUDA graph can hold it."""
    groups, (_, heads, size) = len(reading.groups), cache.keys.shape
    sizes, tile = tiling(queries.shape[1] // heads, size, group_rows, queries.element_size())
    splits = min(max(1, _WANTED_PROGRAMS // (groups * heads)), _MOST_SPLITS)
    shape = (groups, heads, splits, sizes["QUERIES"], size + 2)
    partials = torch.empty(shape, dtype=torch.float32, device=queries.device)
    partial_attention[groups, heads, splits](
        *(partials, queries, cache.keys, cache.values),
        *(reading.groups, reading.positions, reading.starts, reading.block_ids),
        *(queries.stride(0), cache.window, size**-0.5),
        **sizes,
        TILE=tile,
        BLOCK=BLOCK_SIZE,
        num_stages=2,
    )
    merge_partials[groups, heads](out, partials, reading.groups, splits, **sizes)

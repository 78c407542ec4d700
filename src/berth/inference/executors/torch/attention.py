"""Attention over the paged cache, in plain PyTorch. Queries are [rows, heads, head size]."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from berth.inference.executor_interface import BLOCK_SIZE
from berth.inference.executors.torch.batch import Chunk, Reading
from berth.inference.executors.torch.kv_cache import LayerCache

# Fills the lone rows of its first argument.
AttendLone = Callable[[Tensor, Tensor, LayerCache, Reading], None]

_MOST_VALUES = 2**26  # in one mask, or in the keys gathered at once


def attend(queries: Tensor, cache: LayerCache, reading: Reading, attend_lone: AttendLone) -> Tensor:
    out = torch.empty(queries.shape, dtype=queries.dtype, device=queries.device)
    if len(reading.groups):
        attend_lone(out, queries, cache, reading)
    for chunk in reading.chunks:
        rows = slice(chunk.first_row, chunk.first_row + chunk.rows)
        _attend_chunk(out[rows], queries[rows], cache, reading, chunk)
    return out


def slots_of(reading: Reading, table_starts: Tensor | int, positions: Tensor) -> Tensor:
    blocks = reading.block_ids[table_starts + positions // BLOCK_SIZE]
    return blocks * BLOCK_SIZE + positions % BLOCK_SIZE


def attend_lone_plainly(out: Tensor, queries: Tensor, cache: LayerCache, reading: Reading) -> None:
    """Gathers each row's keys. Where a row has fewer, it reads its last again, and masks it."""
    _, heads, size = cache.keys.shape
    if "lone" not in reading.memo:
        reading.memo["lone"] = list(_lone_parts(reading, cache.window, heads * size))
    for rows, slots, visible in reading.memo["lone"]:
        keys, values = cache.keys[slots].transpose(1, 2), cache.values[slots].transpose(1, 2)
        # The heads that share a key head stand in for the positions of a query.
        grouped = queries[rows].unflatten(1, (heads, -1))
        attended = scaled_dot_product_attention(grouped, keys, values, visible[:, None, None])
        out.index_copy_(0, rows, attended.flatten(1, 2))


def _lone_parts(reading: Reading, window: int, width: int) -> Iterator[tuple[Tensor, ...]]:
    device, length = reading.starts.device, min(reading.longest, window or reading.longest)
    every_row = torch.tensor(reading.lone_rows, device=device)
    for rows in every_row.split(max(1, _MOST_VALUES // (length * width))):
        last = reading.positions[rows, None]
        positions = (last - length + 1).clamp(min=0) + torch.arange(length, device=device)
        slots = slots_of(reading, reading.starts[rows, None], positions.minimum(last))
        yield rows, slots, positions <= last


def _attend_chunk(
    out: Tensor, queries: Tensor, cache: LayerCache, reading: Reading, chunk: Chunk
) -> None:
    heads, window, end = cache.keys.shape[1], cache.window, chunk.last_position + 1
    is_cross = cache.shape.pool == "cross"
    first_position = end - chunk.rows
    if chunk not in reading.memo:
        start = max(0, first_position - window + 1) if window else 0
        seen = torch.arange(start, end, device=queries.device)
        reading.memo[chunk] = seen, slots_of(reading, chunk.table_start, seen)
    seen, slots = reading.memo[chunk]
    keys, values = (part[slots].transpose(0, 1)[None] for part in (cache.keys, cache.values))
    sharing = queries.shape[1] // heads

    if is_cross or (not first_position and end <= (window or end)):  # no mask has to be built
        if sharing > 1:  # not every fused kernel takes shared heads
            keys, values = (part.repeat_interleave(sharing, 1) for part in (keys, values))
        by_head = queries.transpose(0, 1)[None]
        attended = scaled_dot_product_attention(by_head, keys, values, is_causal=not is_cross)
        out.copy_(attended[0].transpose(0, 1))
        return
    at_once = max(1, _MOST_VALUES // (sharing * len(seen)))
    own_positions = seen[-chunk.rows :].split(at_once)
    for part, into, own in zip(
        queries.split(at_once), out.split(at_once), own_positions, strict=True
    ):
        behind = own[:, None] - seen
        visible = (behind >= 0) & (behind < window) if window else behind >= 0
        # [1, key heads, the heads that share one x rows, head size]
        folded = part.transpose(0, 1).reshape(1, heads, -1, part.shape[2])
        attended = scaled_dot_product_attention(folded, keys, values, visible.repeat(sharing, 1))
        into.copy_(attended.reshape(-1, len(part), part.shape[2]).transpose(0, 1))

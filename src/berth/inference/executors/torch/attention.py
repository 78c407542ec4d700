"""Attention in plain PyTorch. Queries are [rows, heads, head size], with a row for each token."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from berth.inference.executors.torch.batch import AttentionMetadata, PrefillChunk, SequencePadding
from berth.inference.executors.torch.kv_cache import LayerKVCache
from berth.protocol.engine_limits import BLOCK_SIZE

# Takes (out, queries, cache, metadata, scale), and fills the decode rows of `out`.
DecodeAttention = Callable[[Tensor, Tensor, LayerKVCache, AttentionMetadata, float], None]

_MAX_TEMPORARY_VALUES = 2**26  # in one mask, or in the keys that are gathered at once


def paged_attention(
    queries: Tensor,
    cache: LayerKVCache,
    metadata: AttentionMetadata,
    scale: float,
    decode_attention: DecodeAttention,
) -> Tensor:
    """Attend to the paged cache: all decode rows together, and each prefill chunk alone."""
    out = torch.empty(queries.shape, dtype=queries.dtype, device=queries.device)
    if len(metadata.decode_groups):
        decode_attention(out, queries, cache, metadata, scale)
    for chunk in metadata.prefill_chunks:
        rows = slice(chunk.first_row, chunk.first_row + chunk.num_rows)
        _prefill_attention(out[rows], queries[rows], cache, metadata, scale, chunk)
    return out


def bidirectional_attention(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, padding: SequencePadding | None
) -> Tensor:
    """Let each row attend to all of its sequence. With no `padding`, the rows are one sequence."""
    q, k, v = (
        (x[padding.rows] if padding else x[None]).transpose(1, 2) for x in (queries, keys, values)
    )
    mask = padding.is_token[:, None, None] if padding else None
    out = scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2).flatten(0, 1)
    return out[padding.padded_indices] if padding else out


def find_slots(
    metadata: AttentionMetadata, table_starts: Tensor | int, positions: Tensor
) -> Tensor:
    """Look up the cache slot of each position in its block table."""
    blocks = metadata.block_tables[table_starts + positions // BLOCK_SIZE]
    return blocks * BLOCK_SIZE + positions % BLOCK_SIZE


def reference_decode_attention(
    out: Tensor, queries: Tensor, cache: LayerKVCache, metadata: AttentionMetadata, scale: float
) -> None:
    """Gather each row's keys and values, and attend to them. This runs on any device."""
    _, num_kv_heads, head_size = cache.keys.shape
    if "decode" not in metadata.cached_indices:
        gathers = _plan_decode_gathers(metadata, cache.sliding_window, num_kv_heads * head_size)
        metadata.cached_indices["decode"] = list(gathers)
    for rows, slots, visible in metadata.cached_indices["decode"]:
        keys, values = cache.keys[slots].transpose(1, 2), cache.values[slots].transpose(1, 2)
        # The query heads that share a KV head take the place of the query's sequence axis.
        grouped = queries[rows].unflatten(1, (num_kv_heads, -1))
        mask = visible[:, None, None]
        attended = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        out.index_copy_(0, rows, attended.flatten(1, 2))


def _plan_decode_gathers(
    metadata: AttentionMetadata, window: int, kv_width: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield rows, their slots and a mask, for as many decode rows at a time as memory allows.

    A row with fewer tokens than the longest reads its last slot again, and masks it.
    """
    device, length = metadata.positions.device, metadata.max_decode_len
    length = min(length, window or length)
    decode_rows = torch.tensor(metadata.decode_rows, device=device)
    for rows in decode_rows.split(max(1, _MAX_TEMPORARY_VALUES // (length * kv_width))):
        last = metadata.positions[rows, None]
        positions = (last - length + 1).clamp(min=0) + torch.arange(length, device=device)
        slots = find_slots(metadata, metadata.table_starts[rows, None], positions.minimum(last))
        yield rows, slots, positions <= last


def _prefill_attention(
    out: Tensor,
    queries: Tensor,
    cache: LayerKVCache,
    metadata: AttentionMetadata,
    scale: float,
    chunk: PrefillChunk,
) -> None:
    num_kv_heads, window = cache.shape.num_kv_heads, cache.sliding_window
    queries_per_kv, is_cross = queries.shape[1] // num_kv_heads, cache.shape.pool == "cross"
    seq_len = chunk.last_position + 1
    first_position = seq_len - chunk.num_rows
    if chunk not in metadata.cached_indices:
        start = max(0, first_position - window + 1) if window else 0
        positions = torch.arange(start, seq_len, device=queries.device)
        slots = find_slots(metadata, chunk.table_start, positions)
        metadata.cached_indices[chunk] = positions, slots
    key_positions, slots = metadata.cached_indices[chunk]
    keys, values = (x[slots].transpose(0, 1)[None] for x in (cache.keys, cache.values))

    is_plain_causal = first_position == 0 and seq_len <= (window or seq_len)
    if is_cross or is_plain_causal:  # no mask has to be built
        if queries_per_kv > 1:  # not every fused kernel supports grouped queries
            keys, values = (x.repeat_interleave(queries_per_kv, 1) for x in (keys, values))
        attended = scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, is_causal=not is_cross, scale=scale
        )
        out.copy_(attended[0].transpose(0, 1))
        return
    rows_per_piece = max(1, _MAX_TEMPORARY_VALUES // (queries_per_kv * len(key_positions)))
    pieces = (x.split(rows_per_piece) for x in (out, queries, key_positions[-chunk.num_rows :]))
    for piece_out, piece, query_positions in zip(*pieces, strict=True):
        distance = query_positions[:, None] - key_positions
        visible = (distance >= 0) & (distance < window) if window else distance >= 0
        # [1, KV heads, queries_per_kv * rows, head size]
        grouped = piece.transpose(0, 1).reshape(1, num_kv_heads, -1, piece.shape[2])
        mask = visible.repeat(queries_per_kv, 1)
        attended = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        piece_out.copy_(attended.reshape(-1, len(piece), piece.shape[2]).transpose(0, 1))

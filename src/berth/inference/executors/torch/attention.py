"""Attention in plain PyTorch. Queries are [rows, heads, head size], with a row for each token."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from berth.inference.executors.torch.batch import AttentionMetadata, PrefillChunk, SequencePadding
from berth.inference.executors.torch.kv_cache import LayerKVCache
from berth.protocol.engine_limits import BLOCK_SIZE

_MAX_TEMPORARY_VALUES = 2**26  # in one mask, or in the keys that are gathered at once
_MAX_FUSED_HEAD_SIZE = 256  # beyond it, PyTorch may hold the scores of all heads in memory
_SINK_COLUMNS = 8  # PyTorch's fused kernels need a head size that is a multiple of this


@dataclass(eq=False)
class AttentionLayer:
    """What one layer attends with. Several layers may read one cache."""

    cache: LayerKVCache
    num_heads: int
    scale: float
    sinks: Tensor | None = None  # [heads], in float32

    @property
    def queries_per_kv(self) -> int:
        return self.num_heads // self.cache.shape.num_kv_heads

    def split_heads(self, num_keys: int) -> Iterator[tuple[slice, "AttentionLayer"]]:
        """Yield query heads and a layer of only those, whose keys are few enough to gather."""
        shape = self.cache.shape
        values_per_head = num_keys * shape.head_size * (1 if self.sinks is None else 2)
        step = max(1, _MAX_TEMPORARY_VALUES // values_per_head)
        if step >= shape.num_kv_heads:
            yield slice(None), self
            return
        for start in range(0, shape.num_kv_heads, step):
            keys, values = (
                x[:, start : start + step] for x in (self.cache.keys, self.cache.values)
            )
            cache = LayerKVCache(shape._replace(num_kv_heads=keys.shape[1]), keys, values)
            num_heads, first_head = keys.shape[1] * self.queries_per_kv, start * self.queries_per_kv
            heads = slice(first_head, first_head + num_heads)
            sinks = None if self.sinks is None else self.sinks[heads]
            yield heads, AttentionLayer(cache, num_heads, self.scale, sinks)

    def gather(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Take slots of [sequences, tokens], and return [sequences, KV heads, tokens, size] twice.

        PyTorch's attention has no sinks, so they become one more key, whose value is zero. It alone
        is nonzero in a few extra columns, where `extend_queries` puts each head's sink.
        """
        keys = self.cache.keys[slots].transpose(1, 2)
        # A fused kernel may need values as wide as the keys, so a latent output is narrowed later.
        values = keys if self.cache.shape.latent_size else self.cache.values[slots].transpose(1, 2)
        if self.sinks is not None:
            keys, values = (pad(x, (0, _SINK_COLUMNS, 0, 1)) for x in (keys, values))
            keys[:, :, -1, -_SINK_COLUMNS:] = 1
        return keys, values

    def extend_queries(self, queries: Tensor) -> Tensor:
        if self.sinks is None:
            return queries
        return torch.cat([queries, self._sink_columns.expand(len(queries), -1, -1)], 2)

    def extend_mask(self, visible: Tensor) -> Tensor:
        return visible if self.sinks is None else pad(visible, (0, 1), value=True)

    @cached_property
    def _sink_columns(self) -> Tensor:
        """Each unscaled sink as a sum of two terms, since one 16-bit term would round it."""
        assert self.sinks is not None
        exact, dtype = self.sinks / self.scale, self.cache.keys.dtype
        rounded = exact.to(dtype)
        return pad(torch.stack([rounded, (exact - rounded).to(dtype)], 1), (0, _SINK_COLUMNS - 2))


# Takes (out, queries, layer, metadata), and fills the decode rows of `out`.
DecodeAttention = Callable[[Tensor, Tensor, AttentionLayer, AttentionMetadata], None]


def paged_attention(
    queries: Tensor,
    layer: AttentionLayer,
    metadata: AttentionMetadata,
    decode_attention: DecodeAttention,
) -> Tensor:
    """Attend to the paged cache: all decode rows together, and each prefill chunk alone."""
    out = queries.new_empty(len(queries), layer.num_heads, layer.cache.shape.value_size)
    if len(metadata.decode_groups):
        decode_attention(out, queries, layer, metadata)
    for chunk in metadata.prefill_chunks:
        rows = slice(chunk.first_row, chunk.first_row + chunk.num_rows)
        key_positions, slots = _find_prefill_keys(metadata, chunk, layer.cache.sliding_window)
        for heads, part in layer.split_heads(len(slots)):
            part_out, part_queries = out[rows, heads], queries[rows, heads]
            _prefill_attention(part_out, part_queries, part, chunk, key_positions, slots)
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
    out: Tensor, queries: Tensor, layer: AttentionLayer, metadata: AttentionMetadata
) -> None:
    """Gather each row's keys and values, and attend to them. This runs on any device."""
    _, num_kv_heads, head_size = layer.cache.keys.shape
    kv_width, window = num_kv_heads * head_size, layer.cache.sliding_window
    if kv_width not in metadata.cached_indices:
        metadata.cached_indices[kv_width] = list(_plan_decode_gathers(metadata, window, kv_width))
    for rows, slots, visible in metadata.cached_indices[kv_width]:
        mask = layer.extend_mask(visible)[:, None, None]
        for heads, part in layer.split_heads(slots.numel()):
            # The query heads that share a KV head take the place of the query's sequence axis.
            grouped = part.extend_queries(queries[rows, heads])
            grouped = grouped.unflatten(1, (-1, layer.queries_per_kv))
            attended = scaled_dot_product_attention(
                grouped, *part.gather(slots), mask, scale=layer.scale
            )
            out[rows, heads] = attended.flatten(1, 2)[..., : out.shape[2]]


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


def _find_prefill_keys(
    metadata: AttentionMetadata, chunk: PrefillChunk, window: int
) -> tuple[Tensor, Tensor]:
    """Return the positions that any of a chunk's rows attends to, and their slots."""
    if chunk not in metadata.cached_indices:
        seq_len = chunk.last_position + 1
        start = max(0, seq_len - chunk.num_rows - window + 1) if window else 0
        positions = torch.arange(start, seq_len, device=metadata.positions.device)
        slots = find_slots(metadata, chunk.table_start, positions)
        metadata.cached_indices[chunk] = positions, slots
    positions, slots = metadata.cached_indices[chunk]
    return positions, slots


def _prefill_attention(
    out: Tensor,
    queries: Tensor,
    layer: AttentionLayer,
    chunk: PrefillChunk,
    key_positions: Tensor,
    slots: Tensor,
) -> None:
    shape, window, scale = layer.cache.shape, layer.cache.sliding_window, layer.scale
    queries_per_kv, is_cross = layer.queries_per_kv, shape.pool == "cross"
    seq_len = chunk.last_position + 1
    keys, values = layer.gather(slots[None])

    is_fused = shape.head_size <= _MAX_FUSED_HEAD_SIZE
    is_plain_causal = chunk.num_rows == seq_len and seq_len <= (window or seq_len)
    is_ordinary = is_fused and layer.sinks is None and not shape.latent_size
    if is_cross or (is_plain_causal and is_ordinary):  # no mask has to be built
        if queries_per_kv > 1:  # not every fused kernel supports grouped queries
            keys, values = (x.repeat_interleave(queries_per_kv, 1) for x in (keys, values))
        attended = scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, is_causal=not is_cross, scale=scale
        )
        out.copy_(attended[0].transpose(0, 1))
        return
    values_per_row = (queries_per_kv if is_fused else layer.num_heads) * len(key_positions)
    values_per_row = max(values_per_row, layer.num_heads * shape.head_size)
    rows_per_piece = max(1, _MAX_TEMPORARY_VALUES // values_per_row)
    pieces = (x.split(rows_per_piece) for x in (out, queries, key_positions[-chunk.num_rows :]))
    for piece_out, piece, query_positions in zip(*pieces, strict=True):
        visible = key_positions <= query_positions[:, None]
        if window:
            visible &= key_positions > query_positions[:, None] - window
        # [1, KV heads, queries_per_kv * rows, head size]
        grouped = layer.extend_queries(piece).transpose(0, 1)
        grouped = grouped.reshape(1, shape.num_kv_heads, -1, grouped.shape[2])
        mask = layer.extend_mask(visible).repeat(queries_per_kv, 1)
        attended = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        attended = attended.reshape(layer.num_heads, len(piece), -1)
        piece_out.copy_(attended.transpose(0, 1)[..., : shape.value_size])

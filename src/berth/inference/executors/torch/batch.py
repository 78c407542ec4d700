"""Turns a batch into tensors. All of a `ForwardBatch`'s integers reach the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from berth.inference.executor_interface import ForwardBatch, KVCacheMetadata, KVCacheSpec
from berth.inference.executors.torch.kv_cache import KVCache, Pool
from berth.protocol.engine_limits import BLOCK_SIZE, count_blocks

Integers = NDArray[np.int64]


class PrefillChunk(NamedTuple):
    """Two or more adjacent rows of one sequence."""

    first_row: int
    num_rows: int
    last_position: int
    table_start: int


@dataclass
class AttentionMetadata:
    """How a batch's rows read and write one pool of the KV cache.

    A decode row is the only row of its sequence. A decode group is some adjacent decode rows of one
    request, such as its beams, which read their common blocks once.

    Attributes:
        positions: For each row, padding included, the last position that it attends to.
        table_starts: For each row, where its table begins in `block_tables`.
        decode_groups: [groups, 3]: each group's first row, its number of rows (0 for padding), and
            the number of tokens that they share.
        max_decode_len: The most tokens that a decode row attends to.
        cached_indices: Indices that the first layer to need them computes, and later layers reuse.
    """

    slot_mapping: Tensor
    positions: Tensor
    table_starts: Tensor
    decode_groups: Tensor
    block_tables: Tensor
    decode_rows: list[int]
    max_decode_len: int
    prefill_chunks: list[PrefillChunk]
    cached_indices: dict[object, Any] = field(default_factory=dict)


class SequencePadding(NamedTuple):
    """Converts between whole sequences laid end to end and a padded [sequences, longest] layout."""

    rows: Tensor  # [sequences, longest]: the row that fills each entry
    is_token: Tensor  # [sequences, longest]: False for padding
    padded_indices: Tensor  # each row's index in the flattened padded layout


@dataclass
class DeviceBatch:
    """The tensors that the recorded operations read. Each token of the batch is one row."""

    input_ids: Tensor
    positions: Tensor
    logits_indices: Tensor | None = None
    attention_metadata: dict[Pool, AttentionMetadata] = field(default_factory=dict)
    blocks_to_copy: dict[KVCacheSpec, Tensor] = field(default_factory=dict)  # [sources, targets]
    padding: SequencePadding | None = None


def pack_sequences(sequences: Sequence[Sequence[int]], device: torch.device) -> DeviceBatch:
    """Make a batch of whole sequences, for bidirectional attention."""
    lengths = np.array([len(sequence) for sequence in sequences])[:, None]
    is_token = np.arange(lengths.max()) < lengths
    rows = (is_token.cumsum() - 1).reshape(is_token.shape)
    positions, padded_indices = is_token.nonzero()[1], np.flatnonzero(is_token)
    arrays = (np.concatenate(sequences), positions, rows, is_token, padded_indices)
    tensors = [torch.from_numpy(array).to(device) for array in arrays]
    return DeviceBatch(tensors[0], tensors[1], padding=SequencePadding(*tensors[2:]))


class BatchPacker:
    """Copies each `ForwardBatch` into one persistent device buffer.

    For a given `padded_size`, every tensor but the block copies is at the same address each time,
    as a CUDA graph requires.
    """

    def __init__(
        self,
        device: torch.device,
        kv_cache: KVCache,
        max_num_tokens: int,
        max_table_entries: int,
        max_group_size: int,
        num_encoder_positions: int = 0,
    ) -> None:
        # A batch has 3 arrays of one entry a row, and each pool adds at most 8 such arrays' worth.
        capacity = (3 + 8 * (len(kv_cache.specs) + 1)) * (max_num_tokens + 2) + max_table_entries
        self._buffer = torch.zeros(capacity, dtype=torch.int64, device=device)
        self._max_group_size = max_group_size
        self._padding_slot = kv_cache.padding_slot
        self._num_encoder_positions = num_encoder_positions

    def pack(self, batch: ForwardBatch, padded_size: int | None = None) -> DeviceBatch:
        num_rows = padded_size or len(batch.input_ids)
        pools: dict[Pool, KVCacheMetadata] = dict(batch.kv_metadata.items())
        if self._num_encoder_positions:
            pools["cross"] = batch.cross_kv_metadata
        host_arrays: list[Integers] = []
        num_used = 0

        def append(
            values: Sequence[int] | Integers, length: int | None = None, fill: int = 0
        ) -> Tensor:
            """Queue `values`, padded to `length`, and return the view that they will land in."""
            nonlocal num_used
            length = len(values) if length is None else length
            array = np.full(length + length % 2, fill, np.int64)  # Triton prefers 16-byte alignment
            array[: len(values)] = values
            host_arrays.append(array)
            num_used += len(array)
            return self._buffer[num_used - len(array) :][:length]

        packed = DeviceBatch(
            append(batch.input_ids, num_rows),
            append(batch.positions, num_rows),
            append(batch.logits_indices, padded_size),
        )
        sequences = _find_sequences(next(iter(batch.kv_metadata.values())).table_starts)
        decode_rows = [first for first, count in sequences if count == 1]
        prefills = [(first, count) for first, count in sequences if count > 1]
        groups = self._group_decode_rows(decode_rows, batch.request_start_per_token)
        # The pools' block tables vary in size, so they are joined and placed after everything else.
        tables = {pool: np.array(kv.block_tables, np.int64) for pool, kv in pools.items()}
        table_offset = 0
        for pool, kv in pools.items():
            positions = batch.positions
            if pool == "cross":
                positions = [self._num_encoder_positions - 1] * len(positions)
            starts = [table_offset + start for start in kv.table_starts]
            group_fields = []
            for first, count in groups:
                rows = slice(first, first + count)
                shared = _count_shared_tokens(tables[pool], kv.table_starts[rows], positions[rows])
                group_fields += [first, count, shared]
            chunks = [PrefillChunk(i, n, positions[i + n - 1], starts[i]) for i, n in prefills]
            packed.attention_metadata[pool] = AttentionMetadata(
                append(kv.slot_mapping, num_rows, self._padding_slot),
                append(positions, num_rows),
                append(starts, num_rows),
                append(group_fields, 3 * (padded_size or len(groups))).view(-1, 3),
                self._buffer,  # narrowed below, once the tables' place is known
                decode_rows,
                max((positions[row] + 1 for row in decode_rows), default=0),
                chunks,
            )
            table_offset += len(kv.block_tables)
        for metadata in packed.attention_metadata.values():
            metadata.block_tables = self._buffer[num_used:]
        append(np.concatenate(list(tables.values())))
        for spec, kv in batch.kv_metadata.items():
            if pairs := kv.blocks_to_copy:
                packed.blocks_to_copy[spec] = append(pairs[::2] + pairs[1::2]).view(2, -1)
        self._buffer[:num_used].copy_(torch.from_numpy(np.concatenate(host_arrays)))
        return packed

    def _group_decode_rows(
        self, rows: list[int], request_start_per_token: list[int]
    ) -> list[list[int]]:
        """Return the first row and the number of rows of each decode group."""
        groups: list[list[int]] = []
        for row in rows:
            first, count = groups[-1] if groups else (0, self._max_group_size)
            is_next_beam = (
                first + count == row
                and request_start_per_token[first] == request_start_per_token[row]
            )
            if is_next_beam and count < self._max_group_size:
                groups[-1][1] += 1
            else:
                groups.append([row, 1])
        return groups


def _find_sequences(table_starts: list[int]) -> list[tuple[int, int]]:
    """Return each sequence's first row and number of rows. Its rows have one block table."""
    edges = [i for i, start in enumerate(table_starts) if not i or start != table_starts[i - 1]]
    return [(first, end - first) for first, end in pairwise([*edges, len(table_starts)])]


def _count_shared_tokens(block_tables: Integers, starts: list[int], positions: list[int]) -> int:
    """Count the leading tokens that some rows read from the very same blocks."""
    num_tokens = min(positions) + 1
    if starts[0] == starts[-1]:
        return num_tokens
    tables = block_tables[np.add.outer(starts, np.arange(count_blocks(num_tokens)))]
    differing = np.flatnonzero((tables != tables[0]).any(0))
    return int(differing[0]) * BLOCK_SIZE if len(differing) else num_tokens

"""Turns a batch into tensors. All of a `ForwardBatch`'s integers reach the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from berth.inference.executor_interface import ForwardBatch, KVCacheMetadata, KVCacheSpec
from berth.inference.executors.torch.kv_cache import KVCache, Pool
from berth.inference.executors.torch.state_runs import StateMetadata, find_independent_groups
from berth.protocol.engine_limits import BLOCK_SIZE, count_blocks

Integers = NDArray[np.int64]


class PrefillChunk(NamedTuple):
    """Two or more adjacent rows that hold consecutive tokens of one sequence."""

    first_row: int
    num_rows: int
    last_position: int
    table_start: int


@dataclass
class AttentionMetadata:
    """How a batch's rows read and write one pool of the KV cache.

    A decode row is a row that is in no prefill chunk. A decode group is some adjacent decode rows
    of one request, such as its beams, which read their common blocks once.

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
    """The tensors that the recorded operations read. Each token of the batch is one row.

    Attributes:
        logits_rows: The same, for only the rows that need logits. It is packed only for a model
            that rotates those rows or lets them attend.
    """

    input_ids: Tensor
    positions: Tensor
    logits_indices: Tensor | None = None
    attention_metadata: dict[Pool, AttentionMetadata] = field(default_factory=dict)
    blocks_to_copy: dict[KVCacheSpec, Tensor] = field(default_factory=dict)  # [sources, targets]
    padding: SequencePadding | None = None
    state_metadata: StateMetadata | None = None
    logits_rows: "DeviceBatch | None" = None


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

    Attributes:
        max_group_size: The most rows in a decode group. The attention kernel sets this limit.
    """

    def __init__(
        self,
        device: torch.device,
        kv_cache: KVCache,
        max_num_tokens: int,
        max_table_entries: int,
        num_encoder_positions: int = 0,
        *,
        packs_logits_rows: bool = False,
    ) -> None:
        # All the rows, and then the logits rows, have 3 arrays of one entry a row, and each pool
        # adds at most 8 such arrays' worth. The state runs add 6.
        num_arrays = 2 * (3 + 8 * (len(kv_cache.specs) + 1)) + 6
        capacity = num_arrays * (max_num_tokens + 2) + max_table_entries
        self._buffer = torch.zeros(capacity, dtype=torch.int64, device=device)
        self._kv_cache = kv_cache
        self.max_group_size = 1
        self._num_encoder_positions = num_encoder_positions
        self._packs_logits_rows = packs_logits_rows
        self._host_arrays: list[Integers] = []
        self._num_used = 0

    def pack(self, batch: ForwardBatch, padded_size: int | None = None) -> DeviceBatch:
        self._host_arrays, self._num_used = [], 0
        tables = {pool: np.array(kv.block_tables, np.int64) for pool, kv in self._pools(batch)}
        packed = self._pack_rows(batch, tables, padded_size)
        attention_metadata = list(packed.attention_metadata.values())
        if self._packs_logits_rows:
            packed.logits_rows = self._pack_rows(_keep_logits_rows(batch), tables, padded_size)
            attention_metadata += packed.logits_rows.attention_metadata.values()
        if runs := batch.state_runs:
            packed.state_metadata = StateMetadata(
                runs,
                self._append_records(runs, 4, padded_size),
                self._append_records(find_independent_groups(runs), 2, padded_size),
            )
        # The pools' block tables vary in size, so they are joined and placed after everything else.
        for metadata in attention_metadata:
            metadata.block_tables = self._buffer[self._num_used :]
        if tables:
            self._append(np.concatenate(list(tables.values())))
        for spec, kv in batch.kv_metadata.items():
            if pairs := kv.blocks_to_copy:
                packed.blocks_to_copy[spec] = self._append(pairs[::2] + pairs[1::2]).view(2, -1)
        self._buffer[: self._num_used].copy_(torch.from_numpy(np.concatenate(self._host_arrays)))
        return packed

    def _pools(self, batch: ForwardBatch) -> list[tuple[Pool, KVCacheMetadata]]:
        pools: list[tuple[Pool, KVCacheMetadata]] = list(batch.kv_metadata.items())
        if self._num_encoder_positions:
            pools.append(("cross", batch.cross_kv_metadata))
        return pools

    def _append(
        self, values: Sequence[int] | Integers, length: int | None = None, fill: int = 0
    ) -> Tensor:
        """Queue `values`, padded to `length`, and return the view that they will land in."""
        length = len(values) if length is None else length
        array = np.full(length + length % 2, fill, np.int64)  # Triton prefers 16-byte alignment
        array[: len(values)] = values
        self._host_arrays.append(array)
        self._num_used += len(array)
        return self._buffer[self._num_used - len(array) :][:length]

    def _append_records(
        self, records: Sequence[Sequence[int]], width: int, padded_size: int | None
    ) -> Tensor:
        length = padded_size or len(records)
        return self._append(list(chain(*records)), length * width).view(length, width)

    def _pack_rows(
        self, batch: ForwardBatch, tables: dict[Pool, Integers], padded_size: int | None
    ) -> DeviceBatch:
        packed = DeviceBatch(
            self._append(batch.input_ids, padded_size),
            self._append(batch.positions, padded_size),
            self._append(batch.logits_indices, padded_size),
        )
        spans = _find_spans(batch)
        decode_rows = [first for first, count in spans if count == 1]
        prefills = [(first, count) for first, count in spans if count > 1]
        groups = self._group_decode_rows(decode_rows, batch.request_start_per_token)
        table_offset = 0
        for pool, kv in self._pools(batch):
            positions = batch.positions
            if pool == "cross":
                positions = [self._num_encoder_positions - 1] * len(positions)
            starts = [table_offset + start for start in kv.table_starts]
            group_fields = []
            for first, count in groups:
                rows = slice(first, first + count)
                shared = _count_shared_tokens(tables[pool], kv.table_starts[rows], positions[rows])
                group_fields.append((first, count, shared))
            chunks = [PrefillChunk(i, n, positions[i + n - 1], starts[i]) for i, n in prefills]
            packed.attention_metadata[pool] = AttentionMetadata(
                self._append(kv.slot_mapping, padded_size, self._kv_cache.find_padding_slot(pool)),
                self._append(positions, padded_size),
                self._append(starts, padded_size),
                self._append_records(group_fields, 3, padded_size),
                self._buffer,  # narrowed by `pack`, once the tables' place is known
                decode_rows,
                max((positions[row] + 1 for row in decode_rows), default=0),
                chunks,
            )
            table_offset += len(kv.block_tables)
        return packed

    def _group_decode_rows(
        self, rows: list[int], request_start_per_token: list[int]
    ) -> list[list[int]]:
        """Return the first row and the number of rows of each decode group."""
        groups: list[list[int]] = []
        for row in rows:
            first, count = groups[-1] if groups else (0, self.max_group_size)
            is_next_beam = (
                first + count == row
                and request_start_per_token[first] == request_start_per_token[row]
            )
            if is_next_beam and count < self.max_group_size:
                groups[-1][1] += 1
            else:
                groups.append([row, 1])
        return groups


def is_decode_step(batch: ForwardBatch) -> bool:
    """Return whether no two rows are tokens of one sequence, which a CUDA graph requires."""
    num_rows = len(batch.input_ids)
    return all(len(set(kv.table_starts)) == num_rows for kv in batch.kv_metadata.values())


def _keep_logits_rows(batch: ForwardBatch) -> ForwardBatch:
    """Make a batch of the rows that need logits. It reads the same caches, and writes none."""

    def select(values: list[int]) -> list[int]:
        return [values[row] for row in batch.logits_indices] if values else []

    def select_tables(kv: KVCacheMetadata) -> KVCacheMetadata:
        return KVCacheMetadata([], select(kv.table_starts), kv.block_tables)

    return ForwardBatch(
        {spec: select_tables(kv) for spec, kv in batch.kv_metadata.items()},
        input_ids=select(batch.input_ids),
        positions=select(batch.positions),
        request_start_per_token=select(batch.request_start_per_token),
        cross_kv_metadata=select_tables(batch.cross_kv_metadata),
    )


def _find_spans(batch: ForwardBatch) -> list[tuple[int, int]]:
    """Return the first row and the number of rows of each span of consecutive tokens."""
    starts = next(iter(batch.kv_metadata.values()), KVCacheMetadata()).table_starts
    # Within a span, the block table is the same, and the position rises with the row.
    keys = [(start, batch.positions[row] - row) for row, start in enumerate(starts)]
    edges = [row for row, key in enumerate(keys) if not row or key != keys[row - 1]]
    return [(first, end - first) for first, end in pairwise([*edges, len(keys)])]


def _count_shared_tokens(block_tables: Integers, starts: list[int], positions: list[int]) -> int:
    """Count the leading tokens that some rows read from the very same blocks."""
    num_tokens = min(positions) + 1
    if len(set(starts)) == 1:
        return num_tokens
    tables = block_tables[np.add.outer(starts, np.arange(count_blocks(num_tokens)))]
    differing = np.flatnonzero((tables != tables[0]).any(0))
    return int(differing[0]) * BLOCK_SIZE if len(differing) else num_tokens

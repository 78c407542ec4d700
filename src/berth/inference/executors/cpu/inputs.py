"""The fixed arrays that carry each batch's integers into a recorded program."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from berth.inference.executor_interface import ForwardBatch, KVCacheMetadata, KVCacheSpec, StateRun
from berth.inference.executors.cpu.memory import allocate_lazily
from berth.protocol.engine_limits import BLOCK_SIZE, count_blocks

# The longest array that the kernels accept. As block tables, it covers a billion tokens.
_MAX_ARRAY_LENGTH = 2**26


class IndexArray:
    """An int32 array at a fixed address, and a one-element array that counts its items."""

    def __init__(self, capacity: int, *, values_per_item: int = 1) -> None:
        self.values: NDArray[np.int32] = allocate_lazily((capacity * values_per_item,), np.int32)
        self.counter = np.zeros(1, np.int32)
        self._values_per_item = values_per_item

    def fill(self, values: list[int]) -> None:
        self.values[: len(values)] = values
        self.counter[0] = len(values) // self._values_per_item


class KVCacheInputs:
    """The arrays for one pool's `KVCacheMetadata`."""

    def __init__(self, max_num_tokens: int, max_seq_len: int) -> None:
        self.slot_mapping = IndexArray(max_num_tokens)
        self.table_starts = IndexArray(max_num_tokens)
        max_table_entries = max_num_tokens * count_blocks(max_seq_len)
        self.block_tables = IndexArray(min(max_table_entries, _MAX_ARRAY_LENGTH))
        self.blocks_to_copy = IndexArray(max_num_tokens, values_per_item=2)

    def fill(self, metadata: KVCacheMetadata) -> None:
        self.slot_mapping.fill(metadata.slot_mapping)
        self.table_starts.fill(metadata.table_starts)
        self.block_tables.fill(metadata.block_tables)
        self.blocks_to_copy.fill(metadata.blocks_to_copy)


class TokenInputs:
    """What RoPE and causal attention must know of each row of a buffer.

    Attributes:
        table_starts: Only for the rows that need logits. `KVCacheInputs` has those of all tokens.
    """

    def __init__(self, max_num_tokens: int) -> None:
        self.positions = IndexArray(max_num_tokens)
        self.request_start_per_token = IndexArray(max_num_tokens)
        self.table_starts: defaultdict[KVCacheSpec, IndexArray] = defaultdict(
            lambda: IndexArray(max_num_tokens)
        )

    def fill(self, batch: ForwardBatch, rows: Sequence[int] | None = None) -> None:
        """Describe the given tokens of a batch, or else all of them."""

        def select(values: list[int]) -> list[int]:
            return values if rows is None else [values[row] for row in rows]

        self.positions.fill(select(batch.positions))
        self.request_start_per_token.fill(select(batch.request_start_per_token))
        for spec, array in self.table_starts.items():
            array.fill(select(batch.kv_metadata[spec].table_starts))


class BatchInputs:
    """The arrays for a `ForwardBatch`, or for a batch of whole sequences that an encoder reads.

    Attributes:
        kv: The arrays for each kind of attention layer. Recording a layer creates its entry.
        scratch_kv: The arrays for bidirectional attention. That is paged attention over a scratch
            cache, in which every token attends from its entry in `last_positions`.
    """

    def __init__(self, max_num_tokens: int, max_seq_len: int) -> None:
        self.max_num_tokens = max_num_tokens
        self.input_ids = IndexArray(max_num_tokens)
        self.tokens = TokenInputs(max_num_tokens)
        self._logits_tokens: TokenInputs | None = None  # few models rotate or attend on those rows
        self.state_runs = IndexArray(max_num_tokens, values_per_item=len(StateRun._fields))
        self.logits_indices = IndexArray(max_num_tokens)
        self.kv: defaultdict[KVCacheSpec, KVCacheInputs] = defaultdict(
            lambda: KVCacheInputs(max_num_tokens, max_seq_len)
        )
        self.scratch_kv = KVCacheInputs(max_num_tokens, max_seq_len)
        self.last_positions = IndexArray(max_num_tokens)

    def describe_rows(self, counter: NDArray[np.int32]) -> TokenInputs:
        """Return the arrays for a buffer's rows, which are all tokens or those that need logits."""
        if counter is not self.logits_indices.counter:
            return self.tokens
        self._logits_tokens = self._logits_tokens or TokenInputs(self.max_num_tokens)
        return self._logits_tokens

    def fill(self, batch: ForwardBatch) -> None:
        self.input_ids.fill(batch.input_ids)
        self.tokens.fill(batch)
        if self._logits_tokens:
            self._logits_tokens.fill(batch, batch.logits_indices)
        self.state_runs.fill(list(chain.from_iterable(batch.state_runs)))
        self.logits_indices.fill(batch.logits_indices)
        for spec, inputs in self.kv.items():
            inputs.fill(batch.kv_metadata[spec])

    def fill_sequences(self, lengths: Sequence[int]) -> None:
        """Lay out whole sequences end to end. Each begins a new block of the scratch cache."""
        positions: list[int] = []
        last_positions: list[int] = []
        scratch = KVCacheMetadata()
        for length in lengths:
            first_block = len(scratch.block_tables)
            first_slot = first_block * BLOCK_SIZE
            positions += range(length)
            last_positions += [length - 1] * length
            scratch.slot_mapping += range(first_slot, first_slot + length)
            scratch.table_starts += [first_block] * length
            scratch.block_tables += range(first_block, first_block + count_blocks(length))
        self.tokens.positions.fill(positions)
        self.last_positions.fill(last_positions)
        self.tokens.request_start_per_token.fill(scratch.table_starts)  # they tell sequences apart
        self.scratch_kv.fill(scratch)

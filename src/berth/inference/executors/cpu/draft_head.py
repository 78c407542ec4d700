"""Runs a model together with its draft head, on the C kernels.

The head's KV cache is one more layer of the model's own pool. Its entry for a token comes from that
token and the hidden state before it, so a block still depends only on its prefix. The model's step
writes those entries, and the prefix cache, forks and preemption need to know nothing of the head.
"""

from collections.abc import Sequence

import numpy as np

from berth.inference.executor_interface import ForwardBatch, KVCacheSpec, SamplerOutput, SamplingRow
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.graph_builder import CpuGraphBuilder
from berth.inference.executors.cpu.inputs import IndexArray
from berth.inference.executors.cpu.memory import allocate_lazily
from berth.inference.executors.cpu.recorder import Buffer
from berth.inference.executors.cpu.sampler import sample_tokens
from berth.inference.executors.loader import Floats
from berth.protocol.engine_limits import BLOCK_SIZE


class CpuDraftHead(CpuGraphBuilder):
    """The `DraftHeadExecutor` for the CPU. It records the model's program, and one that drafts.

    One table holds the model's hidden states. It has a row for each token of the latest step, a row
    of zeros that precedes every sequence, and a row for the last computed token of each block.
    """

    def _record_model(self) -> Floats:
        head, max_tokens = self._loader.draft_head, self.inputs.max_num_tokens
        assert head
        counter, size = self.inputs.input_ids.counter, head.hidden_size
        self._zero_row, self._first_block_row = max_tokens, max_tokens + 1
        num_rows = self._first_block_row + self._config.count_pool_blocks(KVCacheSpec())
        self._table: Floats = allocate_lazily((num_rows, size), np.float32)
        self._previous_rows = IndexArray(max_tokens)
        self._previous = Buffer(allocate_lazily((max_tokens, size), np.float32), counter)

        logits, hidden = head.run_target(self)
        all_rows = np.arange(max_tokens, dtype=np.int32)
        self.program.gather(counter, self._table[:max_tokens], all_rows, hidden.array)
        self.program.gather(counter, self._previous.array, self._previous_rows.values, self._table)
        head.write_kv(self, self._previous)

        self._current_program = self._draft_program = _kernels.Program(self.instruction_set)
        self._cos_sin.clear()  # The second program has its own positions.
        self._draft_logits, self._draft_hidden = head.forward(self, self._previous)
        output: Floats = logits.array
        return output

    def run(self, batch: ForwardBatch) -> None:
        metadata, first = batch.kv_metadata[KVCacheSpec()], self._first_block_row
        if copies := metadata.blocks_to_copy:
            self._table[first:][copies[1::2]] = self._table[first:][copies[::2]]
        previous_rows, last_start = [], -1
        for row, start in enumerate(metadata.table_starts):
            if start == last_start:  # The row before is of the same sequence.
                previous_rows.append(row - 1)
            elif position := batch.positions[row]:
                block = metadata.block_tables[start + (position - 1) // BLOCK_SIZE]
                previous_rows.append(first + block)
            else:
                previous_rows.append(self._zero_row)
            last_start = start
        self._previous_rows.fill(previous_rows)
        super().run(batch)
        last_rows = {slot // BLOCK_SIZE: row for row, slot in enumerate(metadata.slot_mapping)}
        self._table[first:][[*last_rows]] = self._table[[*last_rows.values()]]

    def get_hidden_state(self, row: int) -> Floats:
        hidden_state: Floats = self._table[row]
        return hidden_state

    def roll_back(self, block: int, row: int) -> None:
        self._table[self._first_block_row + block] = self._table[row]

    def execute_head(
        self, batch: ForwardBatch, hidden_states: Sequence[Floats], rows: Sequence[SamplingRow]
    ) -> tuple[list[SamplerOutput], Sequence[Floats]]:
        self.inputs.fill(batch)
        self._previous.array[: len(hidden_states)] = hidden_states
        self._draft_program.run()
        logits = [self._draft_logits.array[row] for row, _ in rows]
        outputs = sample_tokens(self.instruction_set, logits, [metadata for _, metadata in rows])
        return outputs, [self._draft_hidden.array[row].copy() for row, _ in rows]

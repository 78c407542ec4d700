"""The fixed arrays through which a step reaches the recorded program."""

import numpy as np
from numpy.typing import NDArray

from berth.inference.executor_interface import ForwardBatch, KVCacheSpec, count_blocks
from berth.inference.executors.cpu.memory import sparse_array

_LONGEST_ARRAY = 2**26  # that the kernels take; as block tables, a billion tokens in one step


class Indices:
    """Room for a list of integers, and a cell that says how many items it holds now."""

    def __init__(self, capacity: int, *, per_item: int = 1) -> None:
        self.values: NDArray[np.int32] = sparse_array((capacity * per_item,), np.int32)
        self.count = np.zeros(1, np.int32)
        self._per_item = per_item

    def fill(self, values: list[int]) -> None:
        self.values[: len(values)] = values
        self.count[0] = len(values) // self._per_item


class TableInputs:
    def __init__(self, rows: int, context: int) -> None:
        self.slots = Indices(rows)
        self.starts = Indices(rows)
        self.block_ids = Indices(min(rows * count_blocks(context), _LONGEST_ARRAY))
        self.copies = Indices(rows, per_item=2)


class StepInputs:
    def __init__(self, rows: int, context: int) -> None:
        self.rows = rows
        self._context = context
        self.tokens = Indices(rows)
        self.positions = Indices(rows)
        self.requests = Indices(rows)
        self.output_rows = Indices(rows)
        self.tables: dict[KVCacheSpec, TableInputs] = {}

    def tables_for(self, kind: KVCacheSpec) -> TableInputs:
        if kind not in self.tables:
            self.tables[kind] = TableInputs(self.rows, self._context)
        return self.tables[kind]

    def fill(self, step: ForwardBatch) -> None:
        self.tokens.fill(step.input_ids)
        self.positions.fill(step.positions)
        self.requests.fill(step.request_starts)
        self.output_rows.fill(step.logits_indices)
        for kind, inputs in self.tables.items():
            tables = step.kv_metadata[kind]
            inputs.slots.fill(tables.slot_mapping)
            inputs.starts.fill(tables.table_starts)
            inputs.block_ids.fill(tables.block_tables)
            inputs.copies.fill(tables.blocks_to_copy)

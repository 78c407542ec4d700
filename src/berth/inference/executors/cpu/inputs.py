"""The fixed arrays through which a step reaches the recorded program."""

import numpy as np
from numpy.typing import NDArray

from berth.inference.executors.cpu.memory import sparse_array
from berth.inference.step import CacheKind, Step, blocks_for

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
        self.block_ids = Indices(min(rows * blocks_for(context), _LONGEST_ARRAY))
        self.copies = Indices(rows, per_item=2)


class StepInputs:
    def __init__(self, rows: int, context: int) -> None:
        self.rows = rows
        self._context = context
        self.tokens = Indices(rows)
        self.positions = Indices(rows)
        self.requests = Indices(rows)
        self.output_rows = Indices(rows)
        self.tables: dict[CacheKind, TableInputs] = {}

    def tables_for(self, kind: CacheKind) -> TableInputs:
        if kind not in self.tables:
            self.tables[kind] = TableInputs(self.rows, self._context)
        return self.tables[kind]

    def fill(self, step: Step) -> None:
        self.tokens.fill(step.tokens)
        self.positions.fill(step.positions)
        self.requests.fill(step.requests)
        self.output_rows.fill(step.output_rows)
        for kind, inputs in self.tables.items():
            tables = step.tables[kind]
            inputs.slots.fill(tables.slots)
            inputs.starts.fill(tables.starts)
            inputs.block_ids.fill(tables.block_ids)
            inputs.copies.fill(tables.copies)

"""Runs an embedding model on the C kernels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from berth.checkpoints.bert import BertConfig
from berth.checkpoints.weight_reader import WeightReader
from berth.config.settings import Precision
from berth.inference.executor_interface import (
    BLOCK_SIZE,
    MAX_EMBEDDING_SEQS,
    KVCacheSpec,
    count_blocks,
)
from berth.inference.executors.cpu import _kernels, packing
from berth.inference.executors.cpu.executor import choose_instruction_set
from berth.inference.executors.cpu.graph_builder import Floats, LayerCache, Recorder, Rows
from berth.inference.executors.cpu.inputs import Indices, StepInputs
from berth.inference.executors.cpu.packing import PackedMatrix
from berth.inference.executors.cpu.weight_cache import Store, open_store
from berth.models import bert


class _Recorder(Recorder):
    def prepare(self, config: BertConfig) -> None:
        rows, heads = self._inputs.rows, config.num_attention_heads
        self._first_position = config.first_position
        self._slots, self._starts, self._lasts = Indices(rows), Indices(rows), Indices(rows)
        self._block_ids = np.arange(self._cache_blocks, dtype=np.int32)
        size = config.hidden_size // heads
        # All layers use it in turn.
        data = packing.new_cache(heads, size, self._cache_blocks, "float32")
        self._cache = LayerCache(data, KVCacheSpec(), size)

    def fill(self, texts: Sequence[Sequence[int]]) -> None:
        """Each text begins a block."""
        positions, slots, starts, lasts, block = [], [], [], [], 0
        for text in texts:
            positions += list(range(self._first_position, self._first_position + len(text)))
            slots += list(range(block * BLOCK_SIZE, block * BLOCK_SIZE + len(text)))
            starts += [block] * len(text)
            lasts += [len(text) - 1] * len(text)
            block += count_blocks(len(text))
        self._inputs.tokens.fill([token for text in texts for token in text])
        self._inputs.positions.fill(positions)
        self._slots.fill(slots)
        self._starts.fill(starts)
        self._lasts.fill(lasts)

    def embed_texts(self, table: PackedMatrix, positions: Rows, types: Rows) -> Rows:
        out = self.embed_at_positions(table, positions)
        first = np.zeros(self._inputs.rows, np.int32)
        self._program.add_rows(out.count, out.array, first, types.array)
        return out

    def attend_within(self, queries: Rows, keys: Rows, values: Rows, heads: int) -> Rows:
        self._store(keys, values, self._cache, self._slots.values)
        starts = self._starts.values  # which also tell the texts apart
        return self._attend(
            queries, self._cache, self._lasts.values, starts, starts, self._block_ids
        )


class CpuEmbedder:
    def __init__(
        self, folder: Path, config: BertConfig, *, precision: Precision, threads: int, rows: int
    ) -> None:
        instruction_set, weights = choose_instruction_set(), WeightReader(folder)
        self.description = f"{instruction_set} kernels"
        _kernels.set_threads(threads)

        def record(store: Store) -> None:
            self._program = _kernels.Program(instruction_set)
            parts = (self._program, StepInputs(rows, config.context), weights, store, precision)
            self._ops = _Recorder(*parts, count_blocks(rows) + MAX_EMBEDDING_SEQS)
            self._ops.prepare(config)
            self._hidden: Floats = bert.record(config, self._ops).array

        record(open_store(folder, precision, record))

    def hidden_states(self, texts: Sequence[Sequence[int]]) -> Floats:
        self._ops.fill(texts)
        self._program.run()
        return self._hidden[: sum(map(len, texts))]

"""The operations of a model with an encoder. Each stage of that is a Program of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from berth.checkpoints.weight_reader import WeightReader
from berth.config.settings import Precision
from berth.inference.executor_interface import BLOCK_SIZE, ForwardBatch, KVCacheSpec, count_blocks
from berth.inference.executors.cpu import _kernels, packing
from berth.inference.executors.cpu.graph_builder import Floats, LayerCache, Recorder, Rows, cell
from berth.inference.executors.cpu.inputs import Indices, StepInputs
from berth.inference.executors.cpu.memory import sparse_array
from berth.inference.executors.cpu.packing import Activation, PackedMatrix
from berth.inference.executors.cpu.weight_cache import Store

_TAPS = 3


@dataclass(eq=False)
class Frames(Rows):
    padded: Floats | None = None  # `array`, between two rows of zeros


@dataclass(frozen=True)
class _Watched:
    queries: LayerCache  # of the heads from the first watched to the last
    cross: LayerCache
    heads: Sequence[int]


def _frames(count: int, width: int) -> Frames:
    padded = sparse_array((count + 2, width), np.float32)
    return Frames(padded[1:-1], cell(count), padded=padded)


class EncoderRecorder(Recorder):
    """Its buffers hold one encoding at a time, from stage to stage."""

    def __init__(
        self,
        program: _kernels.Program,
        inputs: StepInputs,
        weights: WeightReader,
        store: Store,
        precision: Precision,
        cache_blocks: int,
        instruction_set: str,
        positions: int,
        windows: int,
    ) -> None:
        super().__init__(program, inputs, weights, store, precision, cache_blocks)
        self.stages: list[_kernels.Program] = []
        self._decoder = program
        self._instruction_set = instruction_set
        self._positions = positions
        self._cross_blocks = windows * count_blocks(positions)
        self._watched: list[_Watched] = []
        self._own_cache: LayerCache | None = None  # for attention in floats: every layer's
        # A query at the last position sees them all.
        self._last = np.full(max(positions, inputs.rows), positions - 1, np.int32)
        self._zeros = np.zeros(positions, np.int32)
        self._in_order = np.arange(positions, dtype=np.int32)
        self._cross_slots = np.zeros(positions, np.int32)
        self._cross_starts = Indices(inputs.rows)
        self._cross_ids = Indices(inputs.rows * count_blocks(positions))

    def load_convolution(self, name: str, outputs: int, inputs: int) -> PackedMatrix:
        def by_tap(_: int) -> NDArray[Any]:
            taps = self._weights.read(f"{name}.weight", outputs, inputs, _TAPS)
            return taps.transpose(0, 2, 1).reshape(outputs, -1)

        data = self._pack(name, outputs, _TAPS * inputs, by_tap)
        bias = packing.pad_bias(self.load_vector(f"{name}.bias", outputs))
        return PackedMatrix(data, bias, outputs, _TAPS * inputs, Activation.GELU)

    def new_cross_cache(self, heads: int, head_size: int) -> LayerCache:
        data = packing.new_cache(heads, head_size, self._cross_blocks, self._precision)
        return LayerCache(data, KVCacheSpec(), head_size)

    def features(self, frames: int, channels: int) -> Frames:
        self._features = _frames(frames, channels)
        self._most_rows = self._positions
        self.next_stage()
        return self._features

    def next_stage(self) -> None:
        self._program = _kernels.Program(self._instruction_set)
        self.stages.append(self._program)

    def end_encoder(self) -> None:
        self._program, self._most_rows = self._decoder, self._inputs.rows

    def convolve(
        self, x: Frames, matrix: PackedMatrix, stride: int, *, add: Rows | None = None
    ) -> Frames:
        """A product with rows that overlap, so nothing is copied."""
        assert x.padded is not None
        count, width = x.array.shape
        patches = sliding_window_view(x.padded.ravel(), matrix.inputs)[:: stride * width]
        out = _frames(count // stride, matrix.outputs)
        residual = add.array if add else None
        self._program.linear(
            out.count, out.array, patches, matrix.data, matrix.bias, residual, matrix.activation
        )
        return out

    def attend_all(self, queries: Rows, keys: Rows, values: Rows, heads: int) -> Rows:
        size = queries.array.shape[1] // heads
        # The portable kernels do integer products in floats, at half the speed.
        if self._precision != "float32" and self._instruction_set != "portable":
            out = self._new_rows(heads * size, queries.count)
            self._program.attend_all(
                out.count, out.array, queries.array, keys.array, values.array, size, size**-0.5
            )
            return out
        if not self._own_cache:
            data = packing.new_cache(heads, size, count_blocks(self._positions), "float32")
            self._own_cache = LayerCache(data, KVCacheSpec(), size)
        self._store(keys, values, self._own_cache, self._in_order)
        zeros = self._zeros
        return self._attend(queries, self._own_cache, self._last, zeros, zeros, self._in_order)

    def store_cross(self, keys: Rows, values: Rows, cache: LayerCache) -> None:
        self._store(keys, values, cache, self._cross_slots)

    def attend_cross(self, queries: Rows, cache: LayerCache, watched: Sequence[int]) -> Rows:
        if watched:  # their queries are kept with the sequence, as its keys and values are
            size, first, count = cache.head_size, watched[0], watched[-1] + 1 - watched[0]
            _, span = self.split(queries, [first * size, count * size])
            self._watched.append(
                _Watched(self.new_cache(KVCacheSpec(), count, size), cache, watched)
            )
            self._append(span, span, self._watched[-1].queries)
        where = (self._inputs.requests.values, self._cross_starts.values, self._cross_ids.values)
        return self._attend(queries, cache, self._last, *where)

    def prepare(self, step: ForwardBatch) -> None:
        """Runs the step's stage, if it has one, and points the decoder at its cross blocks."""
        if stage := step.encoder_stage:
            if stage.stage_index == 0:
                self._features.array[:] = stage.features
            blocks = np.asarray(stage.block_ids, np.int32)
            block, offset = np.divmod(self._in_order, BLOCK_SIZE)
            self._cross_slots[:] = blocks[block] * BLOCK_SIZE + offset
            self.stages[stage.stage_index].run()
        self._cross_starts.fill(step.cross_kv_metadata.table_starts)
        self._cross_ids.fill(step.cross_kv_metadata.block_tables)

    def watched_scores(self, step: ForwardBatch, row: int) -> Floats:
        """For every position of the row's sequence."""
        length, tables = step.positions[row] + 1, step.kv_metadata[KVCacheSpec()]
        own = tables.block_tables[tables.table_starts[row] :][: count_blocks(length)]
        cross = step.cross_kv_metadata.block_tables[step.cross_kv_metadata.table_starts[row] :][
            : count_blocks(self._positions)
        ]
        scores = []
        for watched in self._watched:
            size = watched.cross.head_size
            for head in watched.heads:
                queries: Any = watched.queries.data[head - watched.heads[0], own, 1]
                queries = queries.reshape(len(own) * BLOCK_SIZE, -1)[:length, :size]
                keys: Any = watched.cross.data[head, cross, 0].reshape(len(cross), -1, BLOCK_SIZE)
                keys = np.hstack(keys)[:size, : self._positions]
                scores.append(queries.astype(np.float32) @ keys.astype(np.float32) * size**-0.5)
        return np.stack(scores)

"""The model's operations on a CPU. Loading happens at once; computing is recorded in a Program."""

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from berth.inference.executors.cpu import _kernels, packing
from berth.inference.executors.cpu.inputs import StepInputs
from berth.inference.executors.cpu.memory import WeightArena, sparse_array
from berth.inference.executors.cpu.packing import Activation, PackedMatrix
from berth.inference.executors.weights import WeightReader
from berth.inference.step import CacheKind
from berth.settings.runtime import Precision

Floats = NDArray[np.float32]


@dataclass(eq=False)
class Rows:
    array: Floats  # room for a full step
    count: NDArray[np.int32]  # the cell that holds the present number of rows
    owner: "Rows | None" = None  # keeps a view's buffer from being lent again


@dataclass(frozen=True)
class LayerCache:
    data: NDArray[Any]
    kind: CacheKind
    head_size: int


class Recorder:
    def __init__(
        self,
        program: _kernels.Program,
        inputs: StepInputs,
        weights: WeightReader,
        precision: Precision,
        cache_blocks: int,
    ) -> None:
        self._program = program
        self._inputs = inputs
        self._weights = weights
        self._precision = precision
        self._cache_blocks = cache_blocks
        self._arena = WeightArena()
        self._spare: defaultdict[tuple[int, int], list[Floats]] = defaultdict(list)  # by shape
        self._most_rows = inputs.rows

    def load_matrix(
        self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False
    ) -> PackedMatrix:
        def stacked(part: str, *rest: int) -> NDArray[Any]:
            parts = [self._weights.read(f"{n}.{part}", size, *rest) for n, size in outputs.items()]
            return np.concatenate(parts) if len(parts) > 1 else parts[0]

        data = self._pack(stacked("weight", inputs), " or ".join(outputs))
        biases = packing.pad_bias(stacked("bias")) if bias else None
        return PackedMatrix(data, biases, sum(outputs.values()), inputs)

    def load_gated(
        self, gate: str, up: str, outputs: int, inputs: int, *, bias: bool = False
    ) -> PackedMatrix:
        def paired(part: str, *rest: int) -> NDArray[Any]:
            parts = [self._weights.read(f"{name}.{part}", outputs, *rest) for name in (gate, up)]
            return packing.interleave(*parts)

        data = self._pack(paired("weight", inputs), f"{gate} or {up}")
        biases = packing.pad_bias(paired("bias")) if bias else None
        return PackedMatrix(data, biases, outputs, inputs, Activation.GATED)

    def tied_name(self, names: tuple[str, str], outputs: int, inputs: int) -> str | None:
        return self._weights.tied_name(names, outputs, inputs)

    def load_vector(self, name: str, *shape: int) -> Floats:
        vector = self._weights.read(name, *shape).astype(np.float32)
        if not np.isfinite(vector).all():
            raise self._weights.not_finite(name)
        return vector

    def constant(self, values: Sequence[float]) -> Floats:
        return np.array(values, np.float32)

    def new_cache(self, kind: CacheKind, heads: int, head_size: int) -> LayerCache:
        data = packing.new_cache(heads, head_size, self._cache_blocks, self._precision)
        return LayerCache(data, kind, head_size)

    def embed(self, table: PackedMatrix) -> Rows:
        tokens = self._inputs.tokens
        out = self._new_rows(table.inputs, tokens.count)
        self._program.embed(out.count, out.array, tokens.values, table.data)
        return out

    def angles(self, frequencies: Floats, scale: float) -> Rows:
        positions = self._inputs.positions
        out = self._new_rows(2 * len(frequencies), positions.count)
        self._program.angles(out.count, out.array, positions.values, frequencies, scale)
        return out

    def linear(self, x: Rows, matrix: PackedMatrix, *, add: Rows | None = None) -> Rows:
        out = self._new_rows(matrix.outputs, x.count)
        residual = add.array if add else None
        self._program.linear(
            x.count, out.array, x.array, matrix.data, matrix.bias, residual, matrix.activation
        )
        return out

    def rms_norm(self, x: Rows, weight: Floats, epsilon: float) -> Rows:
        out = self._new_rows(x.array.shape[1], x.count)
        self._program.normalise(x.count, out.array, x.array, weight, None, epsilon)
        return out

    def split(self, x: Rows, widths: Sequence[int]) -> list[Rows]:
        return [
            Rows(x.array[:, end - width : end], x.count, owner=x)
            for width, end in zip(widths, accumulate(widths), strict=True)
        ]

    def rotate(self, x: Rows, angles: Rows) -> Rows:
        out = self._new_rows(x.array.shape[1], x.count)
        self._program.rotate(x.count, out.array, x.array, angles.array)
        return out

    def attend(self, queries: Rows, keys: Rows, values: Rows, cache: LayerCache) -> Rows:
        inputs, tables = self._inputs, self._inputs.tables_for(cache.kind)
        self._append(keys, values, cache)
        where = (inputs.positions, inputs.requests, tables.starts, tables.block_ids)
        return self._attend(queries, cache, *(indices.values for indices in where))

    def _append(self, keys: Rows, values: Rows, cache: LayerCache) -> None:
        program, tables, size = self._program, self._inputs.tables_for(cache.kind), cache.head_size
        program.copy_blocks(tables.copies.count, cache.data, size, tables.copies.values)
        program.store(keys.count, cache.data, size, keys.array, values.array, tables.slots.values)

    def _attend(self, queries: Rows, cache: LayerCache, *where: NDArray[np.int32]) -> Rows:
        positions, requests, starts, block_ids = where
        out, size = self._new_rows(queries.array.shape[1], queries.count), cache.head_size
        self._program.attend(
            out.count,
            out.array,
            queries.array,
            cache.data,
            size,
            positions,
            requests,
            starts,
            block_ids,
            cache.kind.window or 0,
            size**-0.5,
        )
        return out

    def output_rows(self, x: Rows) -> Rows:
        wanted = self._inputs.output_rows
        out = self._new_rows(x.array.shape[1], wanted.count)
        self._program.gather(out.count, out.array, wanted.values, x.array)
        return out

    def _new_rows(self, width: int, count: NDArray[np.int32]) -> Rows:
        """Operations run in the order recorded, so a buffer is free once its handle is gone."""
        spare = self._spare[self._most_rows, width]
        array = spare.pop() if spare else sparse_array((self._most_rows, width), np.float32)
        rows = Rows(array, count)
        weakref.finalize(rows, spare.append, array)
        return rows

    def _pack(self, weights: NDArray[Any], name: str) -> NDArray[Any]:
        try:
            return packing.pack(weights, self._precision, self._arena)
        except FloatingPointError as error:
            raise self._weights.not_finite(name) from error

"""The model's operations on a CPU. Loading happens at once; computing is recorded in a Program."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from berth.checkpoints.weight_reader import WeightReader
from berth.config.settings import Precision
from berth.inference.executor_interface import KVCacheSpec
from berth.inference.executors.cpu import _kernels, packing
from berth.inference.executors.cpu.inputs import StepInputs
from berth.inference.executors.cpu.memory import sparse_array
from berth.inference.executors.cpu.packing import Activation, PackedMatrix
from berth.inference.executors.cpu.weight_cache import Store, Wanted

Floats = NDArray[np.float32]

_BITS: dict[Precision, int] = {"int4": 4, "int8": 8, "float32": 32}


@dataclass(eq=False)
class Rows:
    array: Floats  # room for a full step
    count: NDArray[np.int32]  # the cell that holds the present number of rows
    owner: "Rows | None" = None  # keeps a view's buffer from being lent again


@dataclass(frozen=True)
class LayerCache:
    data: NDArray[Any]
    kind: KVCacheSpec
    head_size: int


def cell(count: int) -> NDArray[np.int32]:
    return np.array([count], np.int32)


class Recorder:
    def __init__(
        self,
        program: _kernels.Program,
        inputs: StepInputs,
        weights: WeightReader,
        store: Store,
        precision: Precision,
        cache_blocks: int,
    ) -> None:
        self._program = program
        self._inputs = inputs
        self._weights = weights
        self._precision = precision
        self._cache_blocks = cache_blocks
        self._weight_store = store
        self._spare: defaultdict[tuple[int, int], list[Floats]] = defaultdict(list)  # by shape
        self._most_rows = inputs.rows

    def load_matrix(
        self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False, least_bits: int = 4
    ) -> PackedMatrix:
        def stacked(part: str, *rest: int) -> NDArray[Any]:
            parts = [self._weights.read(f"{n}.{part}", size, *rest) for n, size in outputs.items()]
            return np.concatenate(parts) if len(parts) > 1 else parts[0]

        size, name = sum(outputs.values()), " or ".join(outputs)
        data = self._pack(
            name, size, inputs, lambda _: stacked("weight", inputs), least_bits=least_bits
        )
        biases = packing.pad_bias(stacked("bias")) if bias else None
        return PackedMatrix(data, biases, size, inputs)

    def load_biased(
        self, outputs: Mapping[str, int], inputs: int, *, unbiased: str = "", gelu: bool = False
    ) -> PackedMatrix:
        biases = [
            np.zeros(size) if name == unbiased else self.load_vector(f"{name}.bias", size)
            for name, size in outputs.items()
        ]
        return replace(
            self.load_matrix(outputs, inputs),
            bias=packing.pad_bias(np.concatenate(biases)),
            activation=Activation.GELU if gelu else Activation.PLAIN,
        )

    def load_gated(
        self,
        names: Sequence[str],
        outputs: int,
        inputs: int,
        *,
        bias: bool = False,
        gelu: bool = False,
    ) -> PackedMatrix:
        rows, name = packing.interleaved_rows(outputs), " or ".join(names)
        data = self._pack(
            name, rows, inputs, lambda _: self._paired(names, "weight", outputs, inputs)
        )
        biases = packing.pad_bias(self._paired(names, "bias", outputs)) if bias else None
        activation = Activation.GATED_GELU if gelu else Activation.GATED
        return PackedMatrix(data, biases, outputs, inputs, activation)

    def _paired(self, names: Sequence[str], part: str, outputs: int, *rest: int) -> NDArray[Any]:
        rows = 2 * outputs // len(names)
        stored = [self._weights.read(f"{name}.{part}", rows, *rest) for name in names]
        return packing.interleave(stored[0][:outputs], stored[-1][-outputs:])

    def load_experts(
        self, names: Sequence[str], inner: int, width: int
    ) -> tuple[NDArray[Any], NDArray[Any], int]:
        def gate_up(index: int) -> NDArray[Any]:
            pair = [f"{names[index]}.{part}_proj" for part in ("gate", "up")]
            return self._paired(pair, "weight", inner, width)

        def down(index: int) -> NDArray[Any]:
            return self._weights.read(f"{names[index]}.down_proj.weight", width, inner)

        name, rows = names[0].rpartition(".")[0], packing.interleaved_rows(inner)
        return (
            self._pack(f"{name}.*.gate_proj or up_proj", rows, width, gate_up, len(names)),
            self._pack(f"{name}.*.down_proj", width, inner, down, len(names)),
            inner,
        )

    def load_table(self, name: str, rows: int, width: int) -> Rows:
        return Rows(self.load_vector(name, rows, width), cell(rows))

    def load_scale(self, name: str, size: int, offset: float, factor: float = 1) -> Floats:
        return ((self.load_vector(name, size) + offset) * factor).astype(np.float32)

    def tied_name(self, names: tuple[str, str], outputs: int, inputs: int) -> str | None:
        return self._weights.tied_name(names, outputs, inputs)

    def load_vector(self, name: str, *shape: int) -> Floats:
        vector = self._weights.read(name, *shape).astype(np.float32)
        if not np.isfinite(vector).all():
            raise self._weights.not_finite(name)
        return vector

    def constant(self, values: Sequence[float]) -> Floats:
        return np.array(values, np.float32)

    def new_cache(self, kind: KVCacheSpec, heads: int, head_size: int) -> LayerCache:
        data = packing.new_cache(heads, head_size, self._cache_blocks, self._precision)
        return LayerCache(data, kind, head_size)

    def embed(self, table: PackedMatrix) -> Rows:
        tokens = self._inputs.tokens
        out = self._new_rows(table.inputs, tokens.count)
        self._program.embed(out.count, out.array, tokens.values, table.data)
        return out

    def embed_at_positions(self, table: PackedMatrix, positions: Rows) -> Rows:
        out = self.embed(table)
        self._program.add_rows(out.count, out.array, self._inputs.positions.values, positions.array)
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

    def mix_experts(
        self,
        x: Rows,
        scores: Rows,
        experts: tuple[NDArray[Any], NDArray[Any], int],
        active: int,
        among_chosen: bool,
        add: Rows,
    ) -> Rows:
        out = self._new_rows(x.array.shape[1], x.count)
        self._program.mix_experts(
            x.count, out.array, x.array, scores.array, add.array, *experts, active, among_chosen
        )
        return out

    def rms_norm(self, x: Rows, weight: Floats, epsilon: float, *, add: Rows | None = None) -> Rows:
        out = self.layer_norm(x, weight, None, epsilon)
        if add:
            in_order = np.arange(self._most_rows, dtype=np.int32)
            self._program.add_rows(x.count, out.array, in_order, add.array)
        return out

    def layer_norm(self, x: Rows, weight: Floats, bias: Floats | None, epsilon: float) -> Rows:
        out = self._new_rows(x.array.shape[1], x.count)
        self._program.normalise(x.count, out.array, x.array, weight, bias, epsilon)
        return out

    def split(self, x: Rows, widths: Sequence[int]) -> list[Rows]:
        return [
            Rows(x.array[:, end - width : end], x.count, owner=x)
            for width, end in zip(widths, accumulate(widths), strict=True)
        ]

    def rotate(self, x: Rows, angles: Rows, head_size: int) -> Rows:
        out = self._new_rows(x.array.shape[1], x.count)
        self._program.rotate(x.count, out.array, x.array, angles.array, head_size)
        return out

    def attend(self, queries: Rows, keys: Rows, values: Rows, cache: LayerCache) -> Rows:
        inputs, tables = self._inputs, self._inputs.tables_for(cache.kind)
        self._append(keys, values, cache)
        where = (inputs.positions, inputs.requests, tables.starts, tables.block_ids)
        return self._attend(queries, cache, *(indices.values for indices in where))

    def _append(self, keys: Rows, values: Rows, cache: LayerCache) -> None:
        program, tables, size = self._program, self._inputs.tables_for(cache.kind), cache.head_size
        program.copy_blocks(tables.copies.count, cache.data, size, tables.copies.values)
        self._store(keys, values, cache, tables.slots.values)

    def _store(self, keys: Rows, values: Rows, cache: LayerCache, slots: NDArray[np.int32]) -> None:
        self._program.store(
            keys.count, cache.data, cache.head_size, keys.array, values.array, slots
        )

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
            cache.kind.sliding_window or 0,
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

    def _pack(
        self,
        name: str,
        outputs: int,
        inputs: int,
        read: Callable[[int], NDArray[Any]],
        count: int = 1,
        least_bits: int = 4,
    ) -> NDArray[Any]:
        precision = next(
            p for p, bits in _BITS.items() if bits >= max(least_bits, _BITS[self._precision])
        )
        try:
            return self._weight_store.packed(Wanted(name, precision, outputs, inputs, read, count))
        except FloatingPointError as error:
            raise self._weights.not_finite(name) from error

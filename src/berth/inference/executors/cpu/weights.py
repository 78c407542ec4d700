"""Decides how each of a model's linear layers is packed, and loads its matrices."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from numpy.typing import NDArray

from berth.inference.executors.cpu import _kernels, packing
from berth.inference.executors.cpu.weight_cache import load_packed_arrays
from berth.inference.executors.loader import WeightLoader
from berth.models.layers import LinearSpec

_ROWS_PER_PIECE = 16 * _kernels.PANEL_WIDTH  # bounds the unpacked copy that is made while packing


class PackedRows(NamedTuple):
    """Some rows of a layer's weight, as a matrix that the kernels multiply."""

    rows: slice
    matrix: "_kernels.Matrix"


@dataclass(frozen=True)
class PackRequest:
    """Rows of a layer's weight to pack. With experts, each expert's rows follow the last one's."""

    loader: WeightLoader
    spec: LinearSpec
    rows: range
    method: packing.LinearMethod

    @property
    def shape(self) -> tuple[int, ...]:
        num_panels, *panel_shape = self.method.packed_shape(len(self.rows), self.spec.in_features)
        return self.spec.num_experts * num_panels, *panel_shape

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape)

    @property
    def label(self) -> str:
        return f"{self.spec.name} {self.spec.fused} {self.rows} {self.method} {self.shape}"

    def pack(self) -> Iterator[NDArray[Any]]:
        for expert in range(self.spec.num_experts):
            weight = self.loader.open_weight(self.spec, expert)
            for start in self.rows[::_ROWS_PER_PIECE]:
                rows = slice(start, min(start + _ROWS_PER_PIECE, self.rows.stop))
                try:
                    yield self.method.pack(weight, rows)
                except FloatingPointError as error:
                    raise self.loader.non_finite_error(self.spec.name) from error


def load_packed_weights(
    loader: WeightLoader, specs: Sequence[LinearSpec], precision: str
) -> dict[LinearSpec, list[PackedRows]]:
    """Return each spec's matrices, in the order of their rows.

    A gated layer has two, the gate and the up projection. Any other layer has one for each run of
    parts that have the same format, which is usually all of them.
    """
    layers = {spec: _plan_matrices(loader, loader.resolve_tie(spec), precision) for spec in specs}
    requests = [request for layer in layers.values() for request in layer]
    arrays = load_packed_arrays(loader.checkpoint, requests, precision)
    packed = {
        r: PackedRows(slice(r.rows.start, r.rows.stop), r.method.as_matrix(array.reshape(r.shape)))
        for r, array in zip(requests, arrays, strict=True)
    }
    return {spec: [packed[request] for request in layer] for spec, layer in layers.items()}


def _plan_matrices(loader: WeightLoader, spec: LinearSpec, precision: str) -> list[PackRequest]:
    methods = {module: _choose_method(loader, spec, module, precision) for module in spec.parts}
    runs: list[tuple[packing.LinearMethod, int]] = []
    for method, modules in groupby(spec.parts, key=methods.__getitem__):
        runs.append((method, sum(spec.parts[module] for module in modules)))
    if spec.activation.is_gated and len(runs) == 1:
        runs = [(runs[0][0], spec.output_width)] * 2
    requests, start = [], 0
    for method, size in runs:
        requests.append(PackRequest(loader, spec, range(start, start + size), method))
        start += size
    return requests


def _choose_method(
    loader: WeightLoader, spec: LinearSpec, module: str, precision: str
) -> packing.LinearMethod:
    if precision not in ("stored", "mixed"):
        return packing.choose_converted_method(precision, spec.min_bits)
    scheme = loader.find_scheme(spec, module)
    if precision == "mixed" and scheme and not scheme.scale_type:  # it is stored as plain floats
        return packing.choose_converted_method("int8", spec.min_bits)
    # Float32 holds any stored value exactly, and its inputs are not rounded either.
    if scheme is None or scheme.code_type == "float32" or spec.min_bits == 32:
        return packing.LINEAR_METHODS["float32"]
    return packing.StoredMethod(scheme)

"""Decides how each of a model's linear layers is packed, and loads its matrices."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from berth.inference.executors.cpu import _kernels, packing
from berth.inference.executors.cpu.column_scales import choose_column_scales
from berth.inference.executors.cpu.weight_cache import load_packed_arrays
from berth.inference.executors.loader import Floats, WeightLoader
from berth.models.layers import LinearSpec
from berth.utils.units import round_up

_ROWS_PER_PIECE = 16 * _kernels.PANEL_WIDTH  # bounds the unpacked copy that is made while packing
# Column scales are chosen from evenly spaced runs of each part's rows, in some of its experts.
_SAMPLED_RUNS, _ROWS_PER_RUN, _SAMPLED_EXPERTS = 64, 16, 16


class PackedRows(NamedTuple):
    """Some rows of a layer's weight, as a matrix that the kernels multiply."""

    rows: slice
    matrix: "_kernels.Matrix"


@dataclass(frozen=True)
class ScalesRequest:
    """The column scales of a layer's int8 or int4 matrices, which all of its experts share."""

    loader: WeightLoader
    spec: LinearSpec
    padded_width: int

    @property
    def size_bytes(self) -> int:
        return 4 * self.padded_width

    @property
    def label(self) -> str:
        return f"{self.spec.name} {self.spec.fused} column scales {self.padded_width}"

    @cached_property
    def scales(self) -> Floats:
        # In SmolLM2, scales from the weights made the error of the LM head several times larger.
        parts = () if self.spec.is_vocabulary else self._sample_parts()
        return choose_column_scales(parts, self.padded_width)

    def pack(self) -> Iterator[NDArray[Any]]:
        yield self.scales

    def _sample_parts(self) -> list[Floats]:
        sizes = self.spec.parts.values()
        experts = _spread(range(self.spec.num_experts), _SAMPLED_EXPERTS)
        samples: list[list[NDArray[Any]]] = [[] for _ in sizes]
        for expert in experts:
            weight = self.loader.open_weight(self.spec, expert)
            for runs, size, end in zip(samples, sizes, accumulate(sizes), strict=True):
                starts = range(end - size, end, _ROWS_PER_RUN)
                for start in _spread(starts, _SAMPLED_RUNS // len(experts)):
                    runs.append(weight.values(slice(start, min(start + _ROWS_PER_RUN, end))))
        return [np.concatenate(runs, dtype=np.float32) for runs in samples]


def _spread(items: range, limit: int) -> range:
    """Choose at most `limit` evenly spaced items."""
    return items[:: -(-len(items) // limit)]


@dataclass(frozen=True)
class PackRequest:
    """Rows of a layer's weight to pack. With experts, each expert's rows follow the last one's."""

    loader: WeightLoader
    spec: LinearSpec
    rows: range
    method: packing.LinearMethod
    column_scales: ScalesRequest | None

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
        method = self.bind_scales(self.column_scales.scales if self.column_scales else None)
        for expert in range(self.spec.num_experts):
            weight = self.loader.open_weight(self.spec, expert)
            for start in self.rows[::_ROWS_PER_PIECE]:
                rows = slice(start, min(start + _ROWS_PER_PIECE, self.rows.stop))
                try:
                    yield method.pack(weight, rows)
                except FloatingPointError as error:
                    raise self.loader.non_finite_error(self.spec.name) from error

    def bind_scales(self, scales: Floats | None) -> packing.LinearMethod:
        if isinstance(self.method, packing.IntegerMethod):
            return replace(self.method, column_scales=scales)
        return self.method


def load_packed_weights(
    loader: WeightLoader, specs: Sequence[LinearSpec], precision: str
) -> dict[LinearSpec, list[PackedRows]]:
    """Return each spec's matrices, in the order of their rows.

    A gated layer has two, the gate and the up projection. Any other layer has one for each run of
    parts that have the same format, which is usually all of them.
    """
    layers = {spec: _plan_matrices(loader, loader.resolve_tie(spec), precision) for spec in specs}
    requests = [request for layer in layers.values() for request in layer]
    wanted = [each for r in requests for each in (r.column_scales, r) if each]
    arrays = dict(
        zip(wanted, load_packed_arrays(loader.checkpoint, wanted, precision), strict=True)
    )

    def view(request: PackRequest) -> PackedRows:
        scales = arrays[request.column_scales].view(np.float32) if request.column_scales else None
        matrix = request.bind_scales(scales).as_matrix(arrays[request].reshape(request.shape))
        return PackedRows(slice(request.rows.start, request.rows.stop), matrix)

    return {spec: list(map(view, layer)) for spec, layer in layers.items()}


def _plan_matrices(loader: WeightLoader, spec: LinearSpec, precision: str) -> list[PackRequest]:
    methods = {module: _choose_method(loader, spec, module, precision) for module in spec.parts}
    runs: list[tuple[packing.LinearMethod, int]] = []
    for method, modules in groupby(spec.parts, key=methods.__getitem__):
        runs.append((method, sum(spec.parts[module] for module in modules)))
    if spec.activation.is_gated and len(runs) == 1:
        runs = [(runs[0][0], spec.output_width)] * 2
    # A layer's converted matrices all have one format, so they share their inputs and scales.
    converted = next((m for m, _ in runs if isinstance(m, packing.IntegerMethod)), None)
    scales = None
    if converted:
        scales = ScalesRequest(loader, spec, round_up(spec.in_features, converted.group_size))
    requests, start = [], 0
    for method, size in runs:
        own_scales = scales if method == converted else None
        requests.append(PackRequest(loader, spec, range(start, start + size), method, own_scales))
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

"""Reads the weights that a model's specs name, as NumPy arrays, for every executor."""

from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from berth.checkpoints.checkpoint import Checkpoint
from berth.checkpoints.schemes import WeightScheme
from berth.checkpoints.tensors import DenseTensor, SlicedTensor, StackedTensor, Tensor
from berth.errors import InputError
from berth.models.layers import EmbeddingSpec, FusedRows, LinearSpec, NormSpec, ParameterSpec
from berth.models.registry import build_model_definition
from berth.models.tensor_names import TensorNames

Floats = NDArray[np.float32]


class WeightLoader:
    """Turns specs into arrays, checking each tensor's shape against its spec.

    Matrices keep their stored type, and the executor checks them for NaN as it converts them.
    Everything smaller is returned in float32, already checked.
    """

    def __init__(self, checkpoint: Checkpoint, *, with_draft_head: bool = False) -> None:
        self.checkpoint = checkpoint
        self._tied_specs: dict[frozenset[str], LinearSpec | None] = {}
        self.model = build_model_definition(checkpoint)
        self.draft_head = self.model.build_draft_head() if with_draft_head else None
        self._names = TensorNames(checkpoint, self.model, self.draft_head)
        if self.model.task == "text":
            self._names.check_nothing_is_left_over()
        if self.draft_head:
            self._names.check_head_is_whole()
        # A quantized matrix is read whole as it is opened, and may have rows for every head.
        self._open_shared = lru_cache(maxsize=1)(checkpoint.tensor)

    def resolve_tie(self, spec: LinearSpec) -> LinearSpec:
        """Return the spec to load for `spec`. Two tied modules get the very same one.

        A checkpoint may store either module or both. As in transformers, two that are stored with
        different values are not tied, whatever the config says.
        """
        if not spec.tied_with:
            return spec
        names = frozenset((spec.name, spec.tied_with))
        if names not in self._tied_specs:
            stored = [
                replace(spec, parts={name: spec.out_features})
                for name in sorted(names)
                if self._names.find(f"{name}.weight")
            ]
            weights = map(self.read_weight, stored)  # these are read only if both are stored
            are_different = len(stored) == 2 and not np.array_equal(next(weights), next(weights))
            self._tied_specs[names] = stored[0] if stored and not are_different else None
        return self._tied_specs[names] or spec

    def open_weight(self, spec: LinearSpec, expert: int = 0) -> Tensor:
        """Return a linear layer's parts as one matrix of [out_features, in_features].

        A convolution's columns are ordered by kernel position, and then by input channel.
        """

        @cache
        def open_part(index: int) -> Tensor:
            module, size = list(spec.parts.items())[index]
            name, fused = self._names.locate(spec, module, expert)
            if fused:
                return self._open_fused(spec, name, fused, expert)
            if spec.kernel_size == 1:
                return self.checkpoint.tensor(name, (size, spec.in_features))
            filters = self._read(name, size, spec.in_features // spec.kernel_size, spec.kernel_size)
            return DenseTensor(filters.transpose(0, 2, 1).reshape(size, -1))

        return StackedTensor(tuple(spec.parts.values()), spec.in_features, open_part)

    def read_weight(self, spec: LinearSpec, expert: int = 0) -> NDArray[Any]:
        """Return the values of `open_weight`'s matrix, which dequantizes a quantized one."""
        return self.open_weight(spec, expert).values()

    def find_scheme(self, spec: LinearSpec, module: str) -> WeightScheme | None:
        """Say how one of a layer's parts is stored, or return None if no one scheme holds it.

        That is so if its experts differ, or if transposing it breaks up its groups.
        """
        schemes: set[WeightScheme | None] = set()
        for name, fused in {self._names.locate(spec, module, x) for x in range(spec.num_experts)}:
            scheme = self.checkpoint.weight_scheme(name)
            schemes.add(None if fused and fused.is_transposed and scheme.scale_type else scheme)
        return schemes.pop() if len(schemes) == 1 else None

    def read_bias(self, spec: LinearSpec, expert: int = 0) -> Floats | None:
        if not spec.bias:
            return None
        parts = [
            self._read_part_bias(spec, module, expert) if spec.has_bias(module) else np.zeros(size)
            for module, size in spec.parts.items()
        ]
        return np.concatenate(parts, dtype=np.float32)

    def read_norm(self, spec: NormSpec) -> tuple[Floats, Floats | None]:
        """Return the weight, with its offset and scale applied, and a LayerNorm's bias."""
        stored = np.ones(spec.size, np.float32)
        if spec.has_weight:
            stored = self._read_floats(f"{spec.name}.weight", spec.size)
        weight = ((stored + spec.weight_offset) * spec.weight_scale).astype(np.float32)
        bias = self._read_floats(f"{spec.name}.bias", spec.size) if spec.kind == "layer" else None
        return weight, bias

    def read_parameter(self, spec: ParameterSpec) -> Floats:
        return self._read_floats(spec.name, *spec.shape)

    def read_embeddings(self, spec: EmbeddingSpec) -> Floats:
        return self._read_floats(f"{spec.name}.weight", spec.num_rows, spec.width)[spec.first_row :]

    def non_finite_error(self, name: str) -> InputError:
        path = self.checkpoint.path
        message = f"The weights of {name} in {path} hold NaN or infinity. Replace the checkpoint."
        return InputError(message, code="non_finite_weights")

    def _open_fused(self, spec: LinearSpec, name: str, fused: FusedRows, expert: int) -> Tensor:
        height, first_row = fused.rows_per_expert, 0
        width = spec.out_features if fused.is_transposed else spec.in_features
        if "*" in fused.module:
            matrix = self._open_shared(name, (height, width))
        elif len(self.checkpoint.tensor_shape(name)) == 3:
            shape = (width, height) if fused.is_stack_transposed else (height, width)
            stack = self.checkpoint.tensor(name, (spec.num_experts, *shape))
            (data,) = stack.values(slice(expert, expert + 1))
            matrix = DenseTensor(data.T if fused.is_stack_transposed else data)
        else:
            matrix = self._open_shared(name, (spec.num_experts * height, width))
            first_row = expert * height
        runs = [SlicedTensor(matrix, rows) for rows in fused.list_runs(first_row)]
        part = StackedTensor((len(fused.rows),) * len(runs), width, runs.__getitem__)
        return DenseTensor(part.values().T) if fused.is_transposed else part

    def _read_part_bias(self, spec: LinearSpec, module: str, expert: int) -> Floats:
        name, fused = self._names.locate(spec, module, expert, "bias")
        if not fused:
            return self._read_floats(name, spec.parts[module])
        if len(self.checkpoint.tensor_shape(name)) == 1:
            biases = self._read(name, fused.rows_per_expert)
        else:
            stack = self.checkpoint.tensor(name, (spec.num_experts, fused.rows_per_expert))
            (biases,) = stack.values(slice(expert, expert + 1))
        return self._check_floats(name, biases.reshape(-1, fused.num_rows)[:, fused.rows].ravel())

    def _read(self, name: str, *shape: int) -> NDArray[Any]:
        return self.checkpoint.tensor(self._names.find(name) or name, shape).values()

    def _read_floats(self, name: str, *shape: int) -> Floats:
        return self._check_floats(name, self._read(name, *shape))

    def _check_floats(self, name: str, stored: NDArray[Any]) -> Floats:
        array = stored.astype(np.float32)
        if not np.isfinite(array).all():
            raise self.non_finite_error(name)
        return array

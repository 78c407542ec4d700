"""Puts a checkpoint's weights on the device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from berth.errors import InputError
from berth.inference.executors.loader import WeightLoader
from berth.inference.executors.torch.linear import ACTIVATIONS, LinearMethod, UnquantizedMethod
from berth.models.layers import EmbeddingSpec, LinearSpec, NormSpec, ParameterSpec

Layer = Callable[[Tensor], Tensor]


class DeviceWeights:
    """Loads each spec's tensors in the activations' type, unless a method says otherwise."""

    def __init__(self, loader: WeightLoader, device: torch.device, dtype: torch.dtype) -> None:
        self._loader, self._device, self._dtype = loader, device, dtype
        self._matrices: dict[tuple[LinearSpec, int, torch.dtype | None], LinearMethod] = {}

    def load_matrix(
        self, spec: LinearSpec, expert: int = 0, dtype: torch.dtype | None = None
    ) -> LinearMethod:
        """Load a linear layer's weight. Two tied layers get the same tensor."""
        stored_spec = self._loader.resolve_tie(spec)
        key = stored_spec, expert, dtype
        if key not in self._matrices:
            weight = self._loader.read_weight(stored_spec, expert)
            self._matrices[key] = UnquantizedMethod(self._to_device(weight, spec.name, dtype))
        return self._matrices[key]

    def load_linear(
        self, spec: LinearSpec, expert: int = 0, dtype: torch.dtype | None = None
    ) -> Layer:
        weight, bias = self.load_matrix(spec, expert, dtype), self._load_bias(spec, expert, dtype)
        activate = ACTIVATIONS[spec.activation]
        return lambda x: activate(weight.apply(x, bias))

    def load_linear_per_head(self, spec: LinearSpec) -> Layer:
        heads, activate = range(spec.num_experts), ACTIVATIONS[spec.activation]
        matrices = [self._to_device(self._loader.read_weight(spec, i), spec.name) for i in heads]
        weight = torch.stack(matrices).mT  # [heads, in_features, out_features]
        biases = [bias for i in heads if (bias := self._load_bias(spec, i)) is not None]
        bias = torch.stack(biases)[:, None] if biases else None

        def linear_per_head(x: Tensor) -> Tensor:
            inputs = x.unflatten(1, (spec.num_experts, spec.in_features)).transpose(0, 1)
            outputs = inputs.bmm(weight) if bias is None else bias.baddbmm(inputs, weight)
            return activate(outputs).transpose(0, 1).contiguous().flatten(1)

        return linear_per_head

    def load_norm(self, spec: NormSpec) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._loader.read_norm(spec)
        return (
            self._to_device(weight, spec.name),
            None if bias is None else self._to_device(bias, spec.name),
        )

    def load_embeddings(self, spec: EmbeddingSpec) -> Tensor:
        return self._to_device(self._loader.read_embeddings(spec), spec.name)

    def load_parameter(self, spec: ParameterSpec, dtype: torch.dtype = torch.float32) -> Tensor:
        """Load a small tensor, by default in float32."""
        return self._to_device(self._loader.read_parameter(spec), spec.name, dtype)

    def _load_bias(
        self, spec: LinearSpec, expert: int, dtype: torch.dtype | None = None
    ) -> Tensor | None:
        bias = self._loader.read_bias(spec, expert)
        return None if bias is None else self._to_device(bias, spec.name, dtype)

    def _to_device(
        self, array: NDArray[Any], name: str, dtype: torch.dtype | None = None
    ) -> Tensor:
        if array.dtype.name == "bfloat16":  # PyTorch does not recognize NumPy's bfloat16
            stored = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            stored = torch.from_numpy(array.astype(np.float32) if array.itemsize > 4 else array)
        tensor = stored.to(self._device, dtype or self._dtype)
        if all(extreme.isfinite() for extreme in tensor.aminmax()):
            return tensor
        if not stored.isfinite().all():
            raise self._loader.non_finite_error(name)
        raise InputError(
            f"The weights of {name} overflow float16. Use --precision bfloat16 or float32.",
            code="precision_overflow",
        )

"""Linear layers in PyTorch, with one `LinearMethod` for each way of storing their weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import Tensor
from torch.nn import functional

from berth.models.layers import Activation


class LinearMethod(Protocol):
    """A weight matrix on the device, in some format, and the two ways of using it."""

    def apply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Compute `x @ weight.T + bias`."""

    def embed(self, input_ids: Tensor) -> Tensor:
        """Return the weight's row for each token."""


@dataclass(frozen=True)
class UnquantizedMethod:
    """Weights in the same floating-point type as the activations."""

    weight: Tensor  # [out_features, in_features]

    def apply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, self.weight, bias)

    def embed(self, input_ids: Tensor) -> Tensor:
        return self.weight.index_select(0, input_ids)


def _apply_gate(function: Callable[[Tensor], Tensor], gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return function(gate).mul_(up)


def _swiglu_oai(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    gate = gate.clamp(max=7)
    return (1.702 * gate).sigmoid_().mul_(gate).mul_(up.clamp(-7, 7).add_(1))


_gelu_tanh = partial(functional.gelu, approximate="tanh")
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: _gelu_tanh,
    Activation.SILU: functional.silu,
    Activation.SIGMOID: Tensor.sigmoid,
    Activation.RELU_SQUARED: lambda x: x.relu().square_(),
    Activation.SILU_AND_MUL: partial(_apply_gate, functional.silu),
    Activation.GELU_TANH_AND_MUL: partial(_apply_gate, _gelu_tanh),
    Activation.SWIGLU_OAI: _swiglu_oai,
}

"""Specs of the layers that keep a state of fixed size for each sequence, in place of a KV cache.

A sequence's states begin as zeros, and are always float32.
"""

import math
from dataclasses import dataclass
from typing import TypeAlias

from berth.models.layers import Activation, ParameterSpec

# The rows that give each head's decay and step are few, and their error compounds over the tokens.
DECAY_MIN_BITS = 8


@dataclass(frozen=True, eq=False)
class CausalConvSpec:
    """A depthwise convolution over time. Its state is the last `kernel_size - 1` inputs."""

    name: str
    num_channels: int
    kernel_size: int
    bias: bool = False
    activation: Activation = Activation.NONE

    @property
    def weight_spec(self) -> ParameterSpec:
        return ParameterSpec(f"{self.name}.weight", (self.num_channels, 1, self.kernel_size))

    @property
    def bias_spec(self) -> ParameterSpec | None:
        return ParameterSpec(f"{self.name}.bias", (self.num_channels,)) if self.bias else None

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.kernel_size - 1, self.num_channels


@dataclass(frozen=True, eq=False)
class DeltaRuleSpec:
    """The recurrence of Gated DeltaNet. Consecutive value heads share a query and key head.

    `q` and `k` are first divided by `sqrt(their sum of squares + 1e-6)`, and `q` also by
    `sqrt(key_size)`. Each value head then updates its state `S`, of [key_size, value_size]:

        S = S * exp(-exp(a_log) * softplus(a + dt_bias))
        S = S + outer(k, (v - k @ S) * sigmoid(b))
        output = q @ S
    """

    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    a_log: ParameterSpec  # one value for each value head, as in `dt_bias`
    dt_bias: ParameterSpec

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.num_value_heads, self.key_size, self.value_size


@dataclass(frozen=True, eq=False)
class SelectiveScanSpec:
    """The recurrence of Mamba-2. Consecutive heads form a group, which shares `b` and `c`.

    Each head updates its state `S`, of [state_size, head_size]:

        step = clamp(softplus(dt + dt_bias), *dt_limits)
        S = S * exp(-exp(a_log) * step) + outer(b, x * step)
        output = c @ S + d * x
    """

    num_heads: int
    num_groups: int
    head_size: int
    state_size: int
    a_log: ParameterSpec  # one value for each head, as in `dt_bias` and `d`
    dt_bias: ParameterSpec
    d: ParameterSpec
    dt_limits: tuple[float, float] = (0, math.inf)

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.num_heads, self.state_size, self.head_size


RecurrentSpec: TypeAlias = CausalConvSpec | DeltaRuleSpec | SelectiveScanSpec

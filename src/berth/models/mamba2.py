"""The Mamba-2 mixer, which Granite 4 and Nemotron-H share."""

import math
from dataclasses import replace
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from berth.models.decoder_config import DecoderConfig
from berth.models.layers import Activation, FusedRows, LinearSpec, NormSpec, ParameterSpec
from berth.models.operations import Operations, Tensor
from berth.models.recurrent import DECAY_MIN_BITS, CausalConvSpec, SelectiveScanSpec


def _unwrap_float(value: object) -> object:
    """Read `{"__float__": "Infinity"}`, which transformers 5 writes to keep its JSON standard."""
    return value.get("__float__", value) if isinstance(value, dict) else value


_Limit = Annotated[float, Field(ge=0, allow_inf_nan=True), BeforeValidator(_unwrap_float)]
# JSON tools that lack infinity, such as JavaScript's, rewrite it as null.
TimeStepLimit = tuple[_Limit, _Limit | None]


class Mamba2Config(DecoderConfig):
    """The mixer's keys, with Granite's names and defaults.

    Only `time_step_limit` clamps a step. `time_step_min`, `_max` and `_floor` say how `dt_bias` was
    initialized, and trained models take steps far below them.
    """

    mamba_n_heads: PositiveInt = 128
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_d_conv: PositiveInt = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: TimeStepLimit | None = None

    @model_validator(mode="after")
    def _check_mixer(self) -> Self:
        if self.mamba_n_heads % self.mamba_n_groups:
            heads, groups = self.mamba_n_heads, self.mamba_n_groups
            raise ValueError(f"the {heads} Mamba heads should be a multiple of the {groups} groups")
        low, high = self.dt_limits
        if low > high or math.isinf(low):
            raise ValueError("time_step_limit should be a finite minimum, and then a maximum")
        return self

    @property
    def dt_limits(self) -> tuple[float, float]:
        low, high = self.time_step_limit or (0, None)
        return low, math.inf if high is None else high

    def layer_sliding_window(self, index: int) -> None:
        """The attention layers between these mixers see every position."""


class Mamba2Mixer:
    """A convolution and a selective scan, and then a gate and an RMSNorm over each group."""

    def __init__(self, config: Mamba2Config, prefix: str, head_size: int) -> None:
        heads, groups, state = config.mamba_n_heads, config.mamba_n_groups, config.mamba_d_state
        hidden_size, inner_size = config.hidden_size, heads * head_size
        self.conv_widths = [inner_size, groups * state, groups * state]  # x, B and C
        self.in_widths = [inner_size, sum(self.conv_widths)]  # the gate, and those three
        bias, in_proj = config.mamba_proj_bias, f"{prefix}.in_proj"
        all_rows = range(sum(self.in_widths) + heads)  # dt's rows come last

        def declare(part: str, rows: range) -> LinearSpec:
            name = f"{in_proj}.{part}"
            fused = {name: FusedRows(in_proj, len(all_rows), rows)}
            return LinearSpec({name: len(rows)}, hidden_size, bias, fused=fused)

        self.in_proj = declare("zxbc", all_rows[:-heads])
        self.dt_proj = replace(declare("dt", all_rows[-heads:]), min_bits=DECAY_MIN_BITS)
        self.conv = CausalConvSpec(
            f"{prefix}.conv1d",
            sum(self.conv_widths),
            config.mamba_d_conv,
            bias=config.mamba_conv_bias,
            activation=Activation.SILU,
        )
        a_log, dt_bias, d = (
            ParameterSpec(f"{prefix}.{name}", (heads,)) for name in ("A_log", "dt_bias", "D")
        )
        self.scan = SelectiveScanSpec(
            heads, groups, head_size, state, a_log, dt_bias, d, config.dt_limits
        )
        # Every group has weights of its own, which a norm can apply only if there is one group.
        name, eps = f"{prefix}.norm", config.rms_norm_eps
        self.norm = NormSpec(name, inner_size // groups, eps, has_weight=groups == 1)
        self.norm_weight = ParameterSpec(f"{name}.weight", (inner_size,)) if groups > 1 else None
        self.o_proj = LinearSpec({f"{prefix}.out_proj": hidden_size}, inner_size, bias)

    def forward(self, ops: Operations, x: Tensor) -> Tensor:
        gate, conv_input = ops.split(ops.linear(x, self.in_proj), self.in_widths)
        dt = ops.linear(x, self.dt_proj)
        x, b, c = ops.split(ops.causal_conv1d(conv_input, self.conv), self.conv_widths)
        scanned = ops.selective_scan(self.scan, x, b, c, dt)
        normed = ops.norm(ops.multiply(scanned, gate, Activation.SILU), self.norm)
        return ops.scale(normed, self.norm_weight) if self.norm_weight else normed

"""Rotary position embeddings (RoPE), and the schemes that scale them to a longer context."""

import math
from ctypes import c_float
from dataclasses import dataclass

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")


class RopeConfig(BaseModel):
    """The `rope_parameters` section of `config.json`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    rope_type: str = Field(default="default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: float = Field(default=10000, gt=1)
    partial_rotary_factor: PositiveFloat = 1
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    # Llama 3
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    # YaRN
    attention_factor: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True
    llama_4_scaling_beta: float = 0  # for `RopeSpec.position_scale`, in the families that have it
    # LongRoPE
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()

    @property
    def rotary_fraction(self) -> float:
        """The leading part of a head that is paired up. Proportional RoPE pairs up all of it."""
        is_whole = self.rope_type == "proportional" and self.partial_rotary_factor < 1
        return 1 if is_whole else self.partial_rotary_factor


@dataclass(frozen=True)
class RopeSpec:
    """A layer's rotary embedding. Layers with equal specs share their cosines and sines.

    Attributes:
        position_scale: For queries that grow with their position. With `(beta, length)`, the
            cosines and sines are multiplied by `1 + beta * log(1 + position // length)`.
    """

    config: RopeConfig
    head_size: int
    rotary_size: int  # how many of a head's leading dimensions are rotated
    max_position_embeddings: int
    position_scale: tuple[float, int] = (0, 1)

    def compute_frequencies(self, max_model_len: int) -> tuple[list[float], float]:
        """Return each pair's radians per position, and a scale for the cosines and sines."""
        rope, size = self.config, self.rotary_size
        # Round where training rounded: an error of one ulp here is multiplied by the position.
        unscaled = [1 / _float32(rope.rope_theta ** _float32(i / size)) for i in range(0, size, 2)]
        trained_len = rope.original_max_position_embeddings or self.max_position_embeddings
        factor = rope.factor or self.max_position_embeddings / trained_len

        # A pair's blend runs from 0 (its frequency is kept) to 1 (it is divided by `factor`).
        scale = 1.0
        match rope.rope_type:
            case "default" | "dynamic":  # dynamic scaling begins only beyond the stated context
                return unscaled, scale
            case "longrope":
                # Cached keys cannot change midway, so max_model_len decides for every request.
                divisors = rope.long_factor if max_model_len > trained_len else rope.short_factor
                scale = (1 + math.log(max(factor, 1)) / math.log(max(trained_len, 2))) ** 0.5
                pairs = zip(unscaled, divisors, strict=True)
                scaled = [1 / _float32(_float32(divisor) / f) for f, divisor in pairs]
                return scaled, rope.attention_factor or scale
            case "proportional":  # only the fastest pairs turn
                num_turning = int(rope.partial_rotary_factor * size // 2)
                turning = [f / (rope.factor or 1) for f in unscaled[:num_turning]]
                return turning + [0] * (len(unscaled) - num_turning), scale
            case "linear":
                blends = [1.0] * len(unscaled)
            case "llama3":
                low, high = rope.low_freq_factor, rope.high_freq_factor
                blends = [1 - _ramp(trained_len * f / math.tau, low, high) for f in unscaled]
            case "yarn":
                low, high = _yarn_correction_range(rope, size, trained_len)
                blends = [_ramp(pair, low, high) for pair in range(len(unscaled))]
                scale = rope.attention_factor or _yarn_scale(rope, factor)
            case other:
                raise ValueError(f"The rope_type {other!r} is not supported.")
        pairs = zip(unscaled, blends, strict=True)
        return [f * (1 - blend + blend / factor) for f, blend in pairs], scale


def _yarn_correction_range(rope: RopeConfig, size: int, trained_len: int) -> tuple[float, float]:
    """Find the pairs that make beta_fast and beta_slow rotations over the trained context."""
    low, high = (
        size / 2 * math.log(trained_len / (rotations * math.tau), rope.rope_theta)
        for rotations in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, size - 1)


def _yarn_scale(rope: RopeConfig, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth


def _ramp(value: float, low: float, high: float) -> float:
    """Rise linearly from 0 at `low` to 1 at `high`."""
    return min(max((value - low) / (high - low or 0.001), 0), 1)


def _float32(value: float) -> float:
    return c_float(value).value

"""Rotary frequencies, plain or stretched for a longer context."""

import math
from ctypes import c_float

from berth.checkpoints.config import ModelConfig, RopeConfig


def rotary_frequencies(config: ModelConfig, rope: RopeConfig) -> tuple[list[float], float]:
    """Radians per position for each pair in a head, and a scale for the cosines and sines."""
    size = config.rotary_size
    # Rounded where training rounded: an ulp here is multiplied by the position.
    plain = [1 / _single(rope.rope_theta ** _single(pair / size)) for pair in range(0, size, 2)]
    trained = rope.original_max_position_embeddings or config.max_position_embeddings
    factor = rope.factor or config.max_position_embeddings / trained

    # Each scheme says how far to slow each pair: from 0 (not at all) to 1 (by the whole factor).
    scale = 1.0
    match rope.rope_type:
        case "default" | "dynamic":  # dynamic scaling begins only past the stated context
            return plain, scale
        case "longrope":  # cached keys cannot change halfway, so the context decides for all
            factors = rope.long_factor if config.served_context > trained else rope.short_factor
            scale = (1 + math.log(max(factor, 1)) / math.log(max(trained, 2))) ** 0.5
            slowed = [1 / _single(_single(by) / f) for f, by in zip(plain, factors, strict=True)]
            return slowed, rope.attention_factor or scale
        case "linear":
            slowing = [1.0] * len(plain)
        case "llama3":
            turns = [trained * frequency / math.tau for frequency in plain]
            slowing = [1 - _ramp(n, rope.low_freq_factor, rope.high_freq_factor) for n in turns]
        case "yarn":
            low, high = _yarn_pairs(rope, size, trained)
            slowing = [_ramp(pair, low, high) for pair in range(len(plain))]
            scale = rope.attention_factor or _yarn_scale(rope, factor)
        case other:
            raise ValueError(f"unknown rope type {other!r}")
    return [f * (1 - slow + slow / factor) for f, slow in zip(plain, slowing, strict=True)], scale


def _yarn_pairs(rope: RopeConfig, size: int, trained: int) -> tuple[float, float]:
    """The pairs that make beta_fast and beta_slow turns over the trained context."""
    low, high = (
        size / 2 * math.log(trained / (turns * math.tau), rope.rope_theta)
        for turns in (rope.beta_fast, rope.beta_slow)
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
    return min(max((value - low) / (high - low or 0.001), 0), 1)


def _single(value: float) -> float:
    return c_float(value).value

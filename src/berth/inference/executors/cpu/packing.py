"""Weights and caches in the layouts that the kernels read (see csrc/kernels.h)."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.memory import WeightArena, sparse_array
from berth.settings.runtime import Precision

GROUP = 64  # inputs that share an int8 scale
_STRIPS_AT_ONCE = 16  # bounds the float32 copy made while packing


class Activation(IntEnum):
    PLAIN = 0
    GATED = 1
    GELU = 2


@dataclass(frozen=True)
class PackedMatrix:
    data: NDArray[Any]
    bias: NDArray[np.float32] | None
    outputs: int
    inputs: int
    activation: Activation = Activation.PLAIN


def pack(
    weights: NDArray[Any], precision: Precision, arena: WeightArena, group: int = GROUP
) -> NDArray[Any]:
    """Packs [outputs, inputs] of any float type. Raises FloatingPointError for NaN or infinity."""
    outputs, inputs = weights.shape
    strip = _kernels.STRIP
    per_column = group + 2 if precision == "int8" else group
    packed = arena.array((-(-outputs // strip), -(-inputs // group), per_column * strip), precision)
    for first in range(0, len(packed), _STRIPS_AT_ONCE):
        last = first + _STRIPS_AT_ONCE
        _kernels.pack(packed[first:last], weights[first * strip : last * strip].astype(np.float32))
    return packed


def pad_bias(bias: NDArray[Any]) -> NDArray[np.float32]:
    return _pad(bias.astype(np.float32), _kernels.STRIP)


def interleave(gate: NDArray[Any], up: NDArray[Any]) -> NDArray[Any]:
    """Half a strip of `gate`'s rows, then the same rows of `up`, and so on."""
    half, rest = _kernels.STRIP // 2, gate.shape[1:]
    halves = [_pad(rows, half).reshape(-1, half, *rest) for rows in (gate, up)]
    return np.concatenate(halves, axis=1).reshape(-1, *rest)


def new_cache(heads: int, head_size: int, blocks: int, precision: Precision) -> NDArray[Any]:
    padded_head = head_size + -head_size % _kernels.HEAD_ALIGN
    shape = (heads, blocks, 2, _kernels.BLOCK_TOKENS * padded_head)
    return sparse_array(shape, np.float16 if precision == "int8" else np.float32)


def _pad(rows: NDArray[Any], multiple: int) -> NDArray[Any]:
    if missing := -len(rows) % multiple:
        return np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])
    return rows

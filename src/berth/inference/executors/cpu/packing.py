"""Weights and caches in the layouts that the kernels read (see csrc/kernels.h)."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from berth.config.settings import Precision
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.memory import sparse_array

GROUPS = {"float32": 64, "int8": 64, "int4": 32}  # inputs that share a scale
DTYPES = {"float32": np.float32, "int8": np.int8, "int4": np.uint8}
_STRIPS_AT_ONCE = 16  # bounds the float32 copy made while packing


class Activation(IntEnum):
    PLAIN = 0
    GATED = 1
    GELU = 2
    GATED_GELU = 3


@dataclass(frozen=True)
class PackedMatrix:
    data: NDArray[Any]
    bias: NDArray[np.float32] | None
    outputs: int
    inputs: int
    activation: Activation = Activation.PLAIN


def packed_shape(
    outputs: int, inputs: int, precision: Precision, group: int = 0
) -> tuple[int, int, int]:
    group = group or GROUPS[precision]
    per_column = {"float32": group, "int8": group + 2, "int4": group // 2 + 2}[precision]
    return -(-outputs // _kernels.STRIP), -(-inputs // group), per_column * _kernels.STRIP


def packed_pieces(
    weights: NDArray[Any], precision: Precision, group: int = 0
) -> Iterator[NDArray[Any]]:
    """Of [outputs, inputs] in any float type. Raises FloatingPointError for NaN or infinity."""
    at_once = _STRIPS_AT_ONCE * _kernels.STRIP
    for first in range(0, len(weights), at_once):
        rows = weights[first : first + at_once].astype(np.float32)
        piece = np.empty(
            packed_shape(len(rows), rows.shape[1], precision, group), DTYPES[precision]
        )
        _kernels.pack(piece, rows)
        yield piece


def interleaved_rows(outputs: int) -> int:
    return 2 * (outputs + -outputs % (_kernels.STRIP // 2))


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
    return sparse_array(shape, np.float32 if precision == "float32" else np.float16)


def _pad(rows: NDArray[Any], multiple: int) -> NDArray[Any]:
    if missing := -len(rows) % multiple:
        return np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])
    return rows

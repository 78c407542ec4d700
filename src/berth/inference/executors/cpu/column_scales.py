"""Chooses the scale of each input column of an int8 or int4 matrix, from the weights alone.

Training tends to give small weights to the inputs that are large. Rounding makes an error of the
same size in every weight of a group, so those inputs would cause most of the output's error.
Dividing each column of the weights by its size, and multiplying its input by it, evens that out.
The sizes are found as in SINQ (arXiv 2509.22944).
"""

import hashlib
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_MIN_ROWS = 64  # With fewer, chance decides too much of a column's size.
_BALANCING_ROUNDS = 4
_MIN_SIZE = 1 / 64  # of a typical column's
_MAX_GROWTH = 16  # of any part's column, over that part's own choice


@cache
def make_uniform_scales(width: int) -> Floats:
    """Return scales of one size, with signs that look random and are the same everywhere.

    Without the signs, the rotation would gather a constant row into one large value. The size makes
    the rotation of 64 inputs orthonormal.
    """
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128().digest(-(-width // 8)), np.uint8))
    scales = np.where(bits[:width], np.float32(1 / 8), np.float32(-1 / 8))
    scales.flags.writeable = False
    return scales


def choose_column_scales(parts: Iterable[Floats], padded_width: int) -> Floats:
    """Choose the scales for modules that share their input, given some rows of each.

    An input is taken to be large if any of the modules gives it small weights. In attention that is
    usually V, whose errors matter most, while Q and K make use of the large inputs.
    """
    scales = make_uniform_scales(padded_width).copy()
    if sizes := [_measure_columns(rows) for rows in parts if len(rows) >= _MIN_ROWS]:
        chosen = np.maximum(np.min(sizes, axis=0), np.max(sizes, axis=0) / _MAX_GROWTH)
        scales[: len(chosen)] *= chosen
    return scales


def _measure_columns(rows: Floats) -> Floats:
    """Return the columns' relative sizes, once every row has been brought to the same size."""
    column_squares: NDArray[Any] = np.ones(rows.shape[1], np.float32)
    with np.errstate(all="ignore"):
        squares = np.square(rows)
        for _ in range(_BALANCING_ROUNDS):
            row_squares = squares @ (1 / column_squares)
            column_squares = (1 / (row_squares + 1e-30)) @ squares
            column_squares = np.maximum(column_squares / column_squares.mean(), _MIN_SIZE**2)
    # The result is NaN if all weights are zero, or if one is not finite, which packing reports.
    sizes: Floats = np.sqrt(np.nan_to_num(column_squares, nan=1))
    return sizes

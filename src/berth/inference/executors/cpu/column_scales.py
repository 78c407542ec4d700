"""Chooses the scale of each input column of an int8 or int4 matrix, from the weights alone."""

import hashlib
from functools import cache

import numpy as np
from numpy.typing import NDArray


@cache
def make_uniform_scales(width: int) -> NDArray[np.float32]:
    """Return scales of one size, with signs that look random and are the same everywhere.

    Without the signs, the rotation would gather a constant row into one large value. The size makes
    the rotation of 64 inputs orthonormal.
    """
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128().digest(-(-width // 8)), np.uint8))
    scales = np.where(bits[:width], np.float32(1 / 8), np.float32(-1 / 8))
    scales.flags.writeable = False
    return scales

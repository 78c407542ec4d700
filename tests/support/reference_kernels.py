"""Slow, plain NumPy versions of the kernels, in float64."""

import math

import numpy as np


def round_weights(weights, group):
    """As int8 packing rounds them: a bfloat16 scale, rounded up, for each group of a row."""
    rounded = np.zeros(weights.shape)
    for first in range(0, weights.shape[1], group):
        part = weights[:, first : first + group]
        scale = np.maximum(np.abs(part).max(1, keepdims=True) / np.float32(127), np.float32(1e-30))
        scale = ((scale.view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)
        rounded[:, first : first + group] = np.rint(part / scale) * scale
    return rounded


def unpack_nibbles(packed, outputs, inputs):
    """int4's layout, read back as [outputs, inputs]."""
    strips, groups, _ = packed.shape
    words = packed.view(np.uint16)
    grids = words[..., -32:, None].astype(int)
    scales, zeros = 2.0 ** ((grids >> 11) - 24) * (1 + (grids >> 6 & 31) / 32), (grids & 63) / 4
    pairs = words[..., :-32].reshape(strips, groups, -1, 1, 32, 2)
    levels = pairs >> np.uint16([0, 4, 8, 12])[:, None, None] & 15
    levels = levels.transpose(0, 1, 4, 2, 3, 5).reshape(strips, groups, 32, -1)
    values = (levels - zeros) * scales
    return values.transpose(0, 2, 1, 3).reshape(strips * 32, -1)[:outputs, :inputs].astype(float)


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def gelu(x):
    return x * np.vectorize(math.erfc)(-x.astype(float) / math.sqrt(2)) / 2


def rms_norm(x, weight, epsilon):
    runs = x.reshape(len(x), -1, len(weight)).astype(float)
    return (runs / np.sqrt((runs**2).mean(-1, keepdims=True) + epsilon) * weight).reshape(x.shape)


def rotate(x, positions, frequencies, scale):
    heads = x.reshape(len(x), -1, 2, len(frequencies))
    angles = (positions.astype(np.float32)[:, None, None] * frequencies).astype(float)
    turned = (heads[:, :, 0] + 1j * heads[:, :, 1]) * scale * np.exp(1j * angles)
    return np.stack([turned.real, turned.imag], axis=2).reshape(x.shape)


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attend(query, keys, values):
    """`query` is [heads, size]; `keys` and `values` are [positions, kv heads, size]."""
    sharing = len(query) // keys.shape[1]
    keys, values = (np.repeat(a.astype(float), sharing, axis=1) for a in (keys, values))
    weights = softmax(np.einsum("hd,phd->hp", query, keys) / np.sqrt(query.shape[1]))
    return np.einsum("hp,phd->hd", weights, values)

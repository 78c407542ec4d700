"""Slow and simple NumPy versions of the C kernels, in float64."""

import math

import numpy as np


def rotation_matrix(width):
    """Return the Hadamard transform of csrc/weights.h, for a width that is a multiple of 32."""
    index = np.arange(width)
    shared_bits = (index[:, None] & index) % 64
    signs = (-1.0) ** sum(shared_bits >> bit & 1 for bit in range(6))
    return signs * (index[:, None] // 64 == index // 64)


def unpack_integers(matrix, bits):
    """Read int8 or int4 weights from the layout of csrc/weights.h, still scaled and rotated."""
    packed = matrix[0]
    panels, groups, _ = packed.shape
    headers = packed[..., :64].copy().view(np.uint16)[..., None].astype(int)
    planes = packed[..., 64:].reshape(panels, groups, -1, 1, 32, 4)
    if bits == 8:
        levels, zero_points = planes.view(np.int8), 0
        scales = 2.0 ** ((headers >> 7) - 127) * (1 + (headers & 127) / 128)
    else:
        levels, zero_points = planes >> np.uint8([0, 4])[:, None, None] & 15, (headers & 63) / 4
        scales = 2.0 ** ((headers >> 11) - 24) * (1 + (headers >> 6 & 31) / 32)
    levels = levels.transpose(0, 1, 4, 2, 3, 5).reshape(panels, groups, 32, -1)
    return ((levels - zero_points) * scales).transpose(0, 2, 1, 3).reshape(panels * 32, -1)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def silu(x):
    return x * sigmoid(x)


def tanh_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def gelu(x):
    return x * np.vectorize(math.erfc)(-x.astype(float) / math.sqrt(2)) / 2


def swiglu_oai(gate, up):
    gate = np.minimum(gate, 7)
    return gate * sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)


UNGATED = {
    "NONE": lambda x: x,
    "GELU": gelu,
    "GELU_TANH": tanh_gelu,
    "SILU": silu,
    "SIGMOID": sigmoid,
    "RELU_SQUARED": lambda x: np.maximum(x, 0) ** 2,
}
GATED = {
    "SILU_AND_MUL": lambda gate, up: silu(gate) * up,
    "GELU_TANH_AND_MUL": lambda gate, up: tanh_gelu(gate) * up,
    "SWIGLU_OAI": swiglu_oai,
}


def rms_norm(x, weight, eps):
    runs = x.reshape(len(x), -1, len(weight)).astype(float)
    return (runs / np.sqrt((runs**2).mean(-1, keepdims=True) + eps) * weight).reshape(x.shape)


def apply_rope(x, positions, frequencies, scale):
    heads = x.reshape(len(x), -1, 2, len(frequencies))
    angles = (positions.astype(np.float32)[:, None, None] * frequencies).astype(float)
    rotated = (heads[:, :, 0] + 1j * heads[:, :, 1]) * scale * np.exp(1j * angles)
    return np.stack([rotated.real, rotated.imag], axis=2).reshape(x.shape)


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(query, keys, values, sinks=None):
    """`query` is [heads, head size]. `keys` and `values` are [positions, KV heads, head size]."""
    queries_per_kv = len(query) // keys.shape[1]
    keys, values = (np.repeat(a.astype(float), queries_per_kv, axis=1) for a in (keys, values))
    scores = np.einsum("hd,phd->hp", query, keys) / np.sqrt(query.shape[1])
    sinks = np.full(len(query), -np.inf) if sinks is None else sinks
    weights = softmax(np.column_stack([scores, sinks]))[:, :-1]
    return np.einsum("hp,phd->hd", weights, values)


def encoder_attention(queries, keys, values):
    return np.stack([attention(query, keys, values) for query in queries])

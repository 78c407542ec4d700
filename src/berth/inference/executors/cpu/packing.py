"""Weights in the layouts that the kernels read. Headers in csrc/ describe them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from berth.checkpoints.ggml_blocks import read_ggml_tensor
from berth.checkpoints.schemes import GGML_SCHEMES, WeightScheme
from berth.checkpoints.tensors import ALL_ROWS, DenseTensor, Tensor
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.column_scales import make_uniform_scales
from berth.models.layers import Activation

# `NumberType` in csrc/weights.h.
_NUMBER_TYPES = (
    "uint4",
    "uint5",
    "uint6",
    "int8",
    "float8_e4m3fn",
    "float16",
    "bfloat16",
    "float32",
    "qparam",
    None,
)

# `Activation` in csrc/kernels.h has the same members, in the same order.
KERNEL_ACTIVATIONS = {activation: index for index, activation in enumerate(Activation)}


class LinearMethod(ABC):
    """A format for a linear layer's weights. Its `repr` identifies it in the weight cache."""

    @property
    @abstractmethod
    def group(self) -> tuple[int, float]:
        """The consecutive inputs that share a scale, and their bytes for one output."""

    def packed_shape(self, out_features: int, in_features: int) -> tuple[int, int, int]:
        """Return the number of panels, the groups in a panel, and the bytes in a group."""
        group_size, group_bytes = self.group
        num_panels = -(-out_features // _kernels.PANEL_WIDTH)
        return num_panels, -(-in_features // group_size), round(_kernels.PANEL_WIDTH * group_bytes)

    @abstractmethod
    def pack(self, weight: Tensor, rows: slice) -> NDArray[np.uint8]:
        """Pack rows of a matrix. Raises FloatingPointError if a weight is NaN or infinite."""

    @abstractmethod
    def as_matrix(self, packed: NDArray[np.uint8]) -> "_kernels.Matrix":
        """Return packed weights in the form from which the kernels recognize their format."""


class ConvertedMethod(LinearMethod):
    """One of Berth's own formats, which it converts any weights to."""

    bits: int

    def pack(self, weight: Tensor, rows: slice) -> NDArray[np.uint8]:
        values = np.ascontiguousarray(weight.values(rows), np.float32)
        packed = np.empty(self.packed_shape(*values.shape), np.uint8)
        _kernels.pack(self.as_matrix(packed), values)
        return packed


@dataclass(frozen=True)
class FloatMethod(ConvertedMethod):
    """Plain float32. A group is only a run of products that are summed together."""

    bits: int = 32
    group_size: int = 64

    @property
    def group(self) -> tuple[int, float]:
        return self.group_size, 4 * self.group_size

    def as_matrix(self, packed: NDArray[np.uint8]) -> NDArray[Any]:
        return packed.view(np.float32)


@dataclass(frozen=True)
class IntegerMethod(ConvertedMethod):
    """Berth's int8 or int4. The inputs are scaled and rotated, as csrc/weights.h describes.

    Attributes:
        column_scales: A layer's own, for each padded input. By default they are all of one size.
    """

    bits: int
    code_type: str
    scale_type: str
    group_size: int
    column_scales: NDArray[np.float32] | None = field(default=None, repr=False, compare=False)

    @property
    def group(self) -> tuple[int, float]:
        return self.group_size, self.group_size * self.bits / 8 + 2

    def as_matrix(self, packed: NDArray[np.uint8]) -> "_kernels.Matrix":
        code_type, scale_type = map(_NUMBER_TYPES.index, (self.code_type, self.scale_type))
        scales = self.column_scales
        if scales is None:
            scales = make_uniform_scales(packed.shape[1] * self.group_size)
        return packed, (code_type, scale_type, self.group_size, 0, 0, False, False, b""), scales


@dataclass(frozen=True)
class StoredMethod(LinearMethod):
    """The checkpoint's own codes and scales, which are only put in another order."""

    scheme: WeightScheme

    @property
    def group(self) -> tuple[int, float]:
        return self.scheme.group_size, self.scheme.group_size * self.scheme.bits_per_weight / 8

    def pack(self, weight: Tensor, rows: slice) -> NDArray[np.uint8]:
        scheme, terms = self.scheme, weight.terms(rows)
        floats = [terms.scales, terms.offsets, terms.codes if "float" in scheme.code_type else None]
        if not all(x is None or np.isfinite(x.astype(np.float32)).all() for x in floats):
            raise FloatingPointError
        packed = np.empty(self.packed_shape(*terms.codes.shape), np.uint8)
        num_rows, width = len(packed) * _kernels.PANEL_WIDTH, packed.shape[1] * scheme.group_size
        # The number of inputs that one value of each term covers.
        runs = (1, *[scheme.group_size] * 3, *[scheme.subgroup_size] * 2)
        padded = [
            None if term is None else _pad(term, num_rows, width // run).view(np.uint8)
            for term, run in zip(vars(terms).values(), runs, strict=True)
        ]
        _kernels.pack_stored(self.as_matrix(packed), width, padded)
        return packed

    def as_matrix(self, packed: NDArray[np.uint8]) -> "tuple[NDArray[Any], _kernels.Scheme]":
        scheme = self.scheme
        return packed, (
            _NUMBER_TYPES.index(scheme.code_type),
            _NUMBER_TYPES.index(scheme.scale_type),
            scheme.group_size,
            scheme.subgroup_size,
            scheme.zero_point,
            scheme.has_zero_points,
            scheme.has_offsets,
            np.array(scheme.levels, np.int8).tobytes(),
        )


LINEAR_METHODS: dict[str, ConvertedMethod] = {
    "int4": IntegerMethod(bits=4, code_type="uint4", scale_type="qparam", group_size=32),
    "int8": IntegerMethod(bits=8, code_type="int8", scale_type="bfloat16", group_size=64),
    "float32": FloatMethod(),
}


def choose_converted_method(precision: str, min_bits: int) -> LinearMethod:
    """Choose the format that `precision` names, or the smallest wider one that has `min_bits`."""
    bits = max(min_bits, LINEAR_METHODS[precision].bits)
    return next(method for method in LINEAR_METHODS.values() if method.bits >= bits)


def sample_layouts() -> bytes:
    """Pack a fixed matrix in each format, so that a cache can notice a change in the C code."""
    sample = DenseTensor(np.arange(-2500, 2500, dtype=np.float32).reshape(50, 100))
    packed = [method.pack(sample, ALL_ROWS) for method in LINEAR_METHODS.values()]
    # Bytes below 100 are finite in any float type.
    blocks = (np.arange(2 * 144 * 210) % 97).astype(np.uint8).reshape(2, -1)
    for name in ("F16", "Q4_K", "Q6_K"):
        packed.append(
            StoredMethod(GGML_SCHEMES[name]).pack(read_ggml_tensor(name, blocks), ALL_ROWS)
        )
    return b"".join(array.tobytes() for array in packed)


def pack_bias(*biases: NDArray[np.float32]) -> NDArray[np.float32]:
    """Pad the bias of each of a layer's matrices to whole panels, and join them."""
    return np.concatenate([np.pad(bias, (0, -len(bias) % _kernels.PANEL_WIDTH)) for bias in biases])


def _pad(array: NDArray[Any], num_rows: int, width: int) -> NDArray[Any]:
    """Return a contiguous copy of a matrix, with zeros added up to the given shape."""
    padded = np.zeros((num_rows, width), array.dtype)
    padded[: len(array), : array.shape[1]] = array
    return padded

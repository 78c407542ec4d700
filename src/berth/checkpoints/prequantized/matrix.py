"""Describes how a safetensors checkpoint stores one quantized matrix, whatever its method."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from berth.checkpoints.safetensors_files import TensorEntry
from berth.checkpoints.schemes import MXFP4, CodeType, ScaleType, WeightScheme
from berth.errors import InputError

WHOLE = 0  # A block of this size spans its whole axis.
MAX_EXPERTS = 4096
_MAX_BLOCK_SIZE = 256  # A scale that covers more inputs is repeated.
_UNSIGNED_TYPES: dict[int, CodeType] = {4: "uint4", 5: "uint5", 6: "uint6"}


def mismatch_error(entry: TensorEntry, problem: str) -> InputError:
    """Build the error for a tensor that contradicts the config or another tensor."""
    file = entry.path if entry.path.name else "the checkpoint"
    return InputError(
        f"{entry.name} in {file} {problem}. Download the model again, and check that its weights "
        "and config.json belong together.",
        code="tensor_mismatch",
    )


@dataclass(frozen=True)
class Encoding:
    """How a matrix's codes become weights: (code - zero point) * scale.

    Attributes:
        name: What the plan calls the type, such as `AWQ int4`.
        kind: Whether a code is an integer or a float (E4M3 or E2M1).
        block: The outputs and the inputs that share a scale and a zero point.
        scale_type: A type that holds the scales exactly.
        has_zero_points: Each block has its own zero point. Otherwise the codes are symmetric.
        is_permuted: A block's inputs need not be adjacent, and an index gives each one's block.
    """

    name: str
    kind: Literal["int", "float"]
    bits: int
    block: tuple[int, int]
    scale_type: ScaleType = "float16"
    has_zero_points: bool = False
    is_permuted: bool = False

    @property
    def title(self) -> str:
        return f"{self.name} with activation order" if self.is_permuted else self.name

    @cached_property
    def scheme(self) -> WeightScheme | None:
        """The scheme that holds these values exactly, or None if they must be widened."""
        block_size = math.gcd(self.block[1], _MAX_BLOCK_SIZE)
        if self.is_permuted or block_size % 32:
            return None
        if self.kind == "float":
            if self.bits == 8:
                return WeightScheme("float8_e4m3fn", self.scale_type, block_size)
            return MXFP4 if (block_size, self.scale_type) == (32, MXFP4.scale_type) else None
        code_type = _UNSIGNED_TYPES.get(max(self.bits, 4), "int8")
        has_midpoint = code_type != "int8" and not self.has_zero_points
        return WeightScheme(
            code_type,
            self.scale_type,
            block_size,
            zero_point=1 << self.bits - 1 if has_midpoint else 0,
            has_zero_points=self.has_zero_points,
        )


@dataclass(frozen=True)
class StoredArray:
    """A tensor that holds an array of [outputs, inputs], or of their blocks.

    Attributes:
        bits: The size of each unsigned field that is packed into the tensor's words, from the
            lowest bit up and with no gaps. It is 0 for a tensor of plain numbers.
        packed_axis: 0 if a word holds several outputs, and 1 if it holds several inputs.
        is_transposed: The tensor lists the inputs first.
        field_order: The position of each field of a word, if they are not in order.
        is_one_less: One was subtracted from each field before it was stored.
    """

    entry: TensorEntry
    bits: int = 0
    packed_axis: int = 1
    is_transposed: bool = False
    field_order: tuple[int, ...] = ()
    is_one_less: bool = False

    def stored_shape(self, shape: tuple[int, int]) -> tuple[int, ...]:
        """Return the shape of the tensor that holds an array of `shape`."""
        sizes = list(shape)
        if self.bits:
            sizes[self.packed_axis] = -(-shape[self.packed_axis] * self.bits // self.entry.bits)
        return tuple(reversed(sizes) if self.is_transposed else sizes)

    def check_shape(self, shape: tuple[int, int]) -> None:
        """Raise InputError unless it holds `shape`. Libraries differ on axes of size one."""
        expected, actual = self.stored_shape(shape), self.entry.shape
        if [size for size in expected if size != 1] != [size for size in actual if size != 1]:
            raise mismatch_error(self.entry, f"has the shape {list(actual)}, not {list(expected)}")


@dataclass
class StoredMatrix:
    """The tensors of one quantized matrix. Creating it checks that their shapes agree.

    Attributes:
        shape: [outputs, inputs]. With `exact_shape`, the inputs may include a word's padding.
        zero_points: These may be stored even for symmetric codes, and are then only checked.
        group_index: The block of each input.
        global_scale: A number that divides every scale.
        exact_shape: A tensor that holds the shape.
    """

    encoding: Encoding
    shape: tuple[int, int]
    codes: StoredArray
    scales: StoredArray
    zero_points: StoredArray | None = None
    group_index: StoredArray | None = None
    global_scale: StoredArray | None = None
    exact_shape: StoredArray | None = None

    def __post_init__(self) -> None:
        if self.grid[1] == 1:
            # The scheme's blocks then divide the row, so the executor pads it as little as it can.
            block = (self.encoding.block[0], 32 * count_blocks(self.shape[1], 32))
            self.encoding = replace(self.encoding, block=block, is_permuted=False)
        if self.encoding.is_permuted and not self.group_index:
            raise mismatch_error(self.codes.entry, "has reordered inputs, but no g_idx beside it")
        for array, shape in self._arrays:
            array.check_shape(shape)

    @property
    def grid(self) -> tuple[int, int]:
        """The number of blocks along each axis."""
        (outputs, inputs), (height, width) = self.shape, self.encoding.block
        return count_blocks(outputs, height), count_blocks(inputs, width)

    @property
    def stored_bytes(self) -> int:
        return sum(array.entry.size_bytes for array, _ in self._arrays)

    @property
    def _arrays(self) -> list[tuple[StoredArray, tuple[int, int]]]:
        """Each array that is present, with the shape that it should hold."""
        arrays = (
            (self.codes, self.shape),
            (self.scales, self.grid),
            (self.zero_points, self.grid),
            (self.group_index, (1, self.shape[1])),
            (self.global_scale, (1, 1)),
            (self.exact_shape, (1, 2)),
        )
        return [(array, shape) for array, shape in arrays if array]


def count_blocks(size: int, block_size: int) -> int:
    return 1 if block_size == WHOLE else -(-size // block_size)

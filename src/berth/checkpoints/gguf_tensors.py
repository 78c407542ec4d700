"""Reads a GGUF's tensors from disk, and undoes the converter's changes to them."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from berth.checkpoints.ggml_blocks import Bytes, read_ggml_tensor
from berth.checkpoints.gguf_header import GgufTensorInfo
from berth.checkpoints.gguf_translation import TensorSource
from berth.checkpoints.tensors import ALL_ROWS, DenseTensor, Tensor, WeightTerms
from berth.utils.files import damaged_file_error, unreadable_file_error


@cache
def can_decode(type_name: str) -> bool:
    """Whether the installed `gguf` package can turn a type into floats."""
    try:
        ggml_type = gguf.GGMLQuantizationType[type_name]
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[ggml_type][1], np.uint8), ggml_type)
    except (KeyError, NotImplementedError):
        return False
    return True


def open_tensor(path: Path, source: TensorSource, shape: tuple[int, ...]) -> Tensor:
    """Return a tensor as transformers has it. `shape` may differ by axes of size 1."""
    if len(source.shape) > 1:
        matrix = _MatrixOnDisk(path, source, source.shape)
        return matrix if shape == source.shape else DenseTensor(matrix.values().reshape(shape))
    # The biases of stacked experts are the rows of a matrix, of which only one is read.
    info, indices = source.info, _find_stored_rows(source, ALL_ROWS)
    width = info.shape[0]
    first, end = int(indices.min()) // width, int(indices.max()) // width + 1
    vector = read_ggml_tensor(info.type_name, _read_rows(path, info, first, end)).values()
    vector = vector.ravel()[indices - first * width]
    if source.added:
        vector = vector.astype(np.float32) - np.float32(source.added)
    if source.is_negated_exp:
        magnitude = np.where(vector == 0, 1e-300, -vector.astype(np.float64))
        with np.errstate(invalid="ignore"):  # A positive value gives NaN, which the loader reports.
            vector = np.log(magnitude).astype(np.float32)
    return DenseTensor(vector.reshape(shape))


@dataclass(frozen=True)
class _MatrixOnDisk:
    """A matrix whose rows are read when they are asked for.

    The file is not mapped, since its pages would count as resident memory. Each row is a whole
    number of blocks, so reordering the rows' bytes keeps every stored value.
    """

    path: Path
    source: TensorSource
    shape: tuple[int, ...]

    def terms(self, rows: slice = ALL_ROWS) -> WeightTerms:
        return self._read(rows).terms()

    def values(self, rows: slice = ALL_ROWS) -> NDArray[Any]:
        return self._read(rows).values()

    def _read(self, rows: slice) -> Tensor:
        info, indices = self.source.info, _find_stored_rows(self.source, rows)
        first, end = int(indices.min()), int(indices.max()) + 1
        data = _read_rows(self.path, info, first, end)
        is_in_order = np.array_equal(indices, np.arange(first, end))
        return read_ggml_tensor(info.type_name, data if is_in_order else data[indices - first])


def _find_stored_rows(source: TensorSource, rows: slice) -> NDArray[np.int_]:
    """Return where the GGUF tensor has each of these rows of transformers' tensor."""
    indices = np.arange(*rows.indices(source.shape[0]))
    if size := source.interleaved_head_size:
        head, row = np.divmod(indices, size)
        half, pair = np.divmod(row, size // 2)
        indices = head * size + 2 * pair + half
    return source.first_row + indices


def _read_rows(path: Path, info: GgufTensorInfo, first: int, end: int) -> Bytes:
    row_bytes = info.size_bytes // int(np.prod(info.shape[1:]))
    offset, size_bytes = info.offset + first * row_bytes, (end - first) * row_bytes
    try:
        data = np.fromfile(path, np.uint8, size_bytes, offset=offset)
    except OSError as error:
        raise unreadable_file_error(path, error) from error
    if len(data) < size_bytes:
        raise damaged_file_error(path, "it ends before its weights do")
    return data.reshape(-1, row_bytes)

"""The shards of a safetensors checkpoint, and the tensors that their headers list."""

import json
import math
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from berth.errors import InputError
from berth.utils.files import damaged_file_error, file_starts_with, read_json

if TYPE_CHECKING:
    from numpy.typing import NDArray

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
_NUMPY_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "I64": "int64",
    "I32": "int32",
    "I8": "int8",
    "U8": "uint8",
}
_LFS_POINTER = b"version https://git-lfs"
_MAX_HEADER_BYTES = 100_000_000  # The format sets this limit.


@dataclass(frozen=True)
class TensorEntry:
    """One tensor in a safetensors header. `path` is empty if the shard is not downloaded."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0  # of the first byte, from the start of the file
    path: Path = Path()

    @property
    def bits(self) -> int:
        return _count_bits(self.dtype)

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.bits // 8

    def select(self, index: int) -> "TensorEntry":
        """Return the tensor at one index of the first axis."""
        offset = self.offset + index * (self.size_bytes // self.shape[0])
        return replace(self, shape=self.shape[1:], offset=offset)


@lru_cache(maxsize=64)  # A mixture of experts may have a hundred thousand tensors.
def _count_bits(dtype: str) -> int:
    bits = re.search("[0-9]{1,2}", dtype)
    return int(bits[0]) if bits else 8


def list_shards(folder: Path) -> list[str]:
    """Return the file names of the shards that a checkpoint should have."""
    index = folder / INDEX_FILE
    if (folder / SINGLE_FILE).exists() or not index.exists():
        return [SINGLE_FILE]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise damaged_file_error(index, "it has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise damaged_file_error(index, f"{name!r} is not the name of a file beside it")
    return sorted(set(weight_map.values()))


def list_tensors(folder: Path) -> dict[str, TensorEntry]:
    """Read the header of every shard. The library checks each against the length of its file."""
    tensors: dict[str, TensorEntry] = {}
    for path in (folder / shard for shard in list_shards(folder)):
        if not path.is_file():
            raise InputError(
                f"{path} is missing. Berth needs all of a model's weights, as safetensors; "
                "transformers' save_pretrained converts .bin files.",
                code="weights_missing",
            )
        try:
            with safe_open(path, framework="numpy"), path.open("rb") as file:
                header = parse_header(file, path.stat().st_size)
        except (SafetensorError, OSError, ValueError) as error:
            reject_lfs_pointer(path)
            raise damaged_file_error(path, error) from error
        tensors |= {name: replace(entry, path=path) for name, entry in header.items()}
    return tensors


def read_array(entry: TensorEntry) -> "NDArray[Any]":
    """Read a tensor. The library cannot give NumPy an 8-bit float, or one of stacked experts."""
    import ml_dtypes  # noqa: F401 (it gives NumPy the narrow floats)
    import numpy as np

    # The tensor is copied, since a lasting mapping of the file counts as resident memory.
    try:
        data = np.fromfile(entry.path, np.uint8, entry.size_bytes, offset=entry.offset)
        return data.view(_NUMPY_DTYPES[entry.dtype]).reshape(entry.shape)
    except (OSError, ValueError) as error:
        raise damaged_file_error(entry.path, f"{entry.name} cannot be read") from error


def read_rows(entry: TensorEntry, rows: slice) -> "NDArray[Any]":
    """Read a slice of a tensor's first axis. A scalar is read whole."""
    if not entry.shape or not entry.size_bytes:
        return read_array(entry)
    start, stop, step = rows.indices(entry.shape[0])
    return read_array(replace(entry.select(start), shape=(stop - start, *entry.shape[1:])))[::step]


def parse_header(file: IO[bytes], file_bytes: int) -> dict[str, TensorEntry]:
    """Read the header of a shard, which may still be on the hub. Raise ValueError if it is invalid.

    huggingface_hub's `parse_safetensors_file_metadata` cannot replace this: it accepts negative
    and impossible shapes, and it loads the whole shard from a mirror that ignores `Range`.
    """
    length = int.from_bytes(file.read(8), "little")
    if not 0 < length <= min(file_bytes - 8, _MAX_HEADER_BYTES):
        raise ValueError(f"its header claims {length} bytes")
    try:
        tensors = {
            name: TensorEntry(
                name,
                str(entry["dtype"]),
                tuple(map(int, entry["shape"])),
                8 + length + int(entry["data_offsets"][0]),
            )
            for name, entry in json.loads(file.read(length)).items()
            if name != "__metadata__"
        }
    except (AttributeError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError("its header is not a table of tensors") from error
    has_negative = any(size < 0 for tensor in tensors.values() for size in tensor.shape)
    if has_negative or sum(tensor.size_bytes for tensor in tensors.values()) > file_bytes:
        raise ValueError("its header has shapes that the file could not hold")
    return tensors


def is_downloaded(path: Path) -> bool:
    """Whether the file exists, and is more than the pointer that a clone without LFS leaves."""
    return path.is_file() and not file_starts_with(path, _LFS_POINTER)


def reject_lfs_pointer(path: Path) -> None:
    if file_starts_with(path, _LFS_POINTER):
        message = f"{path} is a Git LFS pointer. Run `git lfs pull` to download the file."
        raise InputError(message, code="weights_missing")

"""Which safetensors file holds which tensor."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from safetensors import SafetensorError, safe_open

from berth.errors import InputError
from berth.utils.files import damaged_file_error, file_starts_with, read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class TensorEntry:
    path: Path
    dtype: str
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        bits = re.search("[0-9]{1,2}", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


def shard_names(folder: Path) -> list[str]:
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
    """Reads the headers only. The library checks each against its file's length."""
    tensors = {}
    for name in shard_names(folder):
        path = folder / name
        if not path.is_file():
            raise InputError(
                f"{path} is missing. Berth needs all of a model's weights, as safetensors; "
                "transformers' save_pretrained converts .bin files."
            )
        try:
            with safe_open(path, framework="numpy") as file:
                for tensor in file.keys():  # noqa: SIM118 (not a dict)
                    header = file.get_slice(tensor)
                    tensors[tensor] = TensorEntry(path, header.get_dtype(), (*header.get_shape(),))
        except (SafetensorError, OSError) as error:
            refuse_lfs_pointer(path)
            raise damaged_file_error(path, error) from error
    return tensors


def parse_header(file: IO[bytes], file_bytes: int) -> dict[str, TensorEntry]:
    """For a file that has not been downloaded, and so has no path. Raises ValueError."""
    length = int.from_bytes(file.read(8), "little")
    if not 0 < length <= min(file_bytes - 8, _MOST_HEADER_BYTES):
        raise ValueError(f"its header claims {length} bytes")
    try:
        tensors = {
            name: TensorEntry(Path(), str(entry["dtype"]), tuple(map(int, entry["shape"])))
            for name, entry in json.loads(file.read(length)).items()
            if name != "__metadata__"
        }
    except (AttributeError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError("its header is not a table of tensors") from error
    has_negative = any(size < 0 for tensor in tensors.values() for size in tensor.shape)
    if has_negative or sum(tensor.size_bytes for tensor in tensors.values()) > file_bytes:
        raise ValueError("its header has shapes that the file could not hold")
    return tensors


def is_here(path: Path) -> bool:
    return path.is_file() and not file_starts_with(path, _LFS_POINTER)


def refuse_lfs_pointer(path: Path) -> None:
    if file_starts_with(path, _LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")

"""Where packed weights live: in a file that every replica maps, or else in this process alone."""

import contextlib
import hashlib
import json
import mmap
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from berth.checkpoints.config import CONFIG_FILE
from berth.checkpoints.safetensors_files import shard_names
from berth.config.settings import Precision
from berth.inference.executors.cpu import packing
from berth.inference.executors.cpu.memory import WeightArena, advise, sparse_array
from berth.utils.files import default_cache_dir

_FORMAT = 1  # the arrays, then their index as JSON, then its length
_LENGTH_BYTES = 8
_ALIGN_BYTES = 64
_WRITE_BYTES = 16 * 2**20  # large writes let the page cache use large pages


@dataclass(frozen=True)
class Wanted:
    """`count` like matrices, end to end."""

    key: str
    precision: Precision
    outputs: int
    inputs: int
    read: Callable[[int], NDArray[Any]]
    count: int = 1

    @property
    def shape(self) -> tuple[int, int, int]:
        strips, groups, width = packing.packed_shape(self.outputs, self.inputs, self.precision)
        return self.count * strips, groups, width

    @property
    def label(self) -> str:
        return f"{self.key} {self.precision} {self.shape}"

    def pieces(self) -> Iterator[NDArray[Any]]:
        for index in range(self.count):
            yield from packing.packed_pieces(self.read(index), self.precision)


class Store(Protocol):
    def packed(self, wanted: Wanted) -> NDArray[Any]:
        """Raises FloatingPointError for NaN or infinity."""


class PrivateStore:
    def __init__(self) -> None:
        self._arena = WeightArena()

    def packed(self, wanted: Wanted) -> NDArray[Any]:
        array, first = self._arena.array(wanted.shape, packing.DTYPES[wanted.precision]), 0
        for piece in wanted.pieces():
            array[first : (first := first + len(piece))] = piece
        return array


class _MappedStore(PrivateStore):
    def __init__(self, path: Path) -> None:
        """Raises OSError or ValueError unless the file is whole."""
        super().__init__()
        with path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._offsets: Mapping[str, int] = _read_index(file)["offsets"]
        advise(self._mapping, "MADV_HUGEPAGE")

    def packed(self, wanted: Wanted) -> NDArray[Any]:
        if (offset := self._offsets.get(wanted.label)) is None:
            return super().packed(wanted)
        array = np.ndarray(wanted.shape, packing.DTYPES[wanted.precision], self._mapping, offset)
        array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max()  # so that no request waits for it
        return array


class _Writer:
    """What it hands back has the right shape and no content."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.offsets: dict[str, int] = {}

    def packed(self, wanted: Wanted) -> NDArray[Any]:
        self._file.write(bytes(-self._file.tell() % _ALIGN_BYTES))
        self.offsets[wanted.label] = self._file.tell()
        for piece in wanted.pieces():
            self._file.write(piece.data)
        return sparse_array(wanted.shape, packing.DTYPES[wanted.precision])


def open_store(folder: Path, precision: Precision, load: Callable[[Store], object]) -> Store:
    """`load` asks a store for each of the model's matrices. It is called only to convert them."""
    chosen = os.environ.get("BERTH_WEIGHT_CACHE", "")
    if chosen.lower() == "off":
        return PrivateStore()
    home = Path(chosen).expanduser() if chosen else default_cache_dir(os.environ) / "weights"
    folder = folder.resolve()
    model = _digest(folder, precision)
    path = home / f"{model}-{_stamp(folder, precision)}.weights"
    with contextlib.suppress(OSError, ValueError):
        return _MappedStore(path)
    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / f"{model}.lock"):
            with contextlib.suppress(OSError, ValueError):  # another replica has just written it
                return _MappedStore(path)
            _tidy(home, model)
            print(f"Converting the weights to {precision}, for {path}", file=sys.stderr)
            _convert(path, home / f"{model}.partial", folder, load)
            return _MappedStore(path)
    except OSError as error:
        print(
            f"WARNING: The weights cannot be kept in {home} ({error.strerror}), so each start "
            "converts them. BERTH_WEIGHT_CACHE names another folder, or is off.",
            file=sys.stderr,
        )
        return PrivateStore()


def _convert(path: Path, partial: Path, source: Path, load: Callable[[Store], object]) -> None:
    try:
        with partial.open("wb", buffering=_WRITE_BYTES) as file:
            load(writer := _Writer(file))
            about = {"source": str(source), "data_bytes": file.tell(), "offsets": writer.offsets}
            index = json.dumps(about).encode()
            file.write(index + len(index).to_bytes(_LENGTH_BYTES, "little"))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read_index(file: BinaryIO) -> dict[str, Any]:
    end = file.seek(-_LENGTH_BYTES, os.SEEK_END)
    length = int.from_bytes(file.read(), "little")
    if length > min(end, 2**26):
        raise ValueError("it has no index")
    start = file.seek(end - length)
    index = json.loads(file.read(length))
    if not isinstance(index, dict) or index.get("data_bytes") != start:
        raise ValueError("it is not as long as it was")
    return index


def _tidy(home: Path, model: str) -> None:
    """Removes this model's older files, and those of models that are gone."""
    for path in home.glob(f"{'[0-9a-f]' * len(model)}-*.weights"):
        with contextlib.suppress(OSError, ValueError):
            if not path.name.startswith(model):
                with path.open("rb") as file:
                    if Path(_read_index(file)["source"]).exists():
                        continue
            path.unlink()


def _stamp(folder: Path, precision: Precision) -> str:
    """Of all that the content depends on. A packed sample stands for the kernels' layout."""
    files = [(folder / name).stat() for name in (CONFIG_FILE, *shard_names(folder))]
    sample = np.arange(-2500, 2500, dtype=np.float32).reshape(50, 100)
    layout = b"".join(piece.tobytes() for piece in packing.packed_pieces(sample, precision))
    changes = [(file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files]
    return _digest(_FORMAT, version("berth"), layout, changes)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]

"""The header of a GGUF file, read as a stream, with every length checked before it is used.

The `gguf` package maps a whole file and builds an array for each of a vocabulary's tokens. That
takes seconds, and cannot be done on a file that has not been downloaded.
"""

import math
import struct
from dataclasses import dataclass
from typing import IO, Any

from berth.utils.units import MIB, round_up

_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MOST_HEADER_BYTES = 256 * MIB
_MOST_KEPT_ITEMS = 4096  # an array with an item for each layer is kept; a vocabulary is not
_MOST_KEPT_TEXT = 1024
_MOST_ENTRIES = 2**18


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]  # the fastest axis first
    size_bytes: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # a long array is given as a range of its length
    tensors: dict[str, Tensor]
    has_data: bool  # False if the file ends with its header


class _Reader:
    def __init__(self, file: IO[bytes], file_bytes: int) -> None:
        self._file = file
        self._end = min(file_bytes, _MOST_HEADER_BYTES)
        self.position = 0

    def expect(self, size_bytes: int) -> None:
        if self.position + size_bytes > self._end:
            raise ValueError(
                f"its header breaks off, or holds a bad length, at byte {self.position}"
            )

    def take(self, size_bytes: int) -> bytes:
        self.expect(size_bytes)
        data = self._file.read(size_bytes)
        if len(data) < size_bytes:
            raise ValueError(f"its header breaks off at byte {self.position}")
        self.position += size_bytes
        return data

    def skip(self, size_bytes: int) -> None:
        self.expect(size_bytes)
        for start in range(0, size_bytes, MIB):
            self.take(min(MIB, size_bytes - start))

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def text(self) -> str:
        length = self.number("Q")
        kept = self.take(min(length, _MOST_KEPT_TEXT))
        self.skip(length - len(kept))
        return kept.decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind != _ARRAY:
            raise ValueError(f"its header has a value of unknown type {kind}")
        kind, count = self.number("I"), self.number("Q")
        if kind != _STRING and kind not in _SCALARS:
            raise ValueError(f"its header has an array of type {kind}")
        item_bytes = struct.calcsize(f"<{_SCALARS.get(kind, 'Q')}")
        self.expect(count * item_bytes)
        if count <= _MOST_KEPT_ITEMS:
            return [self.value(kind) for _ in range(count)]
        if kind in _SCALARS:
            self.skip(count * item_bytes)
        else:
            for _ in range(count):
                self.skip(int.from_bytes(self.take(8), "little"))
        return range(count)


def read_header(file: IO[bytes], file_bytes: int) -> Header:
    """Raises ValueError, with a phrase about the file."""
    reader = _Reader(file, file_bytes)
    if reader.take(4) != b"GGUF":
        raise ValueError("it does not begin as a GGUF file does")
    if (version := reader.number("I")) not in (2, 3):
        raise ValueError(f"its format version is {version}, not 2 or 3, or it is big-endian")
    tensor_count, key_count = reader.number("Q"), reader.number("Q")
    if max(tensor_count, key_count) > _MOST_ENTRIES:
        raise ValueError(f"its header claims {tensor_count} tensors and {key_count} keys")
    metadata = {reader.text(): reader.value(reader.number("I")) for _ in range(key_count)}

    entries = []
    for _ in range(tensor_count):
        name, rank = reader.text(), reader.number("I")
        if rank > 4:
            raise ValueError(f"a tensor claims {rank} dimensions")
        shape = tuple(reader.number("Q") for _ in range(rank))
        entries.append((name, shape, reader.number("I"), reader.number("Q")))

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise ValueError("general.alignment is not a positive number")
    data_bytes = file_bytes - round_up(reader.position, alignment)
    tensors, needed_bytes = _sized(entries, data_bytes)
    if 0 < data_bytes < needed_bytes:
        raise ValueError(f"{needed_bytes - data_bytes:,} bytes of its weights are missing")
    if needed_bytes > 2**50:
        raise ValueError(f"its header claims {needed_bytes:,} bytes of weights")
    return Header(metadata, tensors, data_bytes >= needed_bytes or not entries)


def _sized(
    entries: list[tuple[str, tuple[int, ...], int, int]], data_bytes: int
) -> tuple[dict[str, Tensor], int]:
    """The tensors, and where they end. One of a type too new to know runs up to the next."""
    from gguf.constants import GGML_QUANT_SIZES

    block_sizes = {int(kind): sizes for kind, sizes in GGML_QUANT_SIZES.items()}
    tensors, end, following = {}, 0, data_bytes
    for name, shape, kind, offset in sorted(entries, key=lambda entry: -entry[3]):
        size_bytes = max(0, following - offset)
        if kind in block_sizes:
            values, block_bytes = block_sizes[kind]
            size_bytes = math.prod(shape) // values * block_bytes
        tensors[name] = Tensor(shape, size_bytes)
        end, following = max(end, offset + size_bytes), offset
    return tensors, max(end, sum(tensor.size_bytes for tensor in tensors.values()))

"""A streaming reader of GGUF headers, which checks every length before it uses it.

The `gguf` package maps the whole file and builds an array for each token of the vocabulary. That
takes seconds, and is impossible for a file that has not been downloaded.
"""

import math
import struct
from dataclasses import dataclass
from typing import IO, Any

from berth.checkpoints.control_tokens import NO_CONTROL_TOKENS, ControlTokens
from berth.utils.units import MIB, round_up

# GGUF's value types. Each scalar type is mapped to its `struct` format.
_SCALAR_FORMATS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_HEADER_BYTES = 256 * MIB
_MAX_KEPT_ITEMS = 4096  # An array with an item for each layer is kept, and a vocabulary is not.
_MAX_ENTRIES = 2**18
_MAX_VOCABULARY_ITEMS = 2**21
_VOCABULARY_KEYS = ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")


@dataclass(frozen=True)
class GgufTensorInfo:
    """The size of one tensor. `shape` starts with the fastest axis, the reverse of NumPy."""

    shape: tuple[int, ...]
    size_bytes: int


@dataclass(frozen=True)
class GgufHeader:
    """The header of one GGUF file.

    Attributes:
        metadata: The key-values. A long array is replaced by a `range` of the same length.
        tensors: The tensors that this file holds, by their GGUF names.
        has_data: False if the file ends after its header.
    """

    metadata: dict[str, Any]
    tensors: dict[str, GgufTensorInfo]
    has_data: bool
    control_tokens: ControlTokens = NO_CONTROL_TOKENS


class _ValueReader:
    """Reads GGUF's little-endian values. Every method raises ValueError for a bad header."""

    def __init__(self, file: IO[bytes], file_bytes: int) -> None:
        self._file = file
        self._end = min(file_bytes, _MAX_HEADER_BYTES)
        self.position = 0

    def _check_available(self, size_bytes: int) -> None:
        if self.position + size_bytes > self._end:
            raise ValueError(f"its header ends early or has a bad length at byte {self.position}")

    def read_bytes(self, size_bytes: int) -> bytearray:
        """Read in chunks, so that a false length allocates no more than the stream delivers."""
        self._check_available(size_bytes)
        data = bytearray()
        while len(data) < size_bytes:
            if not (chunk := self._file.read(min(MIB, size_bytes - len(data)))):
                raise ValueError(f"its header ends early, at byte {self.position}")
            data += chunk
        self.position += size_bytes
        return data

    def read_scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.read_bytes(struct.calcsize(f"<{code}")))[0]

    def read_string(self) -> str:
        return self.read_bytes(int.from_bytes(self.read_bytes(8), "little")).decode(
            errors="replace"
        )

    def read_value(self, value_type: int, max_items: int = _MAX_KEPT_ITEMS) -> Any:
        if value_type == _STRING:
            return self.read_string()
        if value_type in _SCALAR_FORMATS:
            return self.read_scalar(_SCALAR_FORMATS[value_type])
        if value_type != _ARRAY:
            raise ValueError(f"its header has a value of unknown type {value_type}")
        item_type, count = self.read_scalar("I"), self.read_scalar("Q")
        if item_type != _STRING and item_type not in _SCALAR_FORMATS:
            raise ValueError(f"its header has an array of type {item_type}")
        item_bytes = struct.calcsize(f"<{_SCALAR_FORMATS.get(item_type, 'Q')}")
        self._check_available(count * item_bytes)
        if count <= max_items and item_type == _STRING:
            return [self.read_string() for _ in range(count)]
        if count <= max_items:
            data = self.read_bytes(count * item_bytes)
            return list(struct.unpack(f"<{count}{_SCALAR_FORMATS[item_type]}", data))
        if item_type == _STRING:
            for _ in range(count):
                self.read_bytes(int.from_bytes(self.read_bytes(8), "little"))
        else:
            self.read_bytes(count * item_bytes)
        return range(count)


def read_header(file: IO[bytes], file_bytes: int) -> GgufHeader:
    """Read a header from the start of `file`. Raise ValueError, with a clause about the file."""
    reader = _ValueReader(file, file_bytes)
    if reader.read_bytes(4) != b"GGUF":
        raise ValueError("it does not start with the GGUF magic number")
    if (version := reader.read_scalar("I")) not in (2, 3):
        raise ValueError(f"its format version is {version}, not 2 or 3, or it is big-endian")
    num_tensors, num_keys = reader.read_scalar("Q"), reader.read_scalar("Q")
    if max(num_tensors, num_keys) > _MAX_ENTRIES:
        raise ValueError(f"its header claims {num_tensors} tensors and {num_keys} keys")
    metadata, control_tokens = _read_metadata(reader, num_keys)

    entries = []
    for _ in range(num_tensors):
        name, rank = reader.read_string(), reader.read_scalar("I")
        if rank > 4:
            raise ValueError(f"a tensor claims {rank} dimensions")
        shape = tuple(reader.read_scalar("Q") for _ in range(rank))
        entries.append((name, shape, reader.read_scalar("I"), reader.read_scalar("Q")))

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise ValueError("general.alignment is not a positive number")
    data_bytes = file_bytes - round_up(reader.position, alignment)
    tensors, needed_bytes = _measure_tensors(entries, data_bytes)
    if 0 < data_bytes < needed_bytes:
        raise ValueError(f"{needed_bytes - data_bytes:,} bytes of its weights are missing")
    if needed_bytes > 2**50:
        raise ValueError(f"its header claims {needed_bytes:,} bytes of weights")
    has_data = data_bytes >= needed_bytes or not entries
    return GgufHeader(metadata, tensors, has_data, control_tokens)


def _read_metadata(reader: _ValueReader, num_keys: int) -> tuple[dict[str, Any], ControlTokens]:
    """Read the key-values. Of a large vocabulary, only the control tokens are kept."""
    metadata, vocabulary = {}, {key: list[Any]() for key in _VOCABULARY_KEYS}
    for _ in range(num_keys):
        key = reader.read_string()
        max_items = _MAX_VOCABULARY_ITEMS if key in vocabulary else _MAX_KEPT_ITEMS
        value = metadata[key] = reader.read_value(reader.read_scalar("I"), max_items)
        if key in vocabulary and isinstance(value, list):
            vocabulary[key] = value
            metadata[key] = value if len(value) <= _MAX_KEPT_ITEMS else range(len(value))
    return metadata, ControlTokens.from_gguf(*vocabulary.values())


def _measure_tensors(
    entries: list[tuple[str, tuple[int, ...], int, int]], data_bytes: int
) -> tuple[dict[str, GgufTensorInfo], int]:
    """Size each (name, shape, GGML type, offset) entry, and return the bytes that all need.

    A tensor whose type is newer than the `gguf` package is assumed to reach the next tensor.
    """
    from gguf.constants import GGML_QUANT_SIZES

    block_sizes = {int(ggml_type): sizes for ggml_type, sizes in GGML_QUANT_SIZES.items()}
    tensors, end, next_offset = {}, 0, data_bytes
    for name, shape, ggml_type, offset in sorted(entries, key=lambda entry: -entry[3]):
        size_bytes = max(0, next_offset - offset)
        if ggml_type in block_sizes:
            block_values, block_bytes = block_sizes[ggml_type]
            size_bytes = math.prod(shape) // block_values * block_bytes
        tensors[name] = GgufTensorInfo(shape, size_bytes)
        end, next_offset = max(end, offset + size_bytes), offset
    return tensors, max(end, sum(tensor.size_bytes for tensor in tensors.values()))

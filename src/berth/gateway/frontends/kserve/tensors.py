"""Tensors, and their forms on the wire."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from berth.protocol.errors import FieldError, shorten

_NUMBERS = {"BOOL": "?", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"}
_NUMBERS |= {f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)}
_NUMBERS |= {f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)}
_MOST_AXES = 4
_MOST_STRINGS = 4096


@dataclass(frozen=True)
class Tensor:
    name: str
    datatype: str
    values: NDArray[Any]  # of `str` objects, for BYTES

    @classmethod
    def of_strings(cls, name: str, strings: Sequence[str]) -> "Tensor":
        return cls(name, "BYTES", np.array(strings, object))

    def description(self) -> dict[str, Any]:
        return {"name": self.name, "datatype": self.datatype, "shape": list(self.values.shape)}

    def raw(self) -> bytes:
        if self.datatype != "BYTES":
            return self.values.astype(_NUMBERS[self.datatype]).tobytes()
        encoded = (text.encode() for text in self.values.flat)
        return b"".join(len(data).to_bytes(4, "little") + data for data in encoded)


@dataclass(frozen=True)
class InferenceRequest:
    model: str
    version: str
    inputs: Sequence[Tensor]
    parameters: Mapping[str, Any]
    outputs: Sequence[str]  # all, if it is empty


def read_tensor(name: str, datatype: str, shape: Sequence[int], data: object) -> Tensor:
    """`data` is raw little-endian bytes, or a list, which may be nested."""
    name = shorten(name)
    if datatype != "BYTES" and datatype not in _NUMBERS:
        raise FieldError(
            name, f"has the datatype {shorten(datatype)!r}, which is not one that is read."
        )
    if len(shape) > _MOST_AXES or not all(0 <= size < 2**31 for size in shape):
        raise FieldError(name, "has a shape with a negative size, or too many axes.")
    count = math.prod(shape)
    try:
        values = _strings(data, count) if datatype == "BYTES" else _numbers(datatype, data)
    except (ValueError, TypeError, OverflowError) as error:
        raise FieldError(
            name, f"has data that is not {datatype} ({shorten(str(error))})."
        ) from error
    if values.size != count:
        raise FieldError(
            name, f"has {values.size} values, and its shape {list(shape)} takes {count}."
        )
    try:
        return Tensor(name, datatype, values.reshape(shape))
    except ValueError as error:  # an empty one may claim any size
        raise FieldError(name, "has a shape that is too large.") from error


def _numbers(datatype: str, data: object) -> NDArray[Any]:
    dtype = np.dtype(_NUMBERS[datatype])
    if isinstance(data, bytes | memoryview):
        return np.frombuffer(data, dtype)
    given = np.asarray(data)
    if dtype.kind == "u" and given.dtype.kind == "f":
        # NumPy makes floats of integers that lie on both sides of 2**63.
        exact = np.array(data, object)
        if all(type(number) is int and number >= 0 for number in exact.flat):
            given = exact.astype(np.uint64)
    if given.size and given.dtype.kind not in {"f": "fiu", "b": "b"}.get(dtype.kind, "iu"):
        raise TypeError("its values are of another type")
    with np.errstate(all="ignore"):
        values = given.astype(dtype)
    if dtype.kind != "f" and (values != given).any():
        raise OverflowError("a value is out of range")
    return values


def _strings(data: object, count: int) -> NDArray[Any]:
    if count > _MOST_STRINGS:
        raise ValueError(f"it has more than {_MOST_STRINGS} strings")
    is_raw = isinstance(data, bytes | memoryview)
    items = (
        _split(memoryview(data), count)
        if isinstance(data, bytes | memoryview)
        else np.array(data, object).flat
    )
    strings = [item.decode() if isinstance(item, bytes) else item for item in items]
    if not is_raw and not all(isinstance(text, str) for text in strings):
        raise TypeError("its values are not all strings")
    return np.array(strings, object)


def _split(data: memoryview, count: int) -> Iterator[bytes]:
    """Each string follows its length, in four bytes."""
    for _ in range(count):
        end = 4 + int.from_bytes(data[:4], "little")
        if end > len(data):
            raise ValueError("a string runs past the end")
        yield bytes(data[4:end])
        data = data[end:]
    if data:
        raise ValueError("there is more after the last string")

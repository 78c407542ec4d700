"""Tensors and their wire formats, a model's tensor signature, and the inference request."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from berth.protocol.errors import FieldError, shorten
from berth.utils.validation import Json

MODEL_VERSION = "1"  # every model has this one version
_DTYPES = {"BOOL": "?", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"}
_DTYPES |= {f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)}
_DTYPES |= {f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)}
_MAX_DIMENSIONS = 4
_MAX_STRINGS = 4096


class Tensor(NamedTuple):
    """A named array. A BYTES tensor holds `str` objects."""

    name: str
    datatype: str
    values: NDArray[Any]

    @classmethod
    def from_values(cls, name: str, datatype: str, values: Sequence[object]) -> Self:
        return cls(name, datatype, np.array(values, _DTYPES.get(datatype, "O")))

    def describe(self) -> Json:
        """Return the tensor's metadata, without its values."""
        return {"name": self.name, "datatype": self.datatype, "shape": list(self.values.shape)}

    def to_bytes(self) -> bytes:
        """Serialize the values as little-endian numbers, or as length-prefixed strings."""
        if self.datatype != "BYTES":
            return self.values.astype(_DTYPES[self.datatype]).tobytes()
        encoded = (text.encode() for text in self.values.flat)
        return b"".join(len(data).to_bytes(4, "little") + data for data in encoded)


class TensorSpec(NamedTuple):
    """The type of an input or output, and the number of values in each row; -1 is any number."""

    datatype: str
    row_size: int = 1


class ModelSignature(NamedTuple):
    """The input and output tensors of one kind of model. Only the first input is required."""

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    max_batch_size: int = 1

    def to_metadata(self, model_name: str) -> Json:
        """Describe the model as KServe's model metadata."""
        inputs, outputs = (
            [{"name": n, "datatype": s.datatype, "shape": [-1, s.row_size]} for n, s in specs]
            for specs in (self.inputs.items(), self.outputs.items())
        )
        header = {"name": model_name, "versions": [MODEL_VERSION], "platform": "berth"}
        return header | {"inputs": inputs, "outputs": outputs}

    def to_config(self, model_name: str) -> Json:
        """Describe the model as Triton's model configuration."""

        def describe(name: str, spec: TensorSpec) -> Json:
            data_type = "TYPE_" + spec.datatype.replace("BYTES", "STRING")
            return {"name": name, "data_type": data_type, "dims": [spec.row_size]}

        required = next(iter(self.inputs))
        inputs = [describe(n, s) | {"optional": n != required} for n, s in self.inputs.items()]
        outputs = [describe(*item) for item in self.outputs.items()]
        header = {"name": model_name, "platform": "berth", "backend": "berth"}
        return header | {"max_batch_size": self.max_batch_size, "input": inputs, "output": outputs}


class ModelId(NamedTuple):
    """A model as a request names it. The version may be empty."""

    name: str
    version: str = ""


class InferenceRequest(NamedTuple):
    """An inference request from either transport. If `outputs` is empty, it wants all of them."""

    model: ModelId
    inputs: Sequence[Tensor]
    parameters: Mapping[str, Any]
    outputs: Sequence[str]


def read_tensor(name: str, datatype: str, shape: Sequence[int], data: object) -> Tensor:
    """Build a tensor from raw bytes or from a list, which may be nested, or raise FieldError."""
    name = shorten(name)
    if datatype != "BYTES" and datatype not in _DTYPES:
        raise FieldError(name, f"has the unsupported datatype {shorten(datatype)!r}.")
    if len(shape) > _MAX_DIMENSIONS or not all(0 <= size < 2**31 for size in shape):
        raise FieldError(name, "has a shape with too many dimensions, or a size out of range.")
    count, is_text = math.prod(shape), datatype == "BYTES"
    try:
        values = _read_strings(data, count) if is_text else _read_numbers(data, datatype)
    except (ValueError, TypeError, OverflowError) as error:
        problem = f"has data that is not {datatype} ({shorten(str(error))})."
        raise FieldError(name, problem) from error
    if values.size != count:
        raise FieldError(name, f"has {values.size} values, but shape {list(shape)} needs {count}.")
    try:
        return Tensor(name, datatype, values.reshape(shape))
    except ValueError as error:  # a shape with a zero in it can claim any other sizes
        raise FieldError(name, "has a shape that is too large.") from error


def _read_numbers(data: object, datatype: str) -> NDArray[Any]:
    dtype = np.dtype(_DTYPES[datatype])
    if isinstance(data, bytes | memoryview):
        return np.frombuffer(data, dtype)
    source = np.asarray(data)
    if dtype.kind == "u" and source.dtype.kind == "f":
        # NumPy turns a list into floats if its integers lie on both sides of 2**63.
        exact = np.array(data, object)
        if all(type(number) is int and number >= 0 for number in exact.flat):
            source = exact.astype(np.uint64)
    if source.size and source.dtype.kind not in {"f": "fiu", "b": "b"}.get(dtype.kind, "iu"):
        raise TypeError("its values are of another type")
    with np.errstate(all="ignore"):
        values = source.astype(dtype)
    if dtype.kind != "f" and (values != source).any():
        raise OverflowError("a value is out of range")
    return values


def _read_strings(data: object, count: int) -> NDArray[Any]:
    if count > _MAX_STRINGS:
        raise ValueError(f"it has more than {_MAX_STRINGS} strings")
    if isinstance(data, bytes | memoryview):
        data = list(_split_strings(memoryview(data), count))
    items = np.array(data, object).flat
    strings = [item.decode() if isinstance(item, bytes) else item for item in items]
    if not all(isinstance(text, str) for text in strings):
        raise TypeError("its values are not all strings")
    return np.array(strings, object)


def _split_strings(data: memoryview, count: int) -> Iterator[bytes]:
    """Split raw data in which each string follows its length, as four little-endian bytes."""
    for _ in range(count):
        end = 4 + int.from_bytes(data[:4], "little")
        if end > len(data):
            raise ValueError("a string runs past the end of the data")
        yield bytes(data[4:end])
        data = data[end:]
    if data:
        raise ValueError("there is more data after the last string")

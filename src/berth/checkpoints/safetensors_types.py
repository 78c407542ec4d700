"""Totals the types in which a safetensors checkpoint stores its weights, for the planner."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from berth.checkpoints.checkpoint import StoredType
from berth.checkpoints.config_shape import is_draft_tensor, is_own_draft_tensor
from berth.checkpoints.prequantized.matrix import Encoding, StoredMatrix
from berth.checkpoints.prequantized.registry import Weight
from berth.checkpoints.safetensors_files import FLOAT_DTYPES
from berth.checkpoints.schemes import GGML_SCHEMES, WIDENED, WeightScheme
from berth.checkpoints.shape import ModelShape

_DTYPE_NAMES = {"float32": "F32", "float16": "F16"}
# The dtype or the encoding of some weights, their number, and their size in bytes.
_Part = tuple[str | Encoding, int, int]


def get_scheme(storage: str | Encoding) -> WeightScheme:
    """Return how the built-in engine holds weights of a float dtype or of an encoding."""
    if isinstance(storage, Encoding):
        return storage.scheme or WIDENED
    return GGML_SCHEMES.get(storage, GGML_SCHEMES["F32"])


def count_types(weights: Mapping[str, Weight], shape: ModelShape) -> tuple[StoredType, ...]:
    """Total the weights that the headers list, except for a draft head and a tied LM head."""
    is_tied = shape.tied_embeddings and any("embed_tokens" in name for name in weights)

    def is_counted(name: str, weight: Weight) -> bool:
        is_copy = is_tied and name.endswith("lm_head.weight")
        return not is_draft_tensor(name, shape) and (
            isinstance(weight, StoredMatrix) or not is_copy
        )

    return _total(_list_parts(each for name, each in weights.items() if is_counted(name, each)))


def count_draft_types(weights: Mapping[str, Weight], shape: ModelShape) -> tuple[StoredType, ...]:
    """Total the weights of the draft head that the headers list."""
    own = (weight for name, weight in weights.items() if is_own_draft_tensor(name, shape))
    return _total(_list_parts(own))


def _list_parts(weights: Iterable[Weight]) -> Iterator[_Part]:
    for weight in weights:
        if isinstance(weight, StoredMatrix):
            yield weight.encoding, math.prod(weight.shape), weight.stored_bytes
        elif weight.dtype in FLOAT_DTYPES:
            yield weight.dtype, math.prod(weight.shape), weight.size_bytes


def estimate_types(shape: ModelShape, encoding: Encoding | None) -> tuple[StoredType, ...]:
    """Estimate the totals from the config, when the headers are not at hand."""
    matrices = [m for layer in shape.layers for m in layer.matrices if not m.unquantized]
    num_quantized = sum(matrix.num_params for matrix in matrices) if encoding else 0
    num_floats = shape.num_params - num_quantized - (0 if shape.is_speech else shape.encoder_params)
    dtype = _DTYPE_NAMES.get(shape.dtype, "BF16")
    parts: list[_Part] = [(dtype, num_floats, num_floats * (4 if dtype == "F32" else 2))]
    if encoding:
        bits = shape.quantization.bits if shape.quantization else encoding.bits
        parts.append((encoding, num_quantized, int(num_quantized * bits / 8)))
    return _total(parts)


def _total(parts: Iterable[_Part]) -> tuple[StoredType, ...]:
    weights: Counter[tuple[str, WeightScheme, bool]] = Counter()
    sizes = weights.copy()
    for storage, num_weights, size_bytes in parts:
        name = storage if isinstance(storage, str) else storage.title
        is_widened = isinstance(storage, Encoding) and not storage.scheme
        weights[key := (name, get_scheme(storage), is_widened)] += num_weights
        sizes[key] += size_bytes
    return tuple(
        StoredType(name, weights[name, scheme, is_widened], size_bytes, scheme, is_widened)
        for (name, scheme, is_widened), size_bytes in sizes.most_common()
    )

"""Finds a checkpoint's quantization method, and with it the checkpoint's quantized matrices."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from berth.checkpoints.normalize import normalize_config
from berth.checkpoints.prequantized.awq import Awq
from berth.checkpoints.prequantized.compressed_tensors import CompressedTensors
from berth.checkpoints.prequantized.fp8 import Fp8
from berth.checkpoints.prequantized.gptq import Gptq
from berth.checkpoints.prequantized.matrix import MAX_EXPERTS, StoredMatrix, mismatch_error
from berth.checkpoints.prequantized.method import Module, QuantMethod
from berth.checkpoints.prequantized.mxfp4 import Mxfp4
from berth.checkpoints.safetensors_files import TensorEntry
from berth.errors import InputError
from berth.utils.validation import describe_error

METHODS: dict[str, type[QuantMethod]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
}
_FIX = "Try vLLM, or name the unquantized model"
# A stack of experts is a parameter in transformers (`down_proj`, `down_proj_scale_inv`), or else a
# module (`output_linear.weight`, `output_linear.weight_scale`).
_STACK_TENSOR = re.compile(r"(.*?)(?:\.weight)?(_scale|_scale_inv|_zero_point|)", re.DOTALL)

Weight = TensorEntry | StoredMatrix


def read_method(config: Mapping[str, Any]) -> QuantMethod | None:
    """Return the method of a config.json, or None if the model is not quantized.

    Raises:
        InputError: Berth cannot read such weights. The message is a clause to follow "because".
    """
    config = normalize_config(config) | {key: value for key, value in config.items() if value}
    section = config.get("quantization_config") or config.get("compression_config")
    name = section.get("quant_method") if isinstance(section, dict) else None
    if config.get("quantization") and not name:
        raise _unsupported("it is quantized for MLX", "Name a GGUF or the unquantized model")
    if not section:
        return None
    if not (method := METHODS.get(str(name).lower())):
        raise _unsupported(f"its quant_method is {name!r:.60}, not one of {', '.join(METHODS)}")
    try:
        return method.model_validate(section)
    except ValidationError as error:
        field, problem = describe_error(error, section)
        if (first := error.errors()[0])["type"] != "value_error":
            problem = f"is {first['input']!r:.60}, but {problem}"
        place = f"its {name} setting {field[:100]}" if field else f"its {name} quantization_config"
        raise _unsupported(f"{place} {problem}") from error


def find_weights(
    method: QuantMethod | None, tensors: Mapping[str, TensorEntry]
) -> dict[str, Weight]:
    """Replace the tensors of each quantized module with one matrix, named `MODULE.weight`.

    Raises:
        InputError: The tensors contradict the config. The message can follow "because".
    """
    modules: dict[str, Module] = {}
    for name, entry in _unstack(tensors) if method else tensors.items():
        prefix, _, key = name.rpartition(".")
        modules.setdefault(prefix, Module(prefix)).tensors[key] = entry
    weights: dict[str, Weight] = {}
    for module in modules.values():
        matrices = dict(method.find_matrices(module)) if method else {}
        if unexplained := module.find_unexplained():
            if not method:
                cause = f"{unexplained.name} is quantized, but config.json does not say how"
                raise _unsupported(cause)
            raise mismatch_error(unexplained, f"is not part of the {method.quant_method} format")
        kept = (x for key, x in module.tensors.items() if not matrices or key.endswith("bias"))
        weights |= {entry.name: entry for entry in kept}
        weights |= {f"{name}.weight": matrix for name, matrix in matrices.items()}
    return weights


def _unstack(tensors: Mapping[str, TensorEntry]) -> Iterator[tuple[str, TensorEntry]]:
    """Yield the tensors, with each expert of a quantized stack as the module `STACK.INDEX`."""
    stacks = {
        name.removesuffix(".weight"): entry.shape[0]
        for name, entry in tensors.items()
        if len(entry.shape) == 3 and entry.dtype in ("F8_E4M3", "I8")
    }
    for name, entry in tensors.items():
        match = _STACK_TENSOR.fullmatch(name) if stacks else None
        if not match or match[1] not in stacks:
            yield name, entry
            continue
        if entry.shape[:1] != (count := stacks[match[1]],) or not 0 < count <= MAX_EXPERTS:
            raise mismatch_error(entry, f"has the shape {list(entry.shape)}, for {count} experts")
        for expert in range(count):
            yield f"{match[1]}.{expert}.weight{match[2]}", entry.select(expert)


def _unsupported(cause: str, fix: str = _FIX) -> InputError:
    return InputError(f"{cause}. {fix}.", code="unsupported_model")

"""The size of a model's weights in the built-in engine, and what a plan says about their type."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from berth.checkpoints.checkpoint import Checkpoint, StoredType
from berth.checkpoints.schemes import GGML_SCHEMES
from berth.models.layers import LinearSpec
from berth.models.registry import build_model_definition
from berth.models.tracing import ModelSizes, compute_model_sizes
from berth.utils.units import format_size, round_up

# Weights that take more than this multiple of their stored size are worth a mention in the plan.
NOTABLE_GROWTH = 1.1
_FLOAT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
# The bytes of one weight with its share of a scale, and the multiple that a row is padded to.
_INTEGER_FORMATS = {"int8": (1 + 2 / 64, 64), "int4": (1 / 2 + 2 / 32, 32)}
_FLOAT32_FORMAT = (4, 64)
_PANEL_WIDTH = 32  # The CPU kernels pad a matrix's outputs to a multiple of this.
# A Q4_K_M file mixes several types, which average out below Q5_0 in all but the smallest models.
_COMMON_GGUFS = {"Q8_0": GGML_SCHEMES["Q8_0"], "Q4_K_M": GGML_SCHEMES["Q5_0"]}
_MIN_NAMED_SHARE = 0.01  # The types of norms and biases hold less of the model than this.


@lru_cache(maxsize=64)
def trace_sizes(checkpoint: Checkpoint) -> ModelSizes:
    return compute_model_sizes(build_model_definition(checkpoint))


def is_prequantized(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint's author chose its precision. That includes a 16-bit GGUF file."""
    return checkpoint.format == "gguf" or checkpoint.shape.quantization is not None


def find_float_type(checkpoint: Checkpoint) -> str | None:
    """Return the floating-point type of most of the weights, or None if they are quantized."""
    scheme = checkpoint.stored_types[0].scheme
    return scheme.code_type if scheme and scheme.code_type in _FLOAT_BYTES else None


def count_stored_bytes(checkpoint: Checkpoint) -> int:
    return sum(each.stored_bytes for each in checkpoint.stored_types)


def has_unquantized_layers(checkpoint: Checkpoint) -> bool:
    """Whether a quantized text model in safetensors leaves many of its layers' weights as floats.

    gpt-oss does so with its attention, which is then most of what each token reads.
    """
    if not checkpoint.shape.quantization or checkpoint.shape.task != "text":
        return False
    sizes = trace_sizes(checkpoint)
    floats = sum(each.num_weights for each in checkpoint.stored_types if _is_float(each))
    in_layers = floats - sizes.num_vocabulary_parameters - _count_float32_parameters(sizes)
    return in_layers > _MIN_NAMED_SHARE * sizes.num_parameters


@lru_cache(maxsize=256)
def count_weights_bytes(checkpoint: Checkpoint, precision: str) -> int:
    """Return the memory that the weights take once they are loaded in `precision`.

    Only what the model's forward pass uses is counted, which leaves out any vision tower or
    multi-token prediction head.
    """
    return count_loaded_bytes(checkpoint, trace_sizes(checkpoint), precision)


def count_loaded_bytes(checkpoint: Checkpoint, sizes: ModelSizes, precision: str) -> int:
    """Count the weights of `sizes`. Routers are float32, as are norms and biases on the CPU."""
    if precision in _FLOAT_BYTES:
        num_router_weights = sum(m.num_weights for m in sizes.matrices if m.min_bits == 32)
        num_others = sizes.num_parameters - num_router_weights
        return num_others * _FLOAT_BYTES[precision] + 4 * num_router_weights
    num_float32 = _count_float32_parameters(sizes)
    own = _INTEGER_FORMATS.get(precision) or _average_stored_format(
        checkpoint, num_float32, quantizes_floats=precision == "mixed"
    )
    total_bytes = 4.0 * (sizes.num_parameters - sum(spec.num_weights for spec in sizes.matrices))
    for spec in sizes.matrices:
        weight_bytes, group_size = own
        is_stored = precision not in _INTEGER_FORMATS
        if spec.min_bits == 32 or (is_stored and _is_transposed_from_codes(checkpoint, spec)):
            weight_bytes, group_size = _FLOAT32_FORMAT
        elif precision == "int4" and spec.min_bits > 4:
            weight_bytes, group_size = _INTEGER_FORMATS["int8"]
        num_parts = spec.out_features // spec.output_width  # A gate is packed by itself.
        num_rows = spec.num_experts * num_parts * round_up(spec.output_width, _PANEL_WIDTH)
        total_bytes += num_rows * round_up(spec.in_features, group_size) * weight_bytes
        # Each input column of a converted matrix has a float32 scale. The totals by type do not
        # show which matrices `mixed` converts, so all of them are counted.
        if precision != "stored" and spec.min_bits < 32:
            total_bytes += 4 * round_up(spec.in_features, group_size)
    return int(total_bytes)


def list_smaller_ggufs(checkpoint: Checkpoint) -> list[tuple[str, Checkpoint]]:
    """Name the common GGUF files that would take less memory, each with a checkpoint to plan."""
    if checkpoint.format != "gguf":
        return []
    num_weights, variants = sum(each.num_weights for each in checkpoint.stored_types), []
    for name, scheme in _COMMON_GGUFS.items():
        stored = StoredType(
            name, num_weights, int(num_weights * scheme.bits_per_weight / 8), scheme
        )
        if NOTABLE_GROWTH * stored.stored_bytes < count_weights_bytes(checkpoint, "stored"):
            variants.append((name, replace(checkpoint, stored_types=(stored,))))
    return variants


def explain_stored_weights(checkpoint: Checkpoint, precision: str) -> Iterator[str]:
    """Name the types that the CPU kernels use as they are, and say what the others cost."""
    total = sum(each.num_weights for each in checkpoint.stored_types)
    exact = [each for each in checkpoint.stored_types if not each.is_widened]
    widened = [each for each in checkpoint.stored_types if each.is_widened]
    if precision == "mixed" and (floats := list(filter(_is_float, exact))):
        exact = [each for each in exact if each not in floats]
        size = format_size(count_weights_bytes(checkpoint, "stored"))
        yield (
            f"The {_join_names(floats[:1])} matrices are quantized to int8. --precision stored "
            f"keeps them exact, and the weights then take {size}."
        )
    if named := [each for each in exact if each.num_weights >= _MIN_NAMED_SHARE * total]:
        yield f"The {_join_names(named)} weights keep their stored values, with no second rounding."
    if padded := [t for t in named if _count_packed_bytes([t]) > NOTABLE_GROWTH * t.stored_bytes]:
        yield (
            f"The CPU kernels keep {_join_names(padded)} in wider codes than the checkpoint does, "
            f"so {_describe_growth(padded)}."
        )
    if widened:
        yield (
            f"The CPU kernels cannot use {_join_names(widened)} as stored. Those weights are "
            f"widened to int8 as they load, so {_describe_growth(widened)}."
        )


def explain_conversion(checkpoint: Checkpoint, precision: str, *, uses_torch: bool) -> str:
    """Say what it costs to load a pre-quantized checkpoint in another type."""
    loaded = format_size(count_weights_bytes(checkpoint, precision))
    stored = format_size(count_stored_bytes(checkpoint))
    cost = f"they take {loaded}" + (f" in place of the stored {stored}" if loaded != stored else "")
    if uses_torch:
        is_dense = find_float_type(checkpoint) is not None
        action = "loads the weights in" if is_dense else "dequantizes the weights to"
        return f"PyTorch {action} {precision}, and {cost}."
    action = "converts the weights" if precision == "float32" else "rounds the weights again"
    return f"--precision {precision} {action}, and {cost}. Leave it out to keep them as stored."


def _is_float(stored: StoredType) -> bool:
    return stored.scheme is not None and stored.scheme.code_type in _FLOAT_BYTES


def _is_transposed_from_codes(checkpoint: Checkpoint, spec: LinearSpec) -> bool:
    """Quantized rows cannot be transposed, so they load as float32. A GGUF has them transposed."""
    is_transposed = any(rows.is_transposed for rows in spec.fused.values())
    return is_transposed and checkpoint.shape.quantization is not None


def _count_float32_parameters(sizes: ModelSizes) -> int:
    return sizes.num_parameters - sum(m.num_weights for m in sizes.matrices if m.min_bits < 32)


def _average_stored_format(
    checkpoint: Checkpoint, num_float32: int, *, quantizes_floats: bool
) -> tuple[float, int]:
    """Average the stored types of the matrices. The other parameters have the widest types."""
    widths = [(t.scheme.bits_per_weight / 8, t) for t in checkpoint.stored_types if t.scheme]
    total_bytes, total_weights = 0.0, 0
    for weight_bytes, stored in sorted(widths, key=lambda pair: -pair[0]):
        num_weights = max(0, stored.num_weights - num_float32)
        num_float32 -= stored.num_weights - num_weights
        is_quantized = quantizes_floats and _is_float(stored)
        total_bytes += num_weights * (_INTEGER_FORMATS["int8"][0] if is_quantized else weight_bytes)
        total_weights += num_weights
    return total_bytes / max(1, total_weights), 32


def _count_packed_bytes(types: Sequence[StoredType]) -> int:
    return int(sum(t.num_weights * t.scheme.bits_per_weight / 8 for t in types if t.scheme))


def _describe_growth(types: Sequence[StoredType]) -> str:
    stored = format_size(sum(each.stored_bytes for each in types))
    return f"they take {format_size(_count_packed_bytes(types))} in place of {stored}"


def _join_names(types: Sequence[StoredType]) -> str:
    *others, last = dict.fromkeys(each.name for each in types)
    return f"{', '.join(others)} and {last}" if others else last

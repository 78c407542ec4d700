"""A decoder's shape from its config.json, refined by its safetensors headers."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from berth.checkpoints.dimensions import DecoderDimensions, EncoderDimensions, any_key
from berth.checkpoints.layers import KNOWN_LAYER_TYPES, build_layer, expert_width, get_layer_type
from berth.checkpoints.normalize import normalize_config
from berth.checkpoints.quantization import QuantizationConfig
from berth.checkpoints.safetensors_files import FLOAT_DTYPES, TensorEntry
from berth.checkpoints.shape import LayerShape, MatrixRole, ModelShape, Quantization
from berth.errors import InputError
from berth.utils.files import validate_file
from berth.utils.validation import Json, JsonSection

ENCODER_TENSOR = re.compile(r"visual|vision|audio|projector|^mlp1\.")
_LAYER_INDEX = re.compile(r"(?:^|\.)(?:layers|h|blocks|blk)\.([0-9]{1,6})\.")
_DRAFT_VOCABULARY = re.compile(r"embed_tokens|shared_head[._]head")
_GATED_ENCODERS = ("pixtral", "gemma4_vision")


class _OuterConfig(JsonSection):
    """The parts of a config that lie outside its language model."""

    is_encoder_decoder: bool = False
    vision_config: EncoderDimensions | None = None
    audio_config: EncoderDimensions | None = None
    quantization: QuantizationConfig | None = any_key(
        "quantization_config", "compression_config", default=None
    )


def shape_from_config(config: Json, path: Path) -> tuple[ModelShape, list[str]]:
    """Return the shape, and a warning for each assumption behind it. Errors name `path`."""
    section = normalize_config(config)
    outer = validate_file(_OuterConfig, section | config, path)
    if outer.is_encoder_decoder:
        message = f"{path} describes an encoder-decoder, and of those Berth serves only Whisper."
        raise InputError(message, code="unsupported_model")
    dims = validate_file(DecoderDimensions, section, path)
    layers = [build_layer(dims, index) for index in range(dims.num_layers)]
    layer_types = {get_layer_type(dims, index) for index in range(dims.num_layers)}
    warnings = [
        f"Berth does not know layers of type {name[:40]!r}, and sizes them as full attention."
        for name in sorted(layer_types.difference(KNOWN_LAYER_TYPES))[:4]
    ]

    quant_config = outer.quantization
    quantization = quant_config.to_quantization() if quant_config else None
    if quant_config and quantization:
        unquantized = set(quant_config.find_unquantized())
        layers = [_mark_unquantized(layer, i, unquantized) for i, layer in enumerate(layers)]
    elif quant_config:
        method = quant_config.quant_method[:40]
        warnings.append(f"Berth does not know quantization {method!r}, so the size may be wrong.")

    rope, context = dims.rope, dims.context
    if rope.rope_type == "yarn":
        context = max(context, int(rope.factor * rope.original_max_position_embeddings))
    rope_positions = context * rope.factor if rope.rope_type in ("linear", "dynamic") else context
    rotary_fraction = min(1, dims.partial_rotary_factor, rope.partial_rotary_factor)
    rotary_size = dims.qk_rope_head_dim or dims.head_size * rotary_fraction
    matrices = [matrix for layer in layers for matrix in layer.matrices]
    mlp_widths = (m.in_features for m in matrices if m.role in ("mlp", "shared_expert"))
    num_experts = dims.num_experts if any(m.role == "expert" for m in matrices) else 0
    encoders = filter(None, (outer.vision_config, outer.audio_config))
    per_layer_inputs = dims.num_layers * dims.hidden_size_per_layer_input
    return ModelShape(
        format="safetensors",
        family=dims.family,
        context=context,
        vocab_size=dims.vocab_size,
        hidden_size=dims.hidden_size,
        layers=tuple(layers),
        tied_embeddings=dims.tied_embeddings,
        mlp_width=max(mlp_widths, default=0),
        num_experts=num_experts,
        active_experts=min(dims.active_experts, num_experts),
        expert_width=expert_width(dims) if num_experts else 0,
        dtype=dims.dtype.removeprefix("torch."),
        quantization=quantization,
        cache_dtype="fp8" if quant_config and quant_config.kv_cache_scheme else None,
        stated_context=dims.context,
        rope_values=int(rope_positions * rotary_size),
        other_embedding_params=dims.vocab_size_per_layer_input * per_layer_inputs,
        encoder_params=sum(_count_encoder_params(each, dims.hidden_size) for each in encoders),
    ), warnings


def read_quantization(config: Json, path: Path) -> Quantization | None:
    """Return the quantization of a model that is not a decoder. Errors name `path`."""
    quant_config = validate_file(_OuterConfig, config, path).quantization
    return quant_config.to_quantization() if quant_config else None


def _mark_unquantized(
    layer: LayerShape, index: int, unquantized: set[tuple[MatrixRole, int | None]]
) -> LayerShape:
    roles = {m.role for m in layer.matrices if {(m.role, index), (m.role, None)} & unquantized}
    matrices = (replace(matrix, unquantized=matrix.role in roles) for matrix in layer.matrices)
    return replace(layer, matrices=tuple(matrices))


def _count_encoder_params(encoder: EncoderDimensions, text_hidden_size: int) -> int:
    """Count the parameters of a vision or audio encoder, with its projectors."""
    hidden = encoder.hidden_size
    is_gated = encoder.hidden_act == "silu" or encoder.model_type in _GATED_ENCODERS
    mlp_rows = (3 if is_gated else 2) * (encoder.intermediate_size or 4 * hidden)
    merged = hidden * encoder.spatial_merge_size**2
    projectors = (1 + len(encoder.deepstack_visual_indexes)) * merged * (merged + text_hidden_size)
    return encoder.num_layers * hidden * (4 * hidden + mlp_rows) + projectors


def is_draft_tensor(name: str, shape: ModelShape) -> bool:
    """Whether a text model's tensor is in its head for multi-token prediction (MTP)."""
    layer = _LAYER_INDEX.search(name)
    is_after_last_layer = layer is not None and int(layer[1]) >= len(shape.layers)
    return shape.task == "text" and ("mtp" in name or is_after_last_layer)


def is_own_draft_tensor(name: str, shape: ModelShape) -> bool:
    """Whether a tensor is in that head, and is not its copy of the embedding or the LM head."""
    return is_draft_tensor(name, shape) and not _DRAFT_VOCABULARY.search(name)


def refine_shape(shape: ModelShape, tensors: Mapping[str, TensorEntry]) -> ModelShape:
    """Make the shape's totals agree with the headers. Every float counts as two bytes."""
    encoder_bytes = layer_bytes = 0
    for name, tensor in tensors.items():
        is_float = tensor.dtype in FLOAT_DTYPES
        size_bytes = math.prod(tensor.shape) * 2 if is_float else tensor.size_bytes
        if ENCODER_TENSOR.search(name):
            encoder_bytes += size_bytes
        elif _LAYER_INDEX.search(name) and not is_draft_tensor(name, shape):
            layer_bytes += size_bytes
    if not layer_bytes:
        return shape
    estimated_bytes = sum(
        2 * x.other_params + sum(m.num_params * shape.bytes_per_param(m, 2) for m in x.matrices)
        for x in shape.layers
    )
    layer_scale = layer_bytes / estimated_bytes
    return replace(shape, layer_scale=layer_scale, encoder_params=encoder_bytes // 2)

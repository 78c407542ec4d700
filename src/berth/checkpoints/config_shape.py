"""A model's shape from its `config.json`, refined by its safetensors headers."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from berth.checkpoints import layers
from berth.checkpoints.dimensions import Dimensions, Tower, decoder_section
from berth.checkpoints.quantization import QuantizationConfig
from berth.checkpoints.safetensors_files import TensorEntry
from berth.checkpoints.shape import LayerShape, ModelShape
from berth.errors import InputError
from berth.utils.files import validate_file

_FLOATS = ("F64", "F32", "F16", "BF16")
_TOWER_TENSOR = re.compile(r"visual|vision|audio|projector|^mlp1\.")
_GATED_TOWERS = ("pixtral", "gemma4_vision")


class _Outer(BaseModel):
    is_encoder_decoder: bool | None = False
    vision_config: Tower | None = None
    audio_config: Tower | None = None
    quantization_config: QuantizationConfig | None = Field(
        None, validation_alias=AliasChoices("quantization_config", "compression_config")
    )


def shape_from_config(config: dict[str, Any], path: Path) -> tuple[ModelShape, list[str]]:
    """The shape, and a warning for each guess that it rests on."""
    section = decoder_section(config)
    outer = validate_file(_Outer, section | config, path)
    if outer.is_encoder_decoder:
        raise InputError(
            f"{path} describes an encoder-decoder, and of those Berth serves only Whisper."
        )
    dims = validate_file(Dimensions, section, path)
    built = [layers.build_layer(dims, index) for index in range(dims.layers)]
    kinds = {layers.kind_of(dims, index) for index in range(dims.layers)}
    warnings = [
        f"Layers of type {kind[:40]!r} are new to Berth, and are sized as full attention."
        for kind in sorted(kinds.difference(layers.KNOWN_KINDS))[:4]
    ]

    quantised = outer.quantization_config
    scheme = quantised.scheme() if quantised else None
    if quantised and scheme:
        exempt = set(quantised.exemptions())
        built = [_with_exemptions(layer, index, exempt) for index, layer in enumerate(built)]
    elif quantised:
        method = quantised.quant_method[:40]
        warnings.append(f"Quantisation {method!r} is new to Berth, so its size may be off.")

    rope = dims.rope
    stretched = int(rope.factor * rope.original_max_position_embeddings)
    context = max(dims.context, stretched) if rope.kind == "yarn" else dims.context
    positions = context * rope.factor if rope.kind in ("linear", "dynamic") else context
    rotary_share = min(1, dims.partial_rotary_factor, rope.partial_rotary_factor)
    rotary_size = dims.qk_rope_head_dim or dims.head_size * rotary_share
    widths = (
        m.in_features for x in built for m in x.matrices if m.role in ("mlp", "shared_expert")
    )
    routed = any(matrix.role == "expert" for layer in built for matrix in layer.matrices)
    towers = [tower for tower in (outer.vision_config, outer.audio_config) if tower]
    per_layer_inputs = dims.layers * dims.hidden_size_per_layer_input
    return ModelShape(
        "safetensors",
        dims.family,
        context,
        dims.vocab_size,
        dims.hidden_size,
        tuple(built),
        dims.tied,
        mlp_width=max(widths, default=0),
        num_experts=dims.experts * routed,
        active_experts=min(dims.active_experts, dims.experts) * routed,
        expert_width=layers.expert_width(dims) * routed,
        dtype=dims.dtype.removeprefix("torch."),
        quantization=scheme,
        cache_dtype="fp8" if quantised and quantised.kv_cache_scheme else None,
        stated_context=dims.context,
        rope_values=int(positions * rotary_size),
        other_embedding_params=dims.vocab_size_per_layer_input * per_layer_inputs,
        encoder_params=sum(_tower_weights(tower, dims.hidden_size) for tower in towers),
    ), warnings


def _with_exemptions(layer: LayerShape, index: int, exempt: set[Any]) -> LayerShape:
    matrices = (
        replace(matrix, unquantized=bool({(matrix.role, index), (matrix.role, None)} & exempt))
        for matrix in layer.matrices
    )
    return replace(layer, matrices=tuple(matrices))


def _tower_weights(tower: Tower, text_size: int) -> int:
    size = tower.hidden_size
    gated = tower.hidden_act == "silu" or tower.model_type in _GATED_TOWERS
    mlp = (3 if gated else 2) * (tower.intermediate_size or 4 * size)
    merged = size * tower.spatial_merge_size**2
    projectors = (1 + len(tower.deepstack_visual_indexes)) * merged * (merged + text_size)
    return tower.layers * size * (4 * size + mlp) + projectors


def refined(shape: ModelShape, tensors: Mapping[str, TensorEntry]) -> ModelShape:
    """Makes the totals agree with the headers, counting floats at two bytes whatever is stored."""
    tower_bytes = layer_bytes = 0
    for name, tensor in tensors.items():
        layer = re.search(r"(?:^|\.)(?:layers|h|blocks)\.([0-9]{1,6})\.", name)
        size_bytes = math.prod(tensor.shape) * 2 if tensor.dtype in _FLOATS else tensor.size_bytes
        if _TOWER_TENSOR.search(name):
            tower_bytes += size_bytes
        elif layer and int(layer[1]) < len(shape.layers) and "mtp" not in name:
            layer_bytes += size_bytes  # layers that only draft tokens are not loaded
    if not layer_bytes:
        return shape
    estimate = sum(
        2 * layer.other_params
        + sum(m.num_params * shape.bytes_per_param(m, 2) for m in layer.matrices)
        for layer in shape.layers
    )
    return replace(shape, layer_scale=layer_bytes / estimate, encoder_params=tower_bytes // 2)

"""Stands in for the model registry."""

import re
from pathlib import Path
from types import SimpleNamespace as N

from berth.checkpoints import bert
from berth.checkpoints.checkpoint import Checkpoint
from berth.checkpoints.config import CONFIG_FILE, read_config, text_section
from berth.errors import InputError
from berth.utils.files import read_json

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "phi3", "gemma3_text")
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
_UNSUPPORTED_KEYS = (
    "final_logit_softcapping",
    "attn_logit_softcapping",
    "use_bidirectional_attention",
)
_MAX_HEAD_SIZE = 256
MODEL_TYPES = FAMILIES


def builtin_objection(source: Checkpoint) -> str | None:
    """Why the engine cannot run the model. Only config.json need have been downloaded."""
    if source.shape.format == "gguf":
        return "it is a GGUF"
    if source.shape.speech:
        quantised = read_json(source.path / CONFIG_FILE).get("quantization_config")
        return "it is already quantised" if quantised else None
    try:
        return (_unsupported_embedder if source.shape.is_embedding else _unsupported)(source.path)
    except InputError as error:  # another engine may be less particular
        return str(error).rstrip(".")


def _unsupported(folder: Path) -> str | None:
    raw = read_json(folder / CONFIG_FILE)
    if (text := text_section(raw)).get("model_type") not in FAMILIES:
        return f"its model_type is {raw.get('model_type')!r}, not one of {', '.join(FAMILIES)}"
    if raw.get("quantization_config") or raw.get("quantization"):
        return "it is already quantised. Name the original, and Berth rounds it to int8 as it loads"
    config = read_config(folder)
    rope = config.rope_parameters
    if rope.rope_type not in _ROPE_TYPES:
        return f"its rope_type is {rope.rope_type!r}, not one of {', '.join(_ROPE_TYPES)}"
    if config.head_size % 2 or not 0 < config.head_size <= _MAX_HEAD_SIZE:
        return f"its head_dim is {config.head_size}, not an even number up to {_MAX_HEAD_SIZE}"
    if config.rotary_size % 2 or not 0 < config.rotary_size <= config.head_size:
        return f"its heads would turn {config.rotary_size} of {config.head_size} dimensions"
    if config.model_type != "phi3" and rope.partial_rotary_factor != 1:
        return f"its partial_rotary_factor is {rope.partial_rotary_factor}, not 1"
    usual = ("gelu_pytorch_tanh",) if config.model_type == "gemma3_text" else ("silu", "swish")
    if config.hidden_act not in usual:
        return f"its hidden_act is {config.hidden_act!r}, not {usual[0]}"
    if key := next(filter(text.get, _UNSUPPORTED_KEYS), None):
        return f"it has {key}"
    return None


def _unsupported_embedder(folder: Path) -> str | None:
    if (family := read_json(folder / CONFIG_FILE).get("model_type")) not in bert.FAMILIES:
        return f"it gives embeddings, and is {family!r}, not one of {', '.join(bert.FAMILIES)}"
    config = bert.read_bert_config(folder)
    bert.read_pooling(folder)
    if any(re.search("Classification|QuestionAnswering", name) for name in config.architectures):
        return "it classifies, and gives no embeddings"
    if (config.hidden_act, config.position_embedding_type) != ("gelu", "absolute"):
        return f"it has {config.hidden_act} and {config.position_embedding_type} positions"
    too_wide = config.hidden_size > config.num_attention_heads * _MAX_HEAD_SIZE
    return f"its heads are wider than {_MAX_HEAD_SIZE}" if too_wide else None


def unsupported_reason(checkpoint):
    return checkpoint.builtin_objection or (
        builtin_objection(checkpoint) if checkpoint.path.exists() else None
    )


def load_model(checkpoint):
    return checkpoint.shape


def profile_model(shape):
    speech = shape.speech
    widest = max(
        (m.out_features for x in shape.layers for m in x.matrices), default=shape.hidden_size
    )
    return N(
        hidden_size=shape.hidden_size,
        num_vocabulary_parameters=shape.vocab_size
        * shape.hidden_size
        * (2 - shape.tied_embeddings),
        kv_caches=[
            N(num_kv_heads=x.attention.kv_heads, head_size=x.attention.key_size)
            for x in shape.layers
            if x.attention
        ],
        max_activation_width=shape.mlp_width if shape.is_embedding else widest,
        encoder_positions=1500 if speech else 0,
        max_encoder_activation_width=(speech.encoder_values // 1500 - 16 * shape.hidden_size) // 2
        if speech
        else 0,
        cross_kv_values=speech.cross_kv_values if speech else 0,
    )

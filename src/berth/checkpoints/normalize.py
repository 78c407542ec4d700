"""The first step in reading a decoder's config.json, shared by the planner and the model code.

transformers leaves a key out of the file when it equals its family's default, nests the language
model inside a multimodal config, and ignores some keys in some families. Resolving all of that in
one place means that a model is sized from the same numbers that it runs with.
"""

from collections.abc import Mapping
from typing import Any

from berth.utils.validation import Json

_TIED = {"tie_word_embeddings": True}
_GEMMA = _TIED | {"head_dim": 256, "vocab_size": 256000}
_GEMMA3 = _GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208}
_GEMMA3 |= {"sliding_window": 4096, "sliding_window_pattern": 6, "max_position_embeddings": 131072}
_GEMMA4 = _GEMMA3 | {"vocab_size": 262144, "vocab_size_per_layer_input": 262144}
_MISTRAL = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = {"use_sliding_window": False, "max_position_embeddings": 32768}
_QWEN_WINDOW = {"sliding_window": 4096, "max_window_layers": 28}
_QWEN_HYBRID: Json = {"full_attention_interval": 4, "attn_output_gate": True, "head_dim": 256}
_QWEN_HYBRID |= {"partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4}
_QWEN_HYBRID |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128}
_QWEN_HYBRID |= {"linear_num_value_heads": 32, "linear_value_head_dim": 128}
_QWEN_HYBRID_MOE = _QWEN_HYBRID | {"num_key_value_heads": 2, "intermediate_size": 5632}
_QWEN_HYBRID_MOE |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_LFM2 = _TIED | {"num_key_value_heads": 8, "max_position_embeddings": 128000, "conv_L_cache": 3}
_GPT_OSS = {"sliding_window": 128, "sliding_window_pattern": 2, "max_position_embeddings": 131072}
_GPT_OSS |= {"head_dim": 64, "num_key_value_heads": 8}
# What transformers assumes for a missing key, for the keys that affect a model's size.
_FAMILY_DEFAULTS: dict[str, Json] = {
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4 | {"sliding_window": 512, "hidden_size_per_layer_input": 256},
    "gemma4_unified": _GEMMA4 | {"sliding_window": 1024, "max_position_embeddings": 262144},
    "cohere2": _TIED | {"sliding_window_pattern": 4},
    "gpt_oss": _GPT_OSS,
    "lfm2": _LFM2 | {"block_auto_adjust_ff_dim": True},
    "lfm2_moe": _LFM2 | {"num_dense_layers": 2},
    "mistral": _MISTRAL,
    "ministral3": {"head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 262144},
    "mixtral": _MISTRAL | {"sliding_window": None, "num_local_experts": 8},
    "nemotron_h": {"num_key_value_heads": 8, "max_position_embeddings": 4096},
    "phi3": {"max_position_embeddings": 4096},
    "qwen2": _QWEN_WINDOW,
    "qwen3": _QWEN_WINDOW | {"head_dim": 128},
    "qwen3_moe": _QWEN_WINDOW | {"num_key_value_heads": 4, "intermediate_size": 6144},
    "qwen3_5": _QWEN_HYBRID | {"num_key_value_heads": 4},
    "qwen3_5_moe": _QWEN_HYBRID_MOE | {"num_experts": 256, "num_experts_per_tok": 8},
    "qwen3_next": _QWEN_HYBRID_MOE | {"num_experts": 512, "num_experts_per_tok": 10},
    **dict.fromkeys(["cohere", "gpt2", "gpt_bigcode", "opt", "bloom", "falcon"], _TIED),
    "starcoder2": _TIED,
}
# A nested Llama or Mistral config omits even these, if they equal the defaults.
_LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
_LLAMA_7B |= {"num_attention_heads": 32, "vocab_size": 32000}
# These families behave as if the keys had these values, whatever the file says.
_ALWAYS_SLIDING = {"use_sliding_window": True, "max_window_layers": 0}
_FAMILY_OVERRIDES: dict[str, Json] = {
    "llama": {"sliding_window": None},
    "qwen3_moe": {"max_window_layers": 0},
    "ministral3": _ALWAYS_SLIDING | {"layer_types": None},
    **dict.fromkeys(["mistral", "mixtral", "phi3", "gemma3"], _ALWAYS_SLIDING),
    **dict.fromkeys(["gemma4", "gemma4_unified"], _ALWAYS_SLIDING),
}
_INHERITED_KEYS = ("model_type", "dtype", "torch_dtype", "tie_word_embeddings", "vocab_size")


def normalize_config(config: Mapping[str, Any], defaults: Mapping[str, Any] = {}) -> Json:
    """Return the language model's own keys, with its family's defaults and overrides applied.

    `defaults` adds the caller's defaults, for keys that do not affect the model's size.
    """
    nested = (config.get(key) for key in ("text_config", "llm_config", "language_config"))
    section = next((value for value in nested if isinstance(value, dict)), config)
    family = str(section.get("model_type") or config.get("model_type")).removesuffix("_text")
    result = dict(defaults)
    if section is not config and family in ("llama", "mistral"):
        result |= _LLAMA_7B
    if family.startswith("qwen"):
        result |= _QWEN
    result |= _FAMILY_DEFAULTS.get(family, {})
    if isinstance(layer_types := section.get("layers_block_type"), list):
        result["num_hidden_layers"] = len(layer_types)
    result |= {key: config[key] for key in _INHERITED_KEYS if config.get(key) is not None}
    return {**result, **section, **_FAMILY_OVERRIDES.get(family, {})}

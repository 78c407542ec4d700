"""Finds the model class for a checkpoint, and says whether the built-in engine can run it."""

from pkgutil import resolve_name
from typing import Any

from berth.checkpoints.checkpoint import Checkpoint
from berth.checkpoints.normalize import normalize_config
from berth.errors import InputError
from berth.models.base import Model

# The `model_type` at the top of config.json, and its class in this package.
_MODEL_CLASSES = {
    "llama": "llama:LlamaModel",
    "mistral": "mistral:MistralModel",
    "mixtral": "mixtral:MixtralModel",
    "ministral3": "ministral3:Ministral3Model",
    "qwen2": "qwen2:Qwen2Model",
    "qwen3": "qwen3:Qwen3Model",
    "qwen3_moe": "qwen3_moe:Qwen3MoeModel",
    "qwen3_5": "qwen3_5:Qwen35Model",
    "qwen3_5_text": "qwen3_5:Qwen35Model",
    "qwen3_5_moe": "qwen3_5:Qwen35MoeModel",
    "qwen3_5_moe_text": "qwen3_5:Qwen35MoeModel",
    "qwen3_next": "qwen3_next:Qwen3NextModel",
    "phi3": "phi3:Phi3Model",
    "gemma3": "gemma3:Gemma3Model",
    "gemma3_text": "gemma3:Gemma3Model",
    "gemma4": "gemma4:Gemma4Model",
    "gemma4_text": "gemma4:Gemma4Model",
    "gemma4_unified": "gemma4:Gemma4Model",
    "gemma4_unified_text": "gemma4:Gemma4Model",
    "smollm3": "smollm3:SmolLM3Model",
    "granite": "granite:GraniteModel",
    "granitemoe": "granite:GraniteMoeModel",
    "granitemoehybrid": "granite:GraniteHybridModel",
    "nemotron_h": "nemotron_h:NemotronHModel",
    "lfm2": "lfm2:Lfm2Model",
    "lfm2_vl": "lfm2:Lfm2Model",
    "lfm2_moe": "lfm2:Lfm2MoeModel",
    "gpt_oss": "gpt_oss:GptOssModel",
    "deepseek_v3": "deepseek_v3:DeepseekV3Model",
    "kimi_k2": "deepseek_v3:DeepseekV3Model",
    "glm4_moe_lite": "deepseek_v3:Glm4MoeLiteModel",
    "bert": "bert:BertModel",
    "roberta": "bert:BertModel",
    "xlm-roberta": "bert:BertModel",
    "whisper": "whisper:WhisperModel",
}
MODEL_TYPES = tuple(_MODEL_CLASSES)
# Multimodal models that are built on several families, so that only `text_config` says which.
_WRAPPER_TYPES = (
    "kimi_k25",
    "mistral3",
    "nemotron_h_omni",
    "NemotronH_Nano_Omni_Reasoning_V3",
    "NemotronH_Nano_VL_V2",
)


def get_model_class(model_type: str) -> type[Model]:
    model_class: type[Model] = resolve_name(f"berth.models.{_MODEL_CLASSES[model_type]}")
    return model_class


def unsupported_reason(checkpoint: Checkpoint) -> str | None:
    """Explain why the engine cannot run a checkpoint, in a clause to follow "because".

    This reads no files, so it works before the weights are downloaded and on any machine.
    """
    if checkpoint.unsupported_reason:
        return checkpoint.unsupported_reason
    model_type = _read_model_type(checkpoint)
    if model_type not in MODEL_TYPES:
        return f"its model_type is {model_type!r}, not one of {', '.join(MODEL_TYPES)}"
    model_class = get_model_class(model_type)
    if model_class.task != checkpoint.shape.task:
        return f"its task is {checkpoint.shape.task}, which is not supported for {model_type}"
    try:
        return checkpoint.parse_config(model_class.config_class).unsupported_reason()
    except InputError as error:  # another engine may accept this config
        return str(error).rstrip(".")


def build_model_definition(checkpoint: Checkpoint) -> Model:
    """Declare a checkpoint's layers from its config. An executor loads their weights later."""
    if reason := unsupported_reason(checkpoint):
        message = f"The built-in engine cannot run {checkpoint.name}, because {reason}."
        raise InputError(message, code="unsupported_model")
    model_class = get_model_class(_read_model_type(checkpoint))
    return model_class(checkpoint.parse_config(model_class.config_class))


def _read_model_type(checkpoint: Checkpoint) -> Any:
    config = checkpoint.model_config
    is_wrapper = config.get("model_type") in _WRAPPER_TYPES
    return (normalize_config(config) if is_wrapper else config).get("model_type")

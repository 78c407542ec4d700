"""The generation defaults in a GGUF's header."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from berth.checkpoints.checkpoint import GenerationDefaults
from berth.checkpoints.gguf_translation import UnsupportedGguf
from berth.utils.validation import Json, describe_error

# Each sampling setting's key under `general.sampling`, and llama.cpp's default. Most files have no
# such keys, and these defaults make a file sample alike on both engines.
_SAMPLING_KEYS = {
    "temperature": ("temp", 0.8),
    "top_k": ("top_k", 40),
    "top_p": ("top_p", 0.95),
    "min_p": ("min_p", 0.05),
    "repetition_penalty": ("penalty_repeat", 1),
}


def read_generation_defaults(
    metadata: Mapping[str, Any], end_token_ids: Sequence[int]
) -> GenerationDefaults:
    """Return the defaults of a header that has passed `check_sampling_keys`."""
    return GenerationDefaults.model_validate(_read_fields(metadata, end_token_ids))


def check_sampling_keys(metadata: Mapping[str, Any]) -> None:
    """Raise UnsupportedGguf for a sampler or a value that the built-in engine does not have."""
    for key in ("general.sampling.mirostat", "general.sampling.xtc_probability"):
        if metadata.get(key):
            raise UnsupportedGguf(f"its {key} turns on a sampler that only llama.cpp has")
    fields = _read_fields(metadata, ())
    try:
        GenerationDefaults.model_validate(fields)
    except ValidationError as error:
        field, problem = describe_error(error, fields)
        raise UnsupportedGguf(f"its default {field} {problem}") from error


def _read_fields(metadata: Mapping[str, Any], end_token_ids: Sequence[int]) -> Json:
    listed = metadata.get("tokenizer.ggml.eos_token_ids")  # Ollama writes this list.
    more_ids = [i for i in listed if i not in end_token_ids] if isinstance(listed, list) else []
    fields: Json = {"eos_token_id": [*end_token_ids, *more_ids]}
    fields["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens")
    for name, (key, default) in _SAMPLING_KEYS.items():
        value = metadata.get(f"general.sampling.{key}", default)
        # A negative number turns a setting off, as 0 does. In the file's float32, 0.6 is inexact.
        fields[name] = round(max(value, 0), 6) if isinstance(value, int | float) else value
    return fields

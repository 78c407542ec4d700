"""The request fields that only llama-server knows, and the values that are safe from any client.

llama-server trusts these values. It aborts on an unknown `mirostat`, and allocates a buffer as long
as `repeat_last_n`. Left out on purpose are `id_slot`, which names another client's cache,
`n_discard`, `backend_sampling`, and `grammar_triggers`, whose regexes can stall every request.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from berth.protocol.errors import FieldError
from berth.protocol.fields import Integer
from berth.protocol.spellings import TEXT_LOGIT_BIAS
from berth.utils.validation import Json

_MAX_BIAS = 100
_MAX_TEXT_BIASES = 4096
_MAX_BIASED_TEXT_CHARS = 256
_WINDOW_FIELDS = ("repeat_last_n", "dry_penalty_last_n")  # -1 stands for the whole context.

_Number = Annotated[float, Field(ge=-1e4, le=1e4)]
_Weight = Annotated[float, Field(ge=0, le=1e4)]
_Count = Annotated[Integer, Field(ge=0, lt=2**31)]
_Limit = Annotated[Integer, Field(ge=-1, lt=2**31)]
_Word = Annotated[str, Field(max_length=64)]
_Adapter = Annotated[dict[Literal["id", "scale"], _Count | _Number], Field(min_length=2)]

_GENERATION_TYPES: dict[str, Any] = {
    **dict.fromkeys(("typical_p", "xtc_probability", "xtc_threshold"), _Weight),
    **dict.fromkeys(("dynatemp_range", "dynatemp_exponent"), _Weight),
    **dict.fromkeys(("dry_multiplier", "dry_base", "mirostat_tau", "mirostat_eta"), _Weight),
    **dict.fromkeys(("top_n_sigma", "adaptive_target"), _Number),
    **dict.fromkeys(("dry_allowed_length", "min_keep", "n_indent", "n_cache_reuse"), _Count),
    **dict.fromkeys((*_WINDOW_FIELDS, "n_keep", "t_max_predict_ms"), _Limit),
    **dict.fromkeys(("thinking_budget_tokens", "reasoning_budget_tokens"), _Limit),
    **dict.fromkeys(("cache_prompt", "timings_per_token", "return_progress"), bool),
    "adaptive_decay": Annotated[float, Field(ge=0, le=0.99)],
    "mirostat": Annotated[Integer, Field(ge=0, le=2)],
    "n_probs": Annotated[Integer, Field(ge=0, le=100)],
    "samplers": Annotated[list[_Word] | str, Field(max_length=32)],
    "dry_sequence_breakers": Annotated[list[_Word], Field(min_length=1, max_length=64)],
    "preserved_tokens": Annotated[list[_Word], Field(max_length=256)],
    "reasoning_format": Literal["none", "auto", "deepseek", "deepseek-legacy"],
    "reasoning_budget_message": Annotated[str, Field(max_length=4096)],
    "lora": Annotated[list[_Adapter], Field(max_length=64)],  # The operator loaded these adapters.
}
GENERATION_OPTIONS = {name: TypeAdapter[Any](kind) for name, kind in _GENERATION_TYPES.items()}
EMBEDDING_OPTIONS = {"embd_normalize": TypeAdapter[Any](Annotated[Integer, Field(ge=-1, le=64)])}
PASSED_FIELDS = frozenset((*GENERATION_OPTIONS, *EMBEDDING_OPTIONS, TEXT_LOGIT_BIAS))


def select_options(
    passed: Json, options: dict[str, TypeAdapter[Any]], context: int
) -> tuple[Json, list[str]]:
    """Return the fields to send, and the names of those that are unsafe or do not apply."""
    selected, ignored = {}, []
    for name, value in passed.items():
        try:
            selected[name] = options[name].validate_python(value, strict=True)
        except (KeyError, ValidationError):
            ignored.append(name)
    for name in _WINDOW_FIELDS:
        if context and not 0 <= selected.get(name, 0) <= context:
            selected[name] = context
    if "reasoning_budget_tokens" in selected:  # Older builds know only this name.
        selected["thinking_budget_tokens"] = selected["reasoning_budget_tokens"]
    return selected, ignored


def read_text_biases(value: Json | list[Any]) -> list[tuple[str | int, float]]:
    """Check a `logit_bias` that has texts, and return its pairs.

    A ban becomes a finite bias, since llama-server aborts if no token has any probability.
    """
    pairs: list[Any] = list(value)
    if isinstance(value, dict):
        pairs = [(int(k) if k.isdecimal() and len(k) < 10 else k, v) for k, v in value.items()]
    biases = []
    for token, bias in pairs:
        is_text = isinstance(token, str) and len(token) <= _MAX_BIASED_TEXT_CHARS
        is_id = type(token) is int and 0 <= token < 2**31
        if not (is_text or is_id) or not (bias is False or type(bias) in (int, float)):
            problem = (
                f"should pair token ids, or texts of up to {_MAX_BIASED_TEXT_CHARS} characters"
            )
            raise FieldError("logit_bias", f"{problem}, with numbers or false.")
        biases.append(
            (token, -_MAX_BIAS if bias is False else max(-_MAX_BIAS, min(bias, _MAX_BIAS)))
        )
    if len(biases) > _MAX_TEXT_BIASES:
        raise FieldError("logit_bias", f"may have at most {_MAX_TEXT_BIASES} entries with texts.")
    return biases

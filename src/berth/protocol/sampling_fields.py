"""The types and ranges of the sampling fields, which every API's requests share."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from berth.protocol.fields import Integer

MAX_BEAM_WIDTH = 64
MAX_CHOICES = 128
MAX_LOGPROBS = 128
UNLIMITED_TOKENS = 2**30  # Like any limit beyond the context, it is lowered to what fits.
RANDOM_SEED = -1
BEAM_WIDTH_FIELDS = ("num_beams", "beam_width", "beam_size")  # three names for one setting
# The lowest and highest values that OpenAI's API, recipes and most engines take.
STANDARD_RANGES = {
    "temperature": (0, 2),
    "top_k": (-1, 2**31),
    **dict.fromkeys(("top_p", "min_p"), (0, 1)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (-2, 2)),
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs"), (0, 20)),
}


def resolve_beam_width(
    requested: int | None, default: int | None, temperature: float | None
) -> int | None:
    """Return the requested beam width, or else the default one.

    A temperature above zero asks for sampling, so it overrides a default width. It never overrides
    a width that the request gives.
    """
    return requested or (None if temperature else default)


def _list_stop_strings(value: object) -> object:
    """Accept one string for a list, and drop empty ones, which come from blank form fields."""
    items = [value] if isinstance(value, str) else value
    return [item for item in items if item != ""] if isinstance(items, list) else items


def _validate_early_stopping(value: object) -> object:
    if not isinstance(value, bool) and value != "never":
        raise ValueError('should be true, false or "never"')
    return value


def _read_token_limit(value: object) -> object:
    """Read llama.cpp's and Ollama's -1 and -2, which both ask for as many tokens as fit."""
    return UNLIMITED_TOKENS if type(value) in (int, float) and value in (-1, -2) else value


def _check_token_id(key: str) -> str:
    if not (key.isascii() and key.isdigit() and len(key) <= 10):
        raise ValueError("should have token ids as its keys")
    return key


BeamWidth = Annotated[Integer, Field(ge=1, le=MAX_BEAM_WIDTH)]
# Outside `STANDARD_RANGES`, llama.cpp reads a setting as off or as extreme, and others refuse it.
SamplerSetting = Annotated[float, Field(ge=-100, le=100)]
EarlyStopping = Annotated[Any, PlainValidator(_validate_early_stopping, bool | Literal["never"])]
TokenLimit = Annotated[Integer, Field(ge=0), BeforeValidator(_read_token_limit)]
TokenIdKey = Annotated[str, AfterValidator(_check_token_id)]
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(fail_fast=True),
    BeforeValidator(_list_stop_strings, str | list[str]),
]

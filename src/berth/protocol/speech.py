"""The request to transcribe or translate audio, whichever API it came through."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from berth.protocol.errors import ApiError, FieldError, shorten
from berth.protocol.fields import TolerantModel
from berth.protocol.languages import find_language_code
from berth.protocol.parsing import validate_request
from berth.protocol.sampling_fields import BEAM_WIDTH_FIELDS, MAX_BEAM_WIDTH, resolve_beam_width
from berth.utils.validation import Json

DEFAULT_SPEECH_BEAM_WIDTH = 5


def _normalize_language(value: object) -> object:
    if not isinstance(value, str):
        return value
    if value.strip().lower() in ("", "auto"):
        return None
    if not (code := find_language_code(value)):
        raise ValueError(f"{shorten(value)!r} is not a Whisper language. Give a code such as en")
    return code


class SpeechRequest(TolerantModel, strict=False):
    """The options of a transcription. Types are lax, since a form sends numbers as text."""

    route: ClassVar[str] = "/transcribe"  # the built-in engine's private route

    model: str | None = None
    task: SkipJsonSchema[Literal["transcribe", "translate"]] = "transcribe"  # set by the front end
    language: Annotated[str | None, BeforeValidator(_normalize_language)] = None
    prompt: str = Field("", max_length=2**16)
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] = Field(default=[])
    return_beams: bool = False
    stream: bool = False

    num_beams: int | None = Field(None, ge=1, le=MAX_BEAM_WIDTH)
    patience: float = Field(1, gt=0, le=10)
    length_penalty: float | None = Field(None, ge=0, le=1)
    temperature: float = Field(0, ge=0, le=1)
    seed: int = Field(0, ge=-(2**63), lt=2**64)
    fallback: bool = True
    condition_on_previous_text: bool = True
    timestamps: bool = True  # False decodes a clip of up to 30 s without timestamp tokens

    user: str | None = None
    chunking_strategy: Literal["auto"] = "auto"

    @classmethod
    def respell(cls, content: Json) -> tuple[Json, dict[str, str]]:
        widths = {key: content[key] for key in BEAM_WIDTH_FIELDS if content.get(key) is not None}
        if len({str(width) for width in widths.values()}) > 1:
            first, *_, last = widths
            raise FieldError(last, f"disagrees with {first}. Send only one of them.")
        others = {key: value for key, value in content.items() if key not in BEAM_WIDTH_FIELDS}
        return others | {"num_beams": next(iter(widths.values()))} if widths else others, {}

    @model_validator(mode="after")
    def _check_response_format(self) -> Self:
        if self.wants_word_timestamps and self.response_format != "verbose_json":
            problem = "can include word only if response_format is verbose_json."
            raise FieldError("timestamp_granularities", problem)
        if self.return_beams and self.response_format != "verbose_json":
            raise FieldError("return_beams", "needs response_format to be verbose_json.")
        if self.stream and self.response_format in ("srt", "vtt"):
            problem = f"cannot be used with the {self.response_format} format. Use verbose_json."
            raise FieldError("stream", problem)
        return self

    @property
    def wants_word_timestamps(self) -> bool:
        return "word" in self.timestamp_granularities

    @property
    def beam_width(self) -> int:
        """The width of the beam search, and the number of samples in a temperature fallback."""
        return resolve_beam_width(self.num_beams, DEFAULT_SPEECH_BEAM_WIDTH, self.temperature) or 1

    @property
    def initial_temperature(self) -> float:
        """The temperature of the first attempt at each window, before any fallback."""
        return 0 if self.beam_width > 1 else self.temperature

    def with_defaults(self, model: str, defaults: Mapping[str, Any]) -> Self:
        """Return a copy that names `model`, with a recipe's `defaults` in the unset fields."""
        update = {key: value for key, value in defaults.items() if key not in self.model_fields_set}
        width = resolve_beam_width(self.num_beams, update.get("num_beams"), self.temperature)
        return self.model_copy(update={**update, "num_beams": width, "model": model})


def invalid_speech_defaults_reason(defaults: Mapping[str, Any]) -> str | None:
    """Return why a speech model's sampling defaults would fail every request, if they would."""
    try:
        unknown = validate_request(SpeechRequest, dict(defaults)).unknown_fields
    except ApiError as error:
        return str(error)
    return f"{next(iter(unknown))} does not apply to speech. Remove it." if unknown else None

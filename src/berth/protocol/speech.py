"""A request to transcribe or translate, whichever protocol it came by."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from berth.protocol.errors import ApiError, FieldError, shorten
from berth.protocol.languages import find_language_code
from berth.protocol.parsing import validate_request
from berth.protocol.requests import BEAM_WIDTH_FIELDS, MAX_BEAM_WIDTH

DEFAULT_SPEECH_BEAM_WIDTH = 5


def _language(given: object) -> object:
    if not isinstance(given, str):
        return given
    if given.strip().lower() in ("", "auto"):
        return None
    if not (code := find_language_code(given)):
        raise ValueError(
            f"{shorten(given)!r} is not one that Whisper knows; give a code such as en"
        )
    return code


class SpeechRequest(BaseModel):
    """Forms hold only text, so a number may come as one."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)
    route: ClassVar[str] = "/transcribe"  # the built-in engine's

    model: str | None = None
    task: Literal["transcribe", "translate"] = "transcribe"
    language: Annotated[str | None, BeforeValidator(_language)] = None
    prompt: str = Field("", max_length=2**16)
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] = []
    return_beams: bool = False
    stream: bool = False

    num_beams: int | None = Field(None, ge=1, le=MAX_BEAM_WIDTH)
    patience: float = Field(1, gt=0, le=10)
    length_penalty: float | None = Field(None, ge=0, le=1)
    temperature: float = Field(0, ge=0, le=1)
    seed: int = Field(0, ge=-(2**63), lt=2**64)
    fallback: bool = True
    condition_on_previous_text: bool = True
    timestamps: bool = True  # False decodes a clip of up to 30 s without them

    user: str | None = None
    chunking_strategy: Literal["auto"] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _one_width(cls, content: Any) -> Any:
        given = {key: content[key] for key in BEAM_WIDTH_FIELDS if content.get(key) is not None}
        if len({str(width) for width in given.values()}) > 1:
            first, *_, last = given
            raise FieldError(last, f"disagrees with {first}; they are one setting.")
        rest = {key: value for key, value in content.items() if key not in BEAM_WIDTH_FIELDS}
        return rest | {"num_beams": next(iter(given.values()))} if given else rest

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.wants_word_timestamps and self.response_format != "verbose_json":
            raise FieldError(
                "timestamp_granularities", "words need a response_format of verbose_json."
            )
        if self.return_beams and self.response_format != "verbose_json":
            raise FieldError("return_beams", "needs a response_format of verbose_json.")
        if self.stream and self.response_format in ("srt", "vtt"):
            raise FieldError(
                "stream", f"cannot be used with {self.response_format}; use verbose_json."
            )
        return self

    @property
    def wants_word_timestamps(self) -> bool:
        return "word" in self.timestamp_granularities

    @property
    def beam_width(self) -> int:
        """The width of a search, and the number of samples in a fallback."""
        return self.num_beams or (1 if self.temperature else DEFAULT_SPEECH_BEAM_WIDTH)

    @property
    def initial_temperature(self) -> float:
        return 0 if self.beam_width > 1 else self.temperature

    def with_defaults(self, model: str, defaults: Mapping[str, Any]) -> Self:
        overridden = self.model_fields_set | ({"num_beams"} if self.temperature else set())
        taken = {key: value for key, value in defaults.items() if key not in overridden}
        return self.model_copy(update={**taken, "model": model})


def invalid_speech_defaults_reason(defaults: Mapping[str, Any]) -> str | None:
    """Why a model's defaults would fail every request."""
    try:
        validate_request(SpeechRequest, dict(defaults))
    except ApiError as error:
        return str(error)
    return None

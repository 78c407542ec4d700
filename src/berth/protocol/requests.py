"""The bodies of generating requests, and every check that needs no model."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    PlainValidator,
    model_validator,
)

from berth.protocol import structured_output
from berth.protocol.errors import FieldError, shorten
from berth.protocol.fields import Integer, Prompts, RequestModel
from berth.protocol.structured_output import Json

MAX_BEAM_WIDTH = 64
MAX_CHOICES = 128
MAX_LOGPROBS = 20
BEAM_WIDTH_FIELDS = ("num_beams", "beam_width", "beam_size")
_TENANT_SALT = re.compile("berth-key-[0-9]+:")


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _early_stopping(value: object) -> object:
    if not isinstance(value, bool) and value != "never":
        raise ValueError('should be true, false or "never"')
    return value


def _token_key(key: str) -> str:
    if not (key.isascii() and key.isdigit() and len(key) <= 10):
        raise ValueError("keys should be token ids")
    return key


def _content(value: object) -> str | list[dict[str, Any]]:
    """Parts stay apart only if there is an image among them."""
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise ValueError("should be a string or a list of parts")
    parts = [_part(index, part) for index, part in enumerate(value)]
    return "\n".join(p["text"] for p in parts) if all("text" in p for p in parts) else parts


def _part(index: int, part: object) -> dict[str, Any]:
    """Made anew, so that no other key, which might hold an address, reaches an engine."""
    fields = part if isinstance(part, dict) else {}
    kind = fields.get("type")
    if kind == "image_url":
        image = fields.get("image_url")
        url = image.get("url") if isinstance(image, dict) else image
        if not isinstance(url, str) or not url.startswith("data:image/"):
            raise ValueError(f"part {index} should have a data:image/ URL; no address is fetched")
        return {"type": kind, kind: {"url": url}}
    if isinstance(kind, str) and kind != "text":
        raise ValueError(f"part {index} is {shorten(kind)!r}; only text and image_url are read")
    if kind != "text" or not isinstance(fields.get("text"), str):
        raise ValueError(f'part {index} should look like {{"type": "text", "text": "..."}}')
    return {"type": kind, kind: fields["text"]}


Width = Annotated[Integer, Field(ge=1, le=MAX_BEAM_WIDTH)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]


class StreamOptions(RequestModel):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False
    continuous_usage_stats: bool = False  # vLLM's; load testers send it, and read the last


class GenerationRequest(RequestModel):
    """None leaves a setting to the model's own default."""

    route: ClassVar[str]

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Integer = Field(1, ge=1, le=MAX_CHOICES)
    best_of: Integer | None = Field(None, ge=1, le=MAX_CHOICES)

    max_tokens: Integer | None = Field(None, ge=1)
    max_completion_tokens: Integer | None = Field(None, ge=1)
    min_tokens: Integer = Field(0, ge=0)
    ignore_eos: bool = False
    stop: Annotated[list[StopString], FailFast(), BeforeValidator(_listed)] = []
    stop_token_ids: Annotated[list[Integer], FailFast()] = Field([], max_length=64)

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: Share | None = None
    top_k: Integer | None = Field(None, ge=-1, le=2**31)
    min_p: Share | None = None
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)

    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    logit_bias: dict[
        Annotated[str, AfterValidator(_token_key)], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, max_length=2**18, fail_fast=True)

    num_beams: Width | None = None
    beam_width: Width | None = None
    beam_size: Width | None = None
    use_beam_search: bool = False
    length_penalty: float | None = Field(None, ge=-10, le=10)
    early_stopping: Annotated[Any, PlainValidator(_early_stopping)] = None

    response_format: Annotated[Json, AfterValidator(structured_output.checked_format)] = {
        "type": "text"
    }
    return_token_ids: bool = False
    cache_salt: str = ""

    # OpenAI's book-keeping, which asks nothing of the answer.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    service_tier: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool = False

    @property
    def beam_width_field(self) -> str | None:
        """The field that sets the beam width, as the client spelt it."""
        given = next((name for name in BEAM_WIDTH_FIELDS if getattr(self, name)), None)
        if given is None and self.use_beam_search:
            return "best_of" if self.best_of else "n"
        return given

    @property
    def requested_beam_width(self) -> int | None:
        return getattr(self, field) if (field := self.beam_width_field) else None

    @property
    def num_sequences(self) -> int:
        """Each beam and each choice of each prompt."""
        return max(self.requested_beam_width or 1, self.n)

    @property
    def token_limit_field(self) -> str:
        return "max_completion_tokens" if self.max_completion_tokens else "max_tokens"

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def is_constrained(self) -> bool:
        return bool(self.response_format["type"] != "text")

    @property
    def num_top_logprobs(self) -> int | None:
        """How many top log-probabilities to report for each token; None to report nothing."""
        raise NotImplementedError

    @property
    def has_only_api_key_salt(self) -> bool:
        return bool(_TENANT_SALT.fullmatch(self.cache_salt))

    def with_api_key_salt(self, number: int) -> Self:
        """Or else one key's holder could time its way to another's prompts."""
        return self.model_copy(update={"cache_salt": f"berth-key-{number}:{self.cache_salt}"})

    def with_defaults(self, model: str, defaults: Mapping[str, Any]) -> Self:
        """A default width gives way to any other, and to a request that asks to sample."""
        overridden = set(self.model_fields_set)
        if self.requested_beam_width or self.temperature:
            overridden.add("num_beams")
        if self.token_limit:
            overridden.add("max_tokens")
        known = type(self).model_fields.keys() - overridden
        taken = {key: value for key, value in defaults.items() if key in known}
        if isinstance(self, ChatRequest) and (variables := defaults.get("chat_template_kwargs")):
            taken["chat_template_kwargs"] = variables | self.chat_template_kwargs
        return self.model_copy(update={**taken, "model": model}).check_consistency()

    @model_validator(mode="after")
    def _check_agreement(self) -> Self:
        return self.check_consistency()

    def check_consistency(self) -> Self:
        width, width_field = self.requested_beam_width, self.beam_width_field
        for name in BEAM_WIDTH_FIELDS:
            if getattr(self, name) not in (None, width):
                raise FieldError(name, f"disagrees with {width_field}; they are one setting.")
        if width_field and width and width > MAX_BEAM_WIDTH:
            raise FieldError(width_field, f"a beam search is at most {MAX_BEAM_WIDTH} wide.")
        if width and self.n > width and not (width == 1 and self.temperature):
            raise FieldError("n", f"asks for {self.n} beams, but {width_field} is {width}.")
        if self.best_of not in (None, self.n, width):
            raise FieldError(
                "best_of", "is not supported; num_beams searches for the best answers."
            )
        if self.token_limit and self.min_tokens > self.token_limit:
            raise FieldError("min_tokens", f"is above {self.token_limit_field}.")
        for name in ("min_tokens", "ignore_eos") if self.is_constrained else ():
            if getattr(self, name):
                raise FieldError(
                    name, "cannot be used with response_format or tools, which end it."
                )
        return self


class CompletionRequest(GenerationRequest):
    route = "/v1/completions"

    prompt: Prompts
    logprobs: Integer | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    suffix: str = ""

    @property
    def num_sequences(self) -> int:
        return len(self.prompt) * super().num_sequences

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs

    @model_validator(mode="after")
    def _check_supported(self) -> Self:
        if self.suffix:
            raise FieldError(
                "suffix", "is not supported; put the model's own markers in the prompt."
            )
        if self.echo and self.logprobs is not None:
            raise FieldError("echo", "cannot be used with logprobs: prompts are not scored.")
        return self


class ChatMessage(RequestModel):
    # Clients send back whatever an earlier answer held, and the template may want it.
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Any, PlainValidator(_content)] = ""

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError("content is required")
        structured_output.check_calls((self.model_extra or {}).get("tool_calls", []))
        return self


class ChatRequest(GenerationRequest):
    route = "/v1/chat/completions"

    messages: Annotated[list[ChatMessage], FailFast()] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=MAX_LOGPROBS)
    chat_template_kwargs: dict[str, Any] = {}

    modalities: Annotated[list[Literal["text"]], FailFast()] = ["text"]
    functions: list[Any] = []
    tools: Annotated[
        list[Annotated[Json, AfterValidator(structured_output.checked_tool)]], FailFast()
    ] = Field([], max_length=structured_output.MAX_TOOLS)
    tool_choice: Annotated[Any, PlainValidator(structured_output.checked_choice)] = "auto"
    parallel_tool_calls: bool = True

    @property
    def callable_tools(self) -> list[Json]:
        if named := structured_output.function_name(self.tool_choice):
            return [tool for tool in self.tools if structured_output.function_name(tool) == named]
        return [] if self.tool_choice == "none" else self.tools

    @property
    def requires_tool_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def allows_parallel_calls(self) -> bool:
        return self.parallel_tool_calls and isinstance(self.tool_choice, str)

    @property
    def is_constrained(self) -> bool:
        return super().is_constrained or bool(self.callable_tools)

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @model_validator(mode="after")
    def _check_supported(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true.")
        for name in ("messages", "chat_template"):
            if name in self.chat_template_kwargs:
                raise FieldError("chat_template_kwargs", f"cannot set {name}.")
        if self.functions:
            raise FieldError("functions", "is an older form; send tools in its place.")
        if len({structured_output.function_name(tool) for tool in self.tools}) < len(self.tools):
            raise FieldError("tools", "has two functions of one name.")
        if self.requires_tool_call and not self.callable_tools:
            raise FieldError("tool_choice", "asks for a function that is not among the tools.")
        return self

    def check_text_only(self) -> None:
        for index, message in enumerate(self.messages):
            if not isinstance(message.content, str):
                raise FieldError(f"messages[{index}].content", "this model reads only text.")

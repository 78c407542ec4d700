"""Completion, chat and embedding requests, with every check that does not depend on the model."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from berth.protocol.errors import FieldError
from berth.protocol.fields import Integer, Prompts, RequestModel
from berth.protocol.messages import ChatMessage
from berth.protocol.structured_output import MAX_TOOLS, ResponseFormat, Tool, ToolChoice
from berth.utils.validation import Json

MAX_BEAM_WIDTH = 64
MAX_CHOICES = 128
MAX_LOGPROBS = 20
BEAM_WIDTH_FIELDS = ("num_beams", "beam_width", "beam_size")  # three names for one setting
_API_KEY_SALT = re.compile("berth-key-[0-9]+:")


def resolve_beam_width(
    requested: int | None, default: int | None, temperature: float | None
) -> int | None:
    """Return the requested beam width, or else the default one.

    A temperature above zero asks for sampling, so it overrides a default width. It never overrides
    a width that the request gives.
    """
    return requested or (None if temperature else default)


def _wrap_string(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _validate_early_stopping(value: object) -> object:
    if not isinstance(value, bool) and value != "never":
        raise ValueError('should be true, false or "never"')
    return value


def _check_token_id(key: str) -> str:
    if not (key.isascii() and key.isdigit() and len(key) <= 10):
        raise ValueError("should have token ids as its keys")
    return key


BeamWidth = Annotated[Integer, Field(ge=1, le=MAX_BEAM_WIDTH)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
EarlyStopping = Annotated[Any, PlainValidator(_validate_early_stopping, bool | Literal["never"])]
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(fail_fast=True),
    BeforeValidator(_wrap_string, str | list[str]),
]


class StreamOptions(RequestModel):
    """Options of a streamed response."""

    include_usage: bool = False
    include_obfuscation: Literal[False] = False
    continuous_usage_stats: bool = False
    """Load testers send this vLLM option. The built-in engine accepts it, and ignores it."""


class GenerationRequest(RequestModel):
    """The fields that completions and chat share. A setting of None uses the model's default."""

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
    stop: StopStrings = []
    stop_token_ids: list[Integer] = Field([], max_length=64, fail_fast=True)

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: Probability | None = None
    top_k: Integer | None = Field(None, ge=-1, le=2**31)
    min_p: Probability | None = None
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)

    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    logit_bias: dict[
        Annotated[str, AfterValidator(_check_token_id)], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, max_length=2**18, fail_fast=True)

    num_beams: BeamWidth | None = None
    beam_width: BeamWidth | None = None
    beam_size: BeamWidth | None = None
    use_beam_search: bool = False
    length_penalty: float | None = Field(None, ge=-10, le=10)
    early_stopping: EarlyStopping = None

    response_format: ResponseFormat = {"type": "text"}
    return_token_ids: bool = False
    cache_salt: str = ""

    # OpenAI's accounting fields, which are accepted and have no effect on the output.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    service_tier: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool = False

    @property
    def beam_width_field(self) -> str | None:
        """The name of the field with which the client set the beam width."""
        field = next((name for name in BEAM_WIDTH_FIELDS if getattr(self, name)), None)
        if field is None and self.use_beam_search:
            return "best_of" if self.best_of else "n"
        return field

    @property
    def requested_beam_width(self) -> int | None:
        return getattr(self, field) if (field := self.beam_width_field) else None

    @property
    def num_sequences(self) -> int:
        """The number of sequences to decode, counting each beam or choice of each prompt."""
        return max(self.requested_beam_width or 1, self.n)

    @property
    def token_limit_field(self) -> str:
        return "max_completion_tokens" if self.max_completion_tokens else "max_tokens"

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def num_top_logprobs(self) -> int | None:
        """How many alternatives to report for each token, or None for no log-probabilities."""
        raise NotImplementedError

    @property
    def has_only_api_key_salt(self) -> bool:
        """Whether `cache_salt` holds the gateway's salt and nothing from the client."""
        return bool(_API_KEY_SALT.fullmatch(self.cache_salt))

    def with_api_key_salt(self, key_index: int) -> Self:
        """Salt the prefix cache per API key, so that timing cannot reveal another user's prompt."""
        return self.model_copy(update={"cache_salt": f"berth-key-{key_index}:{self.cache_salt}"})

    def with_defaults(self, model: str, defaults: Mapping[str, Any]) -> Self:
        """Return a copy that names `model`, with a recipe's `defaults` in the unset fields."""
        unset = type(self).model_fields.keys() - self.model_fields_set
        update = {key: value for key, value in defaults.items() if key in unset}
        if self.token_limit:
            update.pop("max_tokens", None)
        default_width, requested_width = update.pop("num_beams", None), self.requested_beam_width
        width = resolve_beam_width(requested_width, default_width, self.temperature)
        if width != requested_width:
            update["num_beams"] = width
        if isinstance(self, ChatRequest) and (variables := defaults.get("chat_template_kwargs")):
            update["chat_template_kwargs"] = variables | self.chat_template_kwargs
        return self.model_copy(update={**update, "model": model}).check_consistency()

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        return self.check_consistency()

    def check_consistency(self) -> Self:
        """Raise FieldError if two fields contradict each other."""
        width, width_field = self.requested_beam_width, self.beam_width_field
        for name in BEAM_WIDTH_FIELDS:
            if getattr(self, name) not in (None, width):
                raise FieldError(name, f"disagrees with {width_field}. Send only one of them.")
        if width_field and width and width > MAX_BEAM_WIDTH:
            raise FieldError(width_field, f"is above the maximum beam width of {MAX_BEAM_WIDTH}.")
        if width and self.n > width and not (width == 1 and self.temperature):
            raise FieldError("n", f"asks for {self.n} beams, but {width_field} is only {width}.")
        if self.best_of not in (None, self.n, width):
            raise FieldError("best_of", "is not supported. Use num_beams for a beam search.")
        if self.token_limit and self.min_tokens > self.token_limit:
            raise FieldError("min_tokens", f"is greater than {self.token_limit_field}.")
        has_tools = isinstance(self, ChatRequest) and self.callable_tools
        is_constrained = has_tools or self.response_format["type"] != "text"
        if is_constrained and (self.min_tokens or self.ignore_eos):
            raise FieldError(
                "min_tokens" if self.min_tokens else "ignore_eos",
                "cannot be used with response_format or tools, which decide where the output ends.",
            )
        return self


class CompletionRequest(GenerationRequest):
    """The body of `/v1/completions`."""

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
            raise FieldError("suffix", "is not supported. Put the FIM tokens in the prompt.")
        if self.echo and self.logprobs is not None:
            raise FieldError("echo", "cannot be used with logprobs: prompts are not scored.")
        return self


class ChatRequest(GenerationRequest):
    """The body of `/v1/chat/completions`."""

    route = "/v1/chat/completions"

    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=MAX_LOGPROBS)
    chat_template_kwargs: dict[str, Any] = {}

    modalities: list[Literal["text"]] = Field(["text"], fail_fast=True)
    functions: list[Any] = []
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @property
    def callable_tools(self) -> list[Json]:
        """The tools that `tool_choice` allows the model to call."""
        if isinstance(self.tool_choice, dict):
            name = self.tool_choice["function"]["name"]
            return [tool for tool in self.tools if tool["function"]["name"] == name]
        return [] if self.tool_choice == "none" else self.tools

    @property
    def requires_tool_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def allows_parallel_calls(self) -> bool:
        return self.parallel_tool_calls and isinstance(self.tool_choice, str)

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
            raise FieldError("functions", "is not supported. Send tools instead.")
        if len({tool["function"]["name"] for tool in self.tools}) < len(self.tools):
            raise FieldError("tools", "has two functions with the same name.")
        if self.requires_tool_call and not self.callable_tools:
            raise FieldError("tool_choice", "asks for a function that is not among the tools.")
        return self

    def check_text_only(self) -> None:
        """Raise FieldError if a message has an image."""
        for index, message in enumerate(self.messages):
            if not isinstance(message.content, str):
                problem = "has an image, but this model supports only text."
                raise FieldError(f"messages[{index}].content", problem)


class EmbeddingRequest(RequestModel):
    """The body of `/v1/embeddings`."""

    route: ClassVar[str] = "/v1/embeddings"

    model: str | None = None
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, ge=1, le=2**20)
    truncate_prompt_tokens: Integer | None = Field(None, ge=-1, le=2**30)  # -1: the context length
    user: str | None = None

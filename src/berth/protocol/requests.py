"""Completion and chat requests, with every check that does not depend on the model."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from berth.protocol.errors import FieldError
from berth.protocol.fields import CompletionPrompts, Integer, TolerantModel
from berth.protocol.messages import ChatMessage
from berth.protocol.sampling_fields import (
    BEAM_WIDTH_FIELDS,
    MAX_BEAM_WIDTH,
    MAX_CHOICES,
    MAX_LOGPROBS,
    RANDOM_SEED,
    UNLIMITED_TOKENS,
    BeamWidth,
    EarlyStopping,
    SamplerSetting,
    StopStrings,
    TokenIdKey,
    TokenLimit,
    resolve_beam_width,
)
from berth.protocol.spellings import (
    CHAT_SPELLINGS,
    COMPLETION_SPELLINGS,
    apply_spellings,
)
from berth.protocol.structured_output import (
    MAX_TOOLS,
    ResponseFormat,
    TextConstraint,
    Tool,
    ToolChoice,
)
from berth.protocol.thinking import EFFORT_VARIABLES, SWITCHES
from berth.utils.validation import Json

_API_KEY_SALT = re.compile("berth-key-[0-9]+:")


class StreamOptions(TolerantModel):
    """Options of a streamed response."""

    include_usage: bool = False
    include_obfuscation: bool = Field(default=False, exclude=True)
    """OpenAI pads events to hide their sizes. Berth never does, and reports `true` as ignored."""
    continuous_usage_stats: bool = False
    """vLLM puts the usage in every chunk, and the built-in engine in a chat's opening chunks."""


_NO_STREAM_OPTIONS = StreamOptions()


class GenerationRequest(TolerantModel):
    """The fields that completions and chat share. A setting of None uses the model's default."""

    route: ClassVar[str]
    # The reply must say which stop string ended a choice. On some engines that costs extra work.
    reports_stop_string: ClassVar[bool] = False

    model: str | None = None
    stream: bool = False
    # pydantic would deep-copy these defaults for each request, which takes longer than a factory.
    stream_options: StreamOptions = Field(default_factory=lambda: _NO_STREAM_OPTIONS)
    n: Integer = Field(1, ge=1, le=MAX_CHOICES)
    best_of: Integer | None = Field(None, ge=1, le=MAX_CHOICES)

    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    min_tokens: Integer = Field(0, ge=0)
    ignore_eos: bool = False
    stop: StopStrings = []
    stop_token_ids: list[Integer] = Field([], max_length=64, fail_fast=True)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    temperature: SamplerSetting | None = None
    top_p: SamplerSetting | None = None
    top_k: Integer | None = Field(None, ge=-(2**31), le=2**31)
    min_p: SamplerSetting | None = None
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)

    presence_penalty: SamplerSetting = 0
    frequency_penalty: SamplerSetting = 0
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    logit_bias: dict[TokenIdKey, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=2**18, fail_fast=True
    )

    num_beams: BeamWidth | None = None
    beam_width: BeamWidth | None = None
    beam_size: BeamWidth | None = None
    use_beam_search: bool = False
    length_penalty: float | None = Field(None, ge=-10, le=10)
    early_stopping: EarlyStopping = None

    response_format: ResponseFormat = Field(default_factory=lambda: {"type": "text"})
    structured_outputs: TextConstraint | None = None
    prompt_logprobs: Integer | None = Field(None, ge=0, le=MAX_LOGPROBS)
    return_token_ids: bool = False
    cache_salt: str = ""

    # OpenAI's accounting fields, which are accepted and have no effect on the output.
    user: Any = None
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
        return "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"

    @property
    def token_limit(self) -> int | None:
        """The limit on new tokens. 0 only processes the prompt, and None leaves the default."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def num_prompt_logprobs(self) -> int | None:
        """How many alternatives to report for each prompt token, or None to score no prompt."""
        return self.prompt_logprobs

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
        """Return a copy that names `model`, with a recipe's `defaults` in the unset fields.

        A seed of -1 becomes None, which every engine reads as a request for a random one.
        """
        fields, given = _list_fields(type(self)), self.model_fields_set
        update = {key: item for key, item in defaults.items() if key in fields and key not in given}
        if self.token_limit is not None:
            update.pop("max_tokens", None)
        if update.get("seed", self.seed) == RANDOM_SEED:
            update["seed"] = None
        default_width, requested_width = update.pop("num_beams", None), self.requested_beam_width
        width = resolve_beam_width(requested_width, default_width, self.temperature)
        if width != requested_width:
            update["num_beams"] = width
        self._adjust_defaults(update, defaults)
        return self.model_copy(update={**update, "model": model}).check_consistency()

    def _adjust_defaults(self, update: Json, defaults: Mapping[str, Any]) -> None:
        """Edit `update`, the fields that `with_defaults` is about to set."""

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
        if self.token_limit is not None and self.min_tokens > self.token_limit:
            raise FieldError("min_tokens", f"is greater than {self.token_limit_field}.")
        has_tools = isinstance(self, ChatRequest) and self.callable_tools
        is_constrained = has_tools or self.response_format["type"] != "text"
        if self.structured_outputs and is_constrained:
            problem = "cannot be combined with response_format or tools. Send only one of them."
            raise FieldError(self.get_client_name("structured_outputs"), problem)
        is_constrained = is_constrained or self.structured_outputs
        if is_constrained and (self.min_tokens or self.ignore_eos):
            raise FieldError(
                "min_tokens" if self.min_tokens else "ignore_eos",
                "cannot be used with response_format, a grammar or tools, which end the output.",
            )
        return self


@cache
def _list_fields(request_type: type[GenerationRequest]) -> frozenset[str]:
    return frozenset(request_type.model_fields)


class ContextFile(TolerantModel):
    """Another file of the project, shown to the model before the file that it fills in."""

    text: str
    filename: str = "tmp"


class CompletionRequest(GenerationRequest):
    """The body of `/v1/completions`."""

    route = "/v1/completions"

    prompt: CompletionPrompts
    logprobs: Integer | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    suffix: str = ""
    """The text after the completion, for a model with fill-in-the-middle tokens."""
    fill_in_middle: bool = False
    """Fill in the middle even though `suffix` is empty, as at the end of a file."""
    input_extra: list[ContextFile] = Field([], max_length=1024, fail_fast=True)

    @classmethod
    def respell(cls, content: Json) -> tuple[Json, dict[str, str]]:
        return apply_spellings(COMPLETION_SPELLINGS, content)

    @property
    def fills_in_middle(self) -> bool:
        return self.fill_in_middle or bool(self.suffix)

    @property
    def num_prompt_logprobs(self) -> int | None:
        counts = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return max((count for count in counts if count is not None), default=None)

    @property
    def num_sequences(self) -> int:
        return len(self.prompt) * super().num_sequences

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs

    @model_validator(mode="after")
    def _check_supported(self) -> Self:
        if self.fills_in_middle and not all(isinstance(each, str) for each in self.prompt):
            raise FieldError("suffix", "needs a prompt that is text, and not token ids.")
        if self.fills_in_middle and self.echo:
            raise FieldError("echo", "cannot be used with suffix. Leave out one of the two.")
        if self.input_extra and not self.fills_in_middle:
            return self.model_copy(update={"input_extra": []}).ignoring("input_extra")
        return self


class OpenEndedCompletionRequest(CompletionRequest):
    """A completion that by default runs until the model stops, as in every API but OpenAI's."""

    reports_stop_string = True

    def _adjust_defaults(self, update: Json, defaults: Mapping[str, Any]) -> None:
        if self.token_limit is None:
            update.setdefault("max_tokens", UNLIMITED_TOKENS)


class ChatRequest(GenerationRequest):
    """The body of `/v1/chat/completions`."""

    route = "/v1/chat/completions"

    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=MAX_LOGPROBS)
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = Field(None, pattern=r"^[a-z_-]{1,32}$")
    enable_thinking: bool | None = None
    split_reasoning: bool | None = None
    """Return the model's reasoning in `reasoning_content`, as `--split-reasoning` always does."""
    escape_special_tokens: bool | None = None
    """Read a special token's name in a message as plain text, and not as that token."""
    continue_final_message: bool | None = None
    """Continue the last message instead of starting a new turn."""
    add_generation_prompt: bool | None = None

    modalities: list[Literal["text"]] = Field(default_factory=list, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @classmethod
    def respell(cls, content: Json) -> tuple[Json, dict[str, str]]:
        return apply_spellings(CHAT_SPELLINGS, content)

    @property
    def uses_legacy_functions(self) -> bool:
        """Whether the client sent `functions`, and so expects a `function_call` in the reply."""
        return self.client_names.get("tools") == "functions" and bool(self.tools)

    @property
    def ends_with_assistant_text(self) -> bool:
        """Whether the last message is one that a default may have the model continue."""
        last = self.messages[-1]
        return last.role == "assistant" and not getattr(last, "tool_calls", None)

    def _adjust_defaults(self, update: Json, defaults: Mapping[str, Any]) -> None:
        """Merge the template's variables, and settle whether the last message is continued.

        Afterwards `continue_final_message` is None only if the engine's own default applies.
        """
        if variables := defaults.get("chat_template_kwargs"):
            # A request that asks for thinking, or for none, overrides the recipe's choice.
            overridden = set(EFFORT_VARIABLES) if self.reasoning_effort else set()
            if self.reasoning_effort or self.enable_thinking is not None:
                overridden.update(SWITCHES)
            variables = {k: v for k, v in variables.items() if k not in overridden}
            update["chat_template_kwargs"] = variables | self.chat_template_kwargs
        default = update.pop("continue_final_message", None)
        if self.continue_final_message is not None:
            return
        if self.ends_with_assistant_text and getattr(self.messages[-1], "prefix", None) is True:
            update["continue_final_message"] = True
        elif self.add_generation_prompt:
            update["continue_final_message"] = False
        elif default is not None and self.ends_with_assistant_text:
            update["continue_final_message"] = default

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
        if self.continue_final_message and self.add_generation_prompt:
            problem = "cannot be true together with add_generation_prompt. Send only one of them."
            raise FieldError("continue_final_message", problem)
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
                raise FieldError(f"messages[{index}].content", problem, code="image_not_supported")

"""The bodies of the Messages API's requests and responses."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from berth.gateway.frontends.anthropic.blocks import Blocks, TextBlocks, ToolDefinition
from berth.protocol.errors import FieldError
from berth.protocol.fields import Integer, TolerantModel
from berth.protocol.sampling_fields import BeamWidth, SamplerSetting, StopStrings, TokenLimit
from berth.protocol.structured_output import MAX_TOOLS, ResponseSchema
from berth.utils.validation import Json


class OutputFormat(TolerantModel):
    """The JSON Schema that the answer must match."""

    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")

    @field_validator("json_schema")
    @classmethod
    def _check_schema(cls, schema: Json) -> Json:
        return ResponseSchema.model_validate({"schema": schema}).json_schema


class EffortConfig(TolerantModel):
    """How hard a model that thinks should work on its answer."""

    effort: str | None = None


class OutputConfig(EffortConfig):
    """The effort and the format of the answer."""

    format: OutputFormat | None = None


class ThinkingConfig(TolerantModel):
    """Whether the model thinks. Every `type` but `disabled`, such as `adaptive`, lets it."""

    type: str
    budget_tokens: Annotated[Integer, Field(ge=0, lt=2**31)] | None = None
    display: str = "summarized"
    """With `omitted`, a thinking block has only its signature. Otherwise it has the whole text."""


class AnthropicToolChoice(TolerantModel):
    """Whether the model may, must or must not call a tool."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _require_name(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("should have the name of a tool, because its type is 'tool'")
        return self


class AnthropicInputMessage(TolerantModel):
    """One message of a conversation. Only a system message has the last two fields."""

    role: Literal["user", "assistant", "system"]
    content: Blocks = Field([])
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: EffortConfig | None = None

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.role == "user" and "content" not in self.model_fields_set:
            raise ValueError("content is required")
        return self


class MessagesRequest(TolerantModel):
    """The body of `/v1/messages`, and of `/v1/messages/count_tokens`.

    Any other sampling field of `/v1/chat/completions` may be added.
    """

    model: str | None = None
    messages: list[AnthropicInputMessage] = Field(min_length=1, fail_fast=True)
    system: TextBlocks = Field([])
    stream: bool = False

    max_tokens: TokenLimit | None = None
    stop_sequences: StopStrings | None = None
    temperature: SamplerSetting | None = None
    top_p: SamplerSetting | None = None
    top_k: Integer | None = None
    num_beams: BeamWidth | None = None
    escape_special_tokens: bool = True
    """Read a special token's name in a message as plain text, and not as that token."""

    tools: list[ToolDefinition] = Field([], max_length=8 * MAX_TOOLS, fail_fast=True)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The earlier name of `output_config.format`."""

    # These are accepted, and have no effect on the output.
    cache_control: Json | None = None
    metadata: Json | None = None
    service_tier: str | None = None

    @model_validator(mode="after")
    def _check_supported(self) -> Self:
        thread = self.unknown_fields.get("thread")
        if isinstance(thread, dict) and thread.get("type") == "continue":
            problem = "cannot be continued, because the server stores none. Send every message."
            raise FieldError("thread", problem)
        if "compaction" in self.unknown_fields:
            problem = "is not supported. Ask the model for a summary in a message instead."
            raise FieldError("compaction", problem)
        if self.output_format and self.output_config.format:
            return self.ignoring("output_format")
        return self


class AnthropicUsage(BaseModel):
    """Token counts. The three counts of input add up to the length of the prompt."""

    input_tokens: int
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int


class AnthropicMessage(BaseModel):
    """The model's answer, as blocks of `thinking`, `text` and `tool_use`."""

    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Json]
    stop_reason: str | None
    stop_sequence: str | None
    usage: AnthropicUsage

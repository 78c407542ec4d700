"""The body of a request for a response."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from berth.gateway.frontends.responses.items import InputItem
from berth.gateway.frontends.responses.tools import AnyToolChoice, ToolList
from berth.protocol.errors import FieldError
from berth.protocol.fields import Integer, TolerantModel
from berth.protocol.requests import StreamOptions
from berth.protocol.sampling_fields import MAX_LOGPROBS, BeamWidth, SamplerSetting, TokenLimit
from berth.utils.validation import Json

_LOGPROBS = "message.output_text.logprobs"
_ENCRYPTED_REASONING = "reasoning.encrypted_content"
_REFUSED_FIELDS = {
    "background": "is not supported. Leave it out, and use stream to follow a long response.",
    "conversation": "is not supported. Use previous_response_id, or send the items in input.",
    "prompt": "names a stored prompt, and this server has none. Use instructions and input.",
    "messages": "belongs to /v1/chat/completions. Send the messages in input.",
}


class ReasoningParam(TolerantModel):
    """How much a model reasons. A response holds the reasoning itself, and never a summary."""

    effort: str | None = None
    summary: str | None = None

    @model_validator(mode="after")
    def _report_summary(self) -> Self:
        return self if self.summary in (None, "auto", "none") else self.ignoring("summary")


class TextFormatParam(TolerantModel):
    """The form of the answer: any text, any JSON object, or JSON that matches `schema`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    description: str | None = None
    json_schema: Json | None = Field(default=None, alias="schema")
    strict: bool = False

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('should have a schema if, and only if, its type is "json_schema"')
        return self

    def echo(self) -> Json:
        """Return the format as a response shows it."""
        return {"type": self.type} if self.json_schema is None else self.model_dump(by_alias=True)

    def to_response_format(self) -> Json | None:
        """Return a chat request's `response_format`, or None for plain text."""
        if self.json_schema is None:
            return None if self.type == "text" else {"type": self.type}
        schema = self.model_dump(by_alias=True, exclude={"type"}, exclude_none=True)
        return {"type": self.type, "json_schema": schema}


class TextParam(TolerantModel):
    """Options for the answer's text."""

    format: TextFormatParam = TextFormatParam()


def _list_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesRequest(TolerantModel):
    """The body of `/v1/responses`. It may also have a chat request's sampling fields."""

    model: str | None = None
    instructions: str | None = None
    input: Annotated[
        list[InputItem], Field(fail_fast=True), BeforeValidator(_list_items, str | list[InputItem])
    ] = Field([])
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    include: list[str] = Field([], fail_fast=True)

    tools: ToolList = Field([])
    tool_choice: AnyToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningParam = ReasoningParam()
    text: TextParam = TextParam()
    truncation: Literal["auto", "disabled"] = "disabled"

    max_output_tokens: TokenLimit | None = None
    temperature: SamplerSetting | None = None
    top_p: SamplerSetting | None = None
    presence_penalty: SamplerSetting | None = None
    frequency_penalty: SamplerSetting | None = None
    top_logprobs: Integer = Field(0, ge=0, le=MAX_LOGPROBS)
    num_beams: BeamWidth | None = None
    escape_special_tokens: bool = True
    """Read a special token's name in a message as plain text, and not as that token."""

    # Accounting fields, which have no effect on the output.
    metadata: Json = Field({})
    client_metadata: Any = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    service_tier: str | None = None

    @classmethod
    def respell(cls, content: Json) -> tuple[Json, dict[str, str]]:
        """Refuse the fields that need a service which Berth lacks, unless they are switched off."""
        for field in filter(content.get, _REFUSED_FIELDS):
            raise FieldError(field, _REFUSED_FIELDS[field], code="unsupported_parameter")
        return {key: value for key, value in content.items() if key not in _REFUSED_FIELDS}, {}

    @model_validator(mode="after")
    def _report_hints(self) -> Self:
        hints = {
            "truncation": self.truncation == "auto",
            "stream_options.include_obfuscation": self.stream_options.include_obfuscation,
            "include": not {_LOGPROBS, _ENCRYPTED_REASONING}.issuperset(self.include),
        }
        return self.ignoring(*filter(hints.get, hints))

    @property
    def includes_logprobs(self) -> bool:
        return _LOGPROBS in self.include or self.top_logprobs > 0

    @property
    def includes_encrypted_reasoning(self) -> bool:
        return _ENCRYPTED_REASONING in self.include

"""The content blocks and the tool definitions of a request to the Messages API."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from berth.protocol.fields import TolerantModel
from berth.protocol.structured_output import FunctionDefinition
from berth.utils.validation import Json

_BY_TYPE = Discriminator(
    "type",
    custom_error_type="block_type",
    custom_error_message="should be a block whose type is supported here, such as 'text'",
)
_FAIL_FAST = Field(fail_fast=True)


def _list_blocks(content: object) -> object:
    """Read a string as one text block."""
    if not isinstance(content, str | list):
        raise ValueError("should be a string or a list of content blocks")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Cacheable(TolerantModel):
    cache_control: Json | None = None
    """This has no effect, because an engine caches every prefix without being asked."""


class ToolDefinition(_Cacheable):
    """An entry of `tools`. Only a custom tool, which has its own schema, reaches the model."""

    type: str = "custom"
    name: str = ""
    description: str | None = None
    strict: bool = False
    input_schema: Json | None = None
    defer_loading: bool = False
    """Keep the tool out of the prompt until the conversation refers to it."""

    @property
    def is_custom(self) -> bool:
        return self.type == "custom" or self.input_schema is not None

    @field_validator("input_schema")
    @classmethod
    def _check_schema(cls, schema: Json, info: ValidationInfo) -> Json:
        FunctionDefinition(name="tool", strict=info.data.get("strict"), parameters=schema)
        return schema

    @model_validator(mode="after")
    def _check_tool(self) -> Self:
        if not self.is_custom:
            return self.model_copy(update={"unknown_fields": {}}).ignoring(self.type)
        FunctionDefinition(name=self.name, strict=None)
        return self


class TextBlock(_Cacheable):
    """A piece of text."""

    type: Literal["text"]
    text: str
    citations: list[Any] = Field([])


TextBlocks = Annotated[
    list[TextBlock], _FAIL_FAST, BeforeValidator(_list_blocks, str | list[TextBlock])
]


class ImageSource(TolerantModel):
    """The bytes of an image. Berth never fetches an address, nor lets an engine do so."""

    type: Literal["base64"]
    media_type: str = Field(pattern=r"^image/[\w.+-]+$")
    data: str

    @field_validator("type", mode="before")
    @classmethod
    def _require_inline_data(cls, kind: object) -> object:
        if kind != "base64":
            raise ValueError("should be 'base64', because the server fetches and stores no files")
        return kind


class ImageBlock(_Cacheable):
    """An image, for a model that can read one."""

    type: Literal["image"]
    source: ImageSource


_DocumentPart = Annotated[TextBlock | ImageBlock, _BY_TYPE]


class DocumentSource(TolerantModel):
    """The text of a document in `data`, or its blocks in `content`."""

    type: Literal["text", "content"]
    media_type: str = "text/plain"
    data: str = ""
    content: Annotated[
        list[_DocumentPart], _FAIL_FAST, BeforeValidator(_list_blocks, str | list[_DocumentPart])
    ] = Field([])

    @field_validator("type", mode="before")
    @classmethod
    def _require_text(cls, kind: object) -> object:
        if kind not in ("text", "content"):
            # Claude Code removes a PDF from its history when it sees these words.
            cause = "the server does not support PDF input, and fetches nothing"
            raise ValueError(f"should be 'text' or 'content', because {cause}")
        return kind


class DocumentBlock(_Cacheable):
    """A document for the model to read."""

    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""


class SearchResultBlock(_Cacheable):
    """A result of the client's own search."""

    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: TextBlocks


class ToolReferenceBlock(_Cacheable):
    """A result of the client's tool search, which loads a tool that has `defer_loading`."""

    type: Literal["tool_reference"]
    tool_name: str


class ThinkingBlock(_Cacheable):
    """The reasoning of an earlier turn."""

    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class OpaqueBlock(TolerantModel):
    """A block that only Anthropic's servers can use. It is left out, and reported as ignored."""

    type: Literal["redacted_thinking", "fallback", "mcp_tool_listing", "browser_state"]

    @model_validator(mode="after")
    def _ignore_block(self) -> Self:
        return self.model_copy(update={"unknown_fields": {}}).ignoring(self.type)


class ToolUseBlock(_Cacheable):
    """A tool call of an earlier turn, whether the client or another server ran it."""

    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str = Field(min_length=1)
    input: Json = Field({})
    caller: Json | None = None
    server_name: str | None = None
    toolset_name: str | None = None


ReadableBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock
_ResultPart = Annotated[ReadableBlock | OpaqueBlock, _BY_TYPE]


class ToolResultBlock(_Cacheable):
    """The result of a tool call."""

    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str
    content: Annotated[
        list[_ResultPart], _FAIL_FAST, BeforeValidator(_list_blocks, str | list[_ResultPart])
    ] = Field([])
    is_error: bool = False
    status: str = "completed"
    toolset_name: str | None = None


class ServerToolResultBlock(_Cacheable):
    """The result of a tool that Anthropic's servers ran in an earlier turn."""

    type: Literal[
        "web_search_tool_result",
        "web_fetch_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "advisor_tool_result",
    ]
    tool_use_id: str
    content: Any = None
    caller: Json | None = None


class CompactionBlock(_Cacheable):
    """A summary that replaces everything before it. One with no content has no effect."""

    type: Literal["compaction"]
    content: str = ""
    encrypted_content: str | None = None
    signature: str | None = None


class ChangedTool(TolerantModel):
    """A tool, given by its name or by its definition."""

    type: str
    name: str = ""
    definition: ToolDefinition | None = None


class ToolChangeBlock(_Cacheable):
    """Offers a tool to the model, or withdraws it, in mid-conversation."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


Block = (
    ReadableBlock
    | ThinkingBlock
    | OpaqueBlock
    | ToolUseBlock
    | ToolResultBlock
    | ServerToolResultBlock
    | CompactionBlock
    | ToolChangeBlock
)
_TaggedBlock = Annotated[Block, _BY_TYPE]
Blocks = Annotated[
    list[_TaggedBlock], _FAIL_FAST, BeforeValidator(_list_blocks, str | list[_TaggedBlock])
]

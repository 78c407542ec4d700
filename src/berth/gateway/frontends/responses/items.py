"""The items of a request's `input`, and their content parts."""

import base64
import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from berth.gateway.frontends.responses.tools import ToolList
from berth.protocol.fields import TolerantModel
from berth.utils.validation import Json

_OPAQUE_PREFIX = "berth:"
_UNSUPPORTED_PARTS = ("input_file", "input_audio", "input_video")


def generate_id(prefix: str) -> str:
    """Return an id that cannot be guessed, such as `msg_...`."""
    return f"{prefix}_{secrets.token_hex(16)}"


def encode_opaque(text: str) -> str:
    """Write a text as an item's `encrypted_content`, which clients send back without reading it.

    It is only encoded. The text is no secret from the client, and so outlives a restart.
    """
    return _OPAQUE_PREFIX + base64.b64encode(text.encode()).decode()


def decode_opaque(content: str | None) -> str | None:
    """Return the text of an `encrypted_content`, or None if Berth did not write it."""
    if not content or not content.startswith(_OPAQUE_PREFIX):
        return None
    try:
        return base64.b64decode(content.removeprefix(_OPAQUE_PREFIX), validate=True).decode()
    except ValueError:
        return None


class TextContent(TolerantModel):
    """A piece of text."""

    type: Literal["input_text", "output_text", "text", "summary_text", "reasoning_text"]
    text: str
    annotations: list[Any] | None = None
    # A client may send these back with an earlier answer.
    logprobs: Any = Field(None, exclude=True)
    parsed: Any = Field(None, exclude=True)


class RefusalContent(TolerantModel):
    """A model's earlier refusal."""

    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


class ImageContent(TolerantModel):
    """An image as a `data:image/` URL."""

    type: Literal["input_image"]
    image_url: str = Field("", json_schema_extra={"pattern": "^data:image/"})
    detail: str = "auto"

    @model_validator(mode="after")
    def _require_inline_data(self) -> Self:
        if not self.image_url.startswith("data:image/"):
            raise ValueError(
                "should have a data:image/ URL in image_url, because the server stores no files "
                "and fetches nothing"
            )
        return self if self.detail == "auto" else self.ignoring("detail")


def _refuse_files(part: object) -> object:
    if isinstance(part, dict) and part.get("type") in _UNSUPPORTED_PARTS:
        raise ValueError(f"{part['type']} is not supported. Send its text as input_text")
    return part


def _list_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


ContentPart = Annotated[
    TextContent | RefusalContent | ImageContent,
    Field(discriminator="type"),
    BeforeValidator(_refuse_files),
]
_Content = Annotated[
    list[ContentPart], Field(fail_fast=True), BeforeValidator(_list_parts, str | list[ContentPart])
]
_Texts = Annotated[list[TextContent], Field(fail_fast=True)]


class _Item(TolerantModel):
    id: str | None = None
    status: str = "completed"


class MessageItem(_Item):
    """A message. Its `type` may be left out."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content
    phase: str | None = None

    @model_validator(mode="after")
    def _name_text_parts(self) -> Self:
        """Give each text the type that goes with the role, as a list of stored items shows it."""
        update: Json = {"type": "input_text"}
        if self.role == "assistant":
            update = {"type": "output_text", "annotations": []}
        parts = [p.model_copy(update=update) if p.type == "text" else p for p in self.content]
        return self.model_copy(update={"content": parts})


class ReasoningItem(_Item):
    """A model's earlier reasoning."""

    type: Literal["reasoning"]
    summary: _Texts = Field([])
    content: _Texts = Field([])
    encrypted_content: str | None = None

    @property
    def text(self) -> str:
        """The fullest form of the reasoning that can be read."""
        whole = "".join(part.text for part in self.content) or decode_opaque(self.encrypted_content)
        return whole or "\n\n".join(part.text for part in self.summary)


class FunctionCallItem(_Item):
    """A model's earlier call of a function."""

    type: Literal["function_call"]
    call_id: str
    name: str = Field(min_length=1)
    namespace: str | None = None
    arguments: str = "{}"
    parsed_arguments: Any = Field(None, exclude=True)  # The `openai` package adds this.


class CustomCallItem(_Item):
    """A model's earlier call of a custom tool."""

    type: Literal["custom_tool_call"]
    call_id: str
    name: str = Field(min_length=1)
    namespace: str | None = None
    input: str = ""


class SearchCallItem(_Item):
    """A model's earlier search for tools."""

    type: Literal["tool_search_call"]
    call_id: str = "call_search"
    execution: str = "client"
    arguments: Any = Field({})


class CallOutputItem(_Item):
    """The result of a call of a function or a custom tool."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    name: str | None = None
    namespace: str | None = None
    output: Annotated[
        Annotated[str, Tag("a string")] | Annotated[_Content, Tag("a list")],
        Discriminator(lambda value: "a string" if isinstance(value, str) else "a list"),
    ]


class ToolsItem(_Item):
    """More tools for the model: the result of a search, or ones that the client adds."""

    type: Literal["tool_search_output", "additional_tools"]
    tools: ToolList
    call_id: str = "call_search"
    execution: str = "client"
    role: str | None = None


class CompactionItem(_Item):
    """The summary that `/v1/responses/compact` wrote of a conversation."""

    type: Literal["compaction"]
    encrypted_content: str

    @model_validator(mode="after")
    def _require_own_content(self) -> Self:
        if decode_opaque(self.encrypted_content) is None:
            raise ValueError("was compacted by another server. Send the conversation's own items")
        return self


class ItemReference(_Item):
    """Stands for an output item of a stored response."""

    type: Literal["item_reference"] = "item_reference"
    id: str


class UnknownItem(_Item):
    """An item that a model here has no use for, such as a hosted tool's call. It is left out."""

    type: str

    @model_validator(mode="after")
    def _refuse_content(self) -> Self:
        if not self.unknown_fields.keys().isdisjoint(("content", "encrypted_content", "text")):
            raise ValueError("has a type that is not supported. Send its content in a message")
        return self.model_copy(update={"unknown_fields": {}}).ignoring(self.type)


_ITEM_TAGS = {
    **{kind: f"{kind} item" for kind in ("message", "reasoning", "compaction", "item_reference")},
    **{kind: f"{kind} item" for kind in ("function_call", "custom_tool_call", "tool_search_call")},
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), "output item"),
    **dict.fromkeys(("tool_search_output", "additional_tools"), "tools item"),
}


def _classify_item(item: Any) -> str:
    fields = item if isinstance(item, dict) else getattr(item, "__dict__", {})
    if (kind := fields.get("type")) is None:
        is_reference = "id" in fields and fields.keys().isdisjoint(("role", "content"))
        kind = "item_reference" if is_reference else "message"
    return _ITEM_TAGS.get(str(kind), "unknown item")


InputItem = Annotated[
    Annotated[MessageItem, Tag("message item")]
    | Annotated[ReasoningItem, Tag("reasoning item")]
    | Annotated[FunctionCallItem, Tag("function_call item")]
    | Annotated[CustomCallItem, Tag("custom_tool_call item")]
    | Annotated[SearchCallItem, Tag("tool_search_call item")]
    | Annotated[CallOutputItem, Tag("output item")]
    | Annotated[ToolsItem, Tag("tools item")]
    | Annotated[CompactionItem, Tag("compaction item")]
    | Annotated[ItemReference, Tag("item_reference item")]
    | Annotated[UnknownItem, Tag("unknown item")],
    Discriminator(_classify_item),
]

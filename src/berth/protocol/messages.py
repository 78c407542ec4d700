"""The messages of a chat request, and their content parts."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PlainValidator, TypeAdapter, field_validator, model_validator

from berth.protocol.fields import RequestModel
from berth.protocol.structured_output import FunctionReference
from berth.utils.validation import Json, drop_nulls

# Some chat templates have further roles, which only the external engines accept.
STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool")


class TextPart(BaseModel, strict=True):
    """A piece of text in a message."""

    type: Literal["text"]
    text: str


class ImageUrl(BaseModel, strict=True):
    """An image as a `data:image/` URL. Berth never fetches an address, nor lets an engine do so."""

    url: str = Field(json_schema_extra={"pattern": "^data:image/"})

    @field_validator("url")
    @classmethod
    def _require_inline_data(cls, url: str) -> str:
        if not url.startswith("data:image/"):
            raise ValueError("should be a data:image/ URL, because the server fetches nothing")
        return url


class ImagePart(BaseModel, strict=True):
    """An image in a message."""

    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before")
    @classmethod
    def _accept_bare_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value


_Parts = Annotated[
    list[Annotated[TextPart | ImagePart, Field(discriminator="type")]], Field(fail_fast=True)
]
_PARTS: TypeAdapter[_Parts] = TypeAdapter(_Parts)
_TOOL_CALLS = TypeAdapter[Any](Annotated[list[FunctionReference], Field(fail_fast=True)])


def _validate_content(value: object) -> str | list[Json]:
    """Join the parts into one string, unless one of them is an image."""
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise ValueError("should be a string or a list of content parts")
    parts = _PARTS.validate_python(value)
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    # Dumping the models drops every other key, any of which could give an engine an address.
    return "\n".join(texts) if len(texts) == len(parts) else [part.model_dump() for part in parts]


class ChatMessage(RequestModel, extra="allow"):
    """One message of a conversation.

    Unknown keys are kept. Clients send back whatever an earlier response held, such as
    `tool_calls` and `reasoning_content`, and the chat template may need it.
    """

    role: str = Field(pattern=r"^[A-Za-z][\w -]{0,63}$", examples=list(STANDARD_ROLES))
    content: Annotated[Any, PlainValidator(_validate_content, str | _Parts | None)] = ""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, content: object) -> object:
        """Read a null content as empty. Clients send one for a tool that returned nothing."""
        if isinstance(content, dict) and content.get("content", "") is None:
            content = content if content.get("role") == "assistant" else content | {"content": ""}
        return drop_nulls(content)

    @model_validator(mode="after")
    def _check_message(self) -> Self:
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError("content is required")
        if (extra := self.model_extra) and "tool_calls" in extra:
            try:
                _TOOL_CALLS.validate_python(extra["tool_calls"])
            except ValueError as error:
                expected = '{"id": ..., "function": {"name": ...}}'
                raise ValueError(f"tool_calls should be a list of {expected}") from error
        return self

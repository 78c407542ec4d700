"""What the bodies of all requests have in common."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainValidator, model_validator

from berth.utils.files import drop_nulls


def _whole(value: object) -> object:
    """JSON has one number type, and some clients write 16 as 16.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _prompts(value: object) -> list[Any]:
    def is_tokens(item: object) -> bool:
        return isinstance(item, list) and all(type(token) is int for token in item)

    if isinstance(value, str) or is_tokens(value):
        return [value]
    if not isinstance(value, list) or not all(isinstance(p, str) or is_tokens(p) for p in value):
        raise ValueError("should be a string, a list of token ids, or a list of either")
    return value


Integer = Annotated[int, BeforeValidator(_whole)]
Prompts = Annotated[list[Any], PlainValidator(_prompts)]  # each a string or a list of token ids


class RequestModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, content: object) -> object:
        return drop_nulls(content)

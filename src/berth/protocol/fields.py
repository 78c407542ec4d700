"""The base class and the field types that request bodies share."""

from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator

from berth.utils.validation import JsonSection


def _accept_whole_float(value: object) -> object:
    """Convert a float such as 16.0 to an integer, since JSON has only one number type."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_token_list(value: object) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


def _validate_prompts(value: object) -> list[Any]:
    """Check a prompt by hand, since a union would build an error for each item that fails."""
    if isinstance(value, str) or _is_token_list(value):
        return [value]
    if isinstance(value, list) and all(isinstance(p, str) or _is_token_list(p) for p in value):
        return value
    raise ValueError("should be a string, a list of token ids, or a list of either")


_Prompt = str | list[int]
Integer = Annotated[int, BeforeValidator(_accept_whole_float)]
# After validation this is always a list, in which each prompt is a string or a list of token ids.
Prompts = Annotated[list[Any], PlainValidator(_validate_prompts, _Prompt | list[_Prompt])]


class RequestModel(JsonSection, strict=True, extra="forbid"):
    """A JSON request body. Types are strict, unknown fields are refused, and null means absent."""

"""Validators and error descriptions that Berth's pydantic models share."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

Json = dict[str, Any]


def drop_nulls(content: object) -> object:
    """Remove the null values of a JSON object, so that those keys take their defaults."""
    if isinstance(content, dict):
        return {key: value for key, value in content.items() if value is not None}
    return content


def reject_bool(value: object) -> object:
    """Refuse true and false for a numeric field, which pydantic would read as 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


class JsonSection(BaseModel):
    """An immutable JSON object in which numbers must be finite and a null key counts as absent."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, content: object) -> object:
        return drop_nulls(content)


def describe_error(error: ValidationError, content: Any) -> tuple[str, str]:
    """Return the first invalid field of `content` and its problem.

    An example is `("devices[2].name", "should be a valid string")`. pydantic's location also names
    the members of a union, which the input does not have. The location is therefore followed
    through the input, keeping only the steps found there and the name of a missing field.
    """
    first, field = error.errors()[0], ""
    for depth, step in enumerate(first["loc"], 1):
        is_missing = first["type"] == "missing" and depth == len(first["loc"])
        if isinstance(content, list) and isinstance(step, int) and step < len(content):
            field, content = f"{field}[{step}]", content[step]
        elif isinstance(content, dict) and (step in content or is_missing):
            field, content = f"{field}.{step}", content.get(step)
    problem = first["msg"].removeprefix("Input ")
    if first["type"] in ("model_type", "dict_type"):
        problem = "should be an object"
    return field.lstrip("."), (problem[0].lower() + problem[1:]).removeprefix("value error, ")

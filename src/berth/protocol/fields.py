"""The base class and the field types that request bodies share."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, model_validator
from pydantic.json_schema import SkipJsonSchema

from berth.utils.validation import Json, JsonSection, drop_nulls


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


def is_mixed_prompt(value: object) -> bool:
    """Whether this is llama-server's form of one prompt that has both token ids and texts."""
    return isinstance(value, list) and set(map(type, value)) == {int, str}


def _validate_completion_prompts(value: object) -> list[Any]:
    """Also accept llama-server's mixed prompts, and its `{"prompt_string": TEXT}`."""

    def unwrap(prompt: Any) -> Any:
        is_text = isinstance(prompt, dict) and not prompt.get("multimodal_data")
        return prompt.get("prompt_string") if is_text else prompt

    if not isinstance(value, list) or _is_token_list(value):
        return _validate_prompts(unwrap(value))
    prompts = [value] if is_mixed_prompt(value) else list(map(unwrap, value))
    _validate_prompts(["" if is_mixed_prompt(prompt) else prompt for prompt in prompts])
    return [prompts] if _is_token_list(prompts) else prompts


_Prompt = str | list[int]
Integer = Annotated[int, BeforeValidator(_accept_whole_float)]
# After validation this is always a list, in which each prompt is a string or a list of token ids.
Prompts = Annotated[list[Any], PlainValidator(_validate_prompts, _Prompt | list[_Prompt])]
CompletionPrompts = Annotated[
    list[Any], PlainValidator(_validate_completion_prompts, _Prompt | list[_Prompt])
]


class RequestModel(JsonSection, strict=True, extra="forbid"):
    """A JSON request body. Types are strict, unknown fields are refused, and null means absent."""


class TolerantModel(RequestModel, extra="ignore"):
    """A request, or an object inside one, that may have fields which Berth does not know.

    Clients add fields with each release, and their users cannot remove them. Such fields are set
    aside in `unknown_fields`, which `model_dump` leaves out, so none reaches an engine by accident.

    Attributes:
        unknown_fields: The fields that this type does not declare, with their values.
        ignored_fields: Known fields that will have no effect, as the client spelled them.
        client_names: The client's spelling of each field that it sent under another name.
    """

    unknown_fields: SkipJsonSchema[Json] = Field(default={}, exclude=True)
    ignored_fields: SkipJsonSchema[tuple[str, ...]] = Field(default=(), exclude=True)
    client_names: SkipJsonSchema[dict[str, str]] = Field(default={}, exclude=True)

    @classmethod
    def respell(cls, content: Json) -> tuple[Json, dict[str, str]]:
        """Rewrite other servers' spellings as this type's. Also return the `client_names`."""
        return content, {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, content: object) -> object:
        """Drop the nulls as the base class does, and then set the unknown fields aside."""
        if not isinstance(content := drop_nulls(content), dict):
            return content
        content, client_names = cls.respell(content)
        known_keys = _list_known_keys(cls)
        if not client_names and content.keys() <= known_keys:
            return content
        known = {key: value for key, value in content.items() if key in known_keys}
        unknown = {key: value for key, value in content.items() if key not in known_keys}
        return known | {"unknown_fields": unknown, "client_names": client_names}

    def get_client_name(self, field: str) -> str:
        return self.client_names.get(field, field)

    def ignoring(self, *fields: str) -> Self:
        """Return a copy in which these fields count as ignored."""
        names = (*self.ignored_fields, *map(self.get_client_name, fields))
        return self.model_copy(update={"ignored_fields": names}) if fields else self

    def converted_from(self, original: "TolerantModel", names: Mapping[str, str]) -> Self:
        """Return a copy that reports its fields as those of another API's request.

        `names` maps this request's fields to those of `original`. Whatever `original` left unknown
        or ignored, at any depth, counts as ignored.
        """
        ignored = (*self.ignored_fields, *original.list_ignored_fields())
        client_names = {**names, **self.client_names}
        return self.model_copy(update={"ignored_fields": ignored, "client_names": client_names})

    def list_ignored_fields(self) -> list[str]:
        """Name each unknown or ignored field once. A nested one looks like `tools[].strict`."""
        return list(dict.fromkeys(_find_ignored_fields(self, "")))


TolerantT = TypeVar("TolerantT", bound=TolerantModel)


@cache
def _list_known_keys(model: type[BaseModel]) -> frozenset[str]:
    fields = model.model_fields
    return frozenset(fields[name].alias or name for name in fields.keys() - _BOOKKEEPING_FIELDS)


_BOOKKEEPING_FIELDS = frozenset(TolerantModel.model_fields)


def _find_ignored_fields(model: TolerantModel, prefix: str) -> Iterator[str]:
    yield from (prefix + model.get_client_name(name) for name in model.unknown_fields)
    yield from (prefix + name for name in model.ignored_fields)
    for name in sorted(model.model_fields_set):
        value = getattr(model, name)
        if isinstance(value, TolerantModel):
            yield from _find_ignored_fields(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], TolerantModel):
            for item in value:
                yield from _find_ignored_fields(item, f"{prefix}{name}[].")

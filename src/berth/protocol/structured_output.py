"""The request fields that constrain the output, such as `response_format` and `tools`.

Pydantic models check these fields, but a request keeps them as plain JSON in the client's key
order. Chat templates print tools as they are, so a different order would be a different prompt.
"""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import to_json

from berth.protocol.errors import shorten
from berth.protocol.schema_references import (
    extract_subschema,
    resolve_reference,
    walk_schema,
)
from berth.protocol.schema_repairs import repair_schema
from berth.protocol.schema_rewrites import is_impossible, relax_schema, rewrite_schema
from berth.utils.validation import Json

MAX_SCHEMA_BYTES = 256 * 2**10
MAX_SCHEMA_DEPTH = 64
MAX_TOOLS = 512
# A name may have spaces inside it. `$` alone would allow a final newline.
_FUNCTION_NAME = re.compile(r"^(?! )[\w.:/@+ -]{1,128}(?<! )(?!\n)$")


def _find_excess(schema: Json) -> str | None:
    """Say how a JSON Schema is too large or too deep to compile, if it is."""
    if (size_bytes := len(to_json(schema))) > MAX_SCHEMA_BYTES:
        return f"is {size_bytes} bytes, and the limit is {MAX_SCHEMA_BYTES}"
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        groups = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
        if not level:
            return None
    return f"is nested more than {MAX_SCHEMA_DEPTH} deep"


def _check_schema(schema: Json) -> Json:
    """Check a JSON Schema's size, depth and references. Its keywords are left to the engine."""
    if excess := _find_excess(schema):
        raise ValueError(excess)
    for node in walk_schema(schema):
        if isinstance(target := node.get("$ref"), str) and not target.startswith("#"):
            raise ValueError(f"refers to {shorten(target)!r}. Nothing is fetched; use #/$defs")
    return schema


_JsonSchema = Annotated[Json, AfterValidator(_check_schema)]
_Source = Annotated[str, Field(max_length=MAX_SCHEMA_BYTES)]


class TextFormat(BaseModel, strict=True):
    """Asks for unconstrained text."""

    type: Literal["text"]


class JsonObjectFormat(BaseModel, strict=True):
    """Asks for any JSON object or, in llama.cpp's spelling, for one that matches `schema`."""

    type: Literal["json_object"]
    json_schema: _JsonSchema = Field({}, alias="schema")


class ResponseSchema(BaseModel, strict=True):
    """The JSON Schema that the output must match."""

    json_schema: _JsonSchema = Field(alias="schema")


class JsonSchemaFormat(BaseModel, strict=True):
    """Asks for JSON that matches a schema."""

    type: Literal["json_schema"]
    json_schema: ResponseSchema


class FunctionDefinition(BaseModel, strict=True):
    """A function that the model may call."""

    name: str = Field(pattern=_FUNCTION_NAME)
    description: Annotated[str | None, BeforeValidator(lambda value: value or None)] = None
    strict: bool | None = Field(None, strict=False)
    parameters: Json | None = None

    @field_validator("name", mode="before")
    @classmethod
    def _explain_name(cls, name: object) -> object:
        """pydantic's own message would only quote the pattern."""
        if isinstance(name, str) and not _FUNCTION_NAME.match(name):
            raise ValueError("should have 1 to 128 letters, digits, inner spaces or any of _-.:/@+")
        return name

    @field_validator("parameters")
    @classmethod
    def _check_strict_schema(cls, schema: Json | None, info: ValidationInfo) -> Json | None:
        """Agents pass on the schemas of other people's tools, so only a strict one is checked."""
        if not (schema and info.data.get("strict")):
            return schema
        if _check_schema(schema).get("type", "object") != "object":
            raise ValueError('should have the type "object"')
        return schema


class FunctionTool(BaseModel, strict=True):
    """An entry of `tools`."""

    type: Literal["function"]
    function: FunctionDefinition


class FunctionName(BaseModel, strict=True):
    """The name of a function."""

    name: str = Field(min_length=1)


class FunctionReference(BaseModel, strict=True):
    """An object that names a function: a `tool_choice`, or a tool call in an earlier message."""

    function: FunctionName


_ToolMode = Literal["none", "auto", "required"]
_AnyFormat = Annotated[
    TextFormat | JsonObjectFormat | JsonSchemaFormat, Field(discriminator="type")
]
_ANY_FORMAT = TypeAdapter[Any](_AnyFormat)


def _validate_response_format(value: Any) -> Json:
    _ANY_FORMAT.validate_python(value)
    if value["type"] == "json_schema":
        json_schema = value["json_schema"]
    elif "schema" in value:
        json_schema = {"schema": value["schema"]}
    else:
        return {"type": value["type"]}
    return {"type": "json_schema", "json_schema": {"name": "answer", **json_schema}}


def _validate_tool(value: Any) -> Json:
    FunctionTool.model_validate(value)
    function = {key: item for key, item in value["function"].items() if item is not None}
    return {"type": "function", "function": function}


def _validate_tool_choice(value: object) -> object:
    if isinstance(value, dict):
        return {"type": "function", **FunctionReference.model_validate(value).model_dump()}
    if value not in get_args(_ToolMode):
        raise ValueError('should be "none", "auto", "required" or an object that names a function')
    return value


ResponseFormat = Annotated[Json, PlainValidator(_validate_response_format, _AnyFormat)]
Tool = Annotated[Json, PlainValidator(_validate_tool, FunctionTool)]
ToolChoice = Annotated[Any, PlainValidator(_validate_tool_choice, _ToolMode | FunctionTool)]


class TextConstraint(BaseModel, strict=True, extra="forbid", frozen=True):
    """Constrains the output to a regular expression, one of some strings, or a grammar.

    This is vLLM's `structured_outputs`, less its JSON forms, which become a `response_format`.
    A grammar is in llama.cpp's GBNF or in Lark's syntax.
    """

    regex: _Source | None = None
    choice: Annotated[list[_Source], Field(min_length=1, max_length=2**14)] | None = None
    grammar: _Source | None = None

    @model_validator(mode="after")
    def _require_one(self) -> Self:
        if sum(value is not None for value in (self.regex, self.choice, self.grammar)) != 1:
            raise ValueError("should have exactly one of json, regex, choice and grammar")
        if sum(map(len, self.choice or ())) > MAX_SCHEMA_BYTES:
            raise ValueError(f"should have at most {MAX_SCHEMA_BYTES} characters in its choices")
        return self


def get_response_schema(response_format: Json) -> Json | None:
    """Return the JSON Schema that the output must match, or None for plain text."""
    if response_format["type"] == "text":
        return None
    schema: Json = response_format.get("json_schema", {}).get("schema", {"type": "object"})
    return schema


def build_arguments_schema(tool: Json) -> Json:
    """Return the schema of a tool's arguments, which is an object's, with its objects closed.

    Unless the tool is strict, its mistakes are repaired and unenforceable keywords are dropped.
    """
    function = tool["function"]
    given = function.get("parameters", {"properties": {}})
    if function.get("strict"):
        schema = rewrite_schema(extract_subschema(given, given) | {"type": "object"}, strict=True)
    elif _find_excess(given):
        return {"type": "object"}
    else:
        schema = repair_schema(given) | {"type": "object"}
        for node in walk_schema(schema):
            # Many tools describe a free-form argument so. Closed, it could only be empty.
            if node is not schema and node.get("properties") == {} and "allOf" not in node:
                node.setdefault("additionalProperties", True)
        schema, _ = relax_schema(schema)
        for node in walk_schema(schema):  # No call could satisfy a demand for the impossible.
            if is_impossible(node):
                del node["enum"]
            listed, other = node.get("properties", {}), node.get("additionalProperties")
            if "required" in node and "patternProperties" not in node:
                node["required"] = [
                    k for k in node["required"] if listed.get(k, other) is not False
                ]
    if "$ref" in schema and "type" not in schema:  # pydantic writes a recursive model so.
        schema = extract_subschema(resolve_reference(schema, schema), schema)
    return schema if "anyOf" in schema else schema | {"type": "object"}

"""The fields that give an answer its shape: `response_format`, `tools` and `tool_choice`."""

import re
from typing import Any

from pydantic_core import to_json

from berth.protocol.errors import shorten

Json = dict[str, Any]

MAX_SCHEMA_BYTES = 256 * 2**10
MAX_SCHEMA_DEPTH = 64
MAX_TOOLS = 512
_NAME = re.compile(r"[\w.:/@+-]{1,128}")
_ANY_OBJECT = {"type": "object"}


def checked_format(value: Json) -> Json:
    kind = value.get("type")
    if kind in ("text", "json_object") and value.keys() == {"type"}:
        return value
    if kind == "json_object" and value.keys() == {"type", "schema"}:  # llama.cpp's spelling
        return checked_format({"type": "json_schema", "json_schema": {"schema": value["schema"]}})
    described = value.get("json_schema")
    if kind != "json_schema" or not isinstance(described, dict):
        raise ValueError(
            'should be {"type": "json_object"}, {"type": "json_schema", "json_schema": '
            '{"schema": ...}} or {"type": "text"}'
        )
    _check_schema(described.get("schema"), "json_schema.schema")
    return {"type": kind, kind: {"name": "answer", **described}}


def get_response_schema(response_format: Json) -> Json | None:
    if response_format["type"] == "text":
        return None
    schema: Json = response_format.get("json_schema", {}).get("schema", _ANY_OBJECT)
    return schema


def checked_tool(value: Json) -> Json:
    function = value.get("function")
    if value.get("type") != "function" or not isinstance(function, dict):
        raise ValueError('should be {"type": "function", "function": {"name": ...}}')
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        raise ValueError("function.name should be 1 to 128 letters, digits or _.:/@+-")
    if not isinstance(function.get("description") or "", str):
        raise ValueError("function.description should be a string")
    if (parameters := function.get("parameters")) is not None:
        _check_schema(parameters, "function.parameters")
        if parameters.get("type", "object") != "object":
            raise ValueError('function.parameters should have the type "object"')
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def checked_choice(value: object) -> object:
    if value in ("none", "auto", "required"):
        return value
    if name := function_name(value):
        return {"type": "function", "function": {"name": name}}
    raise ValueError(
        'should be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
    )


def function_name(entry: object) -> str | None:
    """Of a tool, a choice or a call."""
    function = entry.get("function") if isinstance(entry, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


def check_calls(calls: object) -> None:
    """Those of an earlier message."""
    if not isinstance(calls, list) or not all(map(function_name, calls)):
        raise ValueError('tool_calls should be a list of {"id": ..., "function": {"name": ...}}')


def build_arguments_schema(tool: Json) -> Json:
    """With no argument beyond those listed, unless the schema leaves room for some."""
    schema = {**tool["function"].get("parameters", {"properties": {}}), **_ANY_OBJECT}
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys().isdisjoint(("patternProperties", "allOf", "anyOf", "oneOf", "$ref"))
    if is_plain and isinstance(listed, dict) and isinstance(required, list):
        schema.setdefault("additionalProperties", any(str(key) not in listed for key in required))
    return schema


def _check_schema(schema: object, field: str) -> None:
    """Only what is cheap. Each engine compiles it, and knows which keywords it lacks."""
    if not isinstance(schema, dict):
        raise ValueError(f"{field} should be a JSON Schema, as an object")
    if (size_bytes := len(to_json(schema))) > MAX_SCHEMA_BYTES:
        raise ValueError(f"{field} is {size_bytes} bytes, and may be {MAX_SCHEMA_BYTES}")
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        for each in level:
            target = each.get("$ref") if isinstance(each, dict) else None
            if isinstance(target, str) and not target.startswith("#"):
                raise ValueError(
                    f"{field} refers to {shorten(target)!r}. Nothing is fetched; use #/$defs"
                )
        inner = (item for x in level for item in (x.values() if isinstance(x, dict) else x))
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise ValueError(f"{field} is nested more than {MAX_SCHEMA_DEPTH} deep")

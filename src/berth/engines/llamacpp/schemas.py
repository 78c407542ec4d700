"""Removes from a tool's JSON Schema the keywords that llama-server cannot compile.

One such keyword makes it refuse the whole request or, on older builds, drop every constraint.
"""

import re
from typing import Any

from berth.engines.llamacpp.gbnf import MAX_REPETITIONS
from berth.utils.validation import Json

_ANY_VALUE = {"description": "Any value"}  # llama-server reads `{}` as any object.
_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_BOUNDS = ("minLength", "maxLength", "minItems", "maxItems")
# Every build compiles an anchored pattern without `(?`, class escapes or long repetitions.
_SIMPLE_PATTERN = re.compile(r"\^(?!.*(\(\?|\\[^.\\]|\d{3}|[*+?}]\?|[^\[]\^|\$.)).*\$")


def relax_schema(schema: Json) -> Json:
    """Return a schema that llama-server can compile, and that allows all that `schema` does."""

    def relax(node: Any) -> Json:
        if not isinstance(node, dict):
            return _ANY_VALUE
        relaxed = {key: value for key, value in node.items() if _compiles(key, value, schema)}
        for key, value in relaxed.items():
            if key in _SCHEMA_MAPS and isinstance(value, dict):
                relaxed[key] = {name: relax(item) for name, item in value.items()}
            elif key in _SCHEMA_LISTS and isinstance(value, list):
                relaxed[key] = [relax(item) for item in value]
            elif key == "items" or (key == "additionalProperties" and isinstance(value, dict)):
                relaxed[key] = relax(value)
        return relaxed or _ANY_VALUE

    return relax(schema)


def relax_tools(tools: list[Json]) -> list[Json]:
    """Relax the parameters of each tool that is not `strict`."""
    return [
        tool
        if (function := tool["function"]).get("strict")
        else tool | {"function": function | {"parameters": relax_schema(function["parameters"])}}
        for tool in tools
    ]


def _compiles(keyword: str, value: Any, root: Json) -> bool:
    if keyword == "pattern":
        return (
            isinstance(value, str) and len(value) < 1024 and bool(_SIMPLE_PATTERN.fullmatch(value))
        )
    if keyword == "type":
        return all(name in _TYPES for name in (value if isinstance(value, list) else [value]))
    if keyword == "$ref":
        target: Any = root
        for key in str(value).split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return str(value).startswith("#/") and isinstance(target, dict)
    if keyword in _BOUNDS:
        return type(value) is int and value < MAX_REPETITIONS
    return value != [] or keyword not in (*_SCHEMA_LISTS, "enum")

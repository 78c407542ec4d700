"""Repairs the mistakes that tools' JSON Schemas commonly have, such as Python's names of types."""

import json
import math
from itertools import product
from typing import Any

from berth.protocol.errors import shorten
from berth.protocol.schema_patterns import is_valid_pattern
from berth.protocol.schema_references import (
    BOUNDS,
    COUNTS,
    SCHEMA_MAPS,
    SUBSCHEMAS,
    UNRESOLVED,
    extract_subschema,
    find_target,
    resolve_reference,
    walk_schema,
)
from berth.utils.validation import Json

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
# Each keyword maps to what it limits.
_LOWER_LIMITS = {key: key.partition("in")[2] for key in (*BOUNDS, *COUNTS) if "min" in key.lower()}
_UPPER_LIMITS = {key: key.partition("ax")[2] for key in (*BOUNDS, *COUNTS) if "max" in key.lower()}
_MAX_FACTOR = 10**6
_TYPE_NAMES = {name: name for name in TYPES} | {
    **dict.fromkeys(("dict", "map"), "object"),
    **dict.fromkeys(("list", "tuple", "set"), "array"),
    **dict.fromkeys(("float", "double"), "number"),
    **dict.fromkeys(("int", "long"), "integer"),
    **{"str": "string", "bool": "boolean", "none": "null"},
}


def repair_schema(schema: Json) -> Json:
    """Return a copy of a schema that has only well-formed keywords, and no broken reference."""
    root = extract_subschema(schema, schema)
    for node in walk_schema(root):
        for keyword, value in list(node.items()):
            if not is_well_formed(keyword, value, root):
                node[keyword] = _repair_value(keyword, value)
                if not is_well_formed(keyword, node[keyword], root):
                    del node[keyword]
        for keyword in _list_unusable(node, root):
            node.pop(keyword, None)
    return root


def find_mistake(schema: Json) -> str | None:
    """Describe the first keyword of a schema whose value is not valid, if there is one."""
    for node in walk_schema(root := extract_subschema(schema, schema)):
        for keyword, value in node.items():
            if not is_well_formed(keyword, value, root):
                text = shorten(json.dumps(value))
                if keyword == "$ref":
                    return f"the $ref {text} points to no part of it"
                return f"{text} is not a valid value for the keyword {keyword}"
    return None


def _list_unusable(node: Json, root: Json) -> list[str]:
    """Return the keywords that are well formed, but that no value can or no grammar could meet."""
    unusable = []
    for low, high in product(node.keys() & _LOWER_LIMITS, node.keys() & _UPPER_LIMITS):
        if _LOWER_LIMITS[low] == _UPPER_LIMITS[high] and node[low] > node[high]:
            unusable += [] if bool in (type(node[low]), type(node[high])) else [low, high]
    if "pattern" in node and not is_valid_pattern(node["pattern"]):
        unusable.append("pattern")
    if not 1 / _MAX_FACTOR <= node.get("multipleOf", 1) <= _MAX_FACTOR:
        unusable.append("multipleOf")
    if "$ref" in node and resolve_reference(node, root) is UNRESOLVED:
        unusable.append("$ref")
    return unusable


def is_sound(node: Json, root: Json) -> bool:
    """Return whether all the keywords at the top of a subschema are well formed."""
    return all(is_well_formed(keyword, value, root) for keyword, value in node.items())


def is_well_formed(keyword: str, value: Any, root: Json) -> bool:
    """Return whether a keyword has a value of the kind that JSON Schema requires."""
    if keyword == "type":
        return value != [] and all(name in TYPES for name in list_types(value))
    if keyword == "$ref":
        return find_target(value, root) is not None
    if keyword in SCHEMA_MAPS:
        return isinstance(value, dict) and all(map(_is_schema, value.values()))
    if keyword in _SCHEMA_LISTS or (keyword == "items" and isinstance(value, list)):
        return isinstance(value, list) and bool(value) and all(map(_is_schema, value))
    if keyword in SUBSCHEMAS:
        return _is_schema(value)
    if keyword in COUNTS:
        return type(value) is int and value >= 0
    if keyword in BOUNDS:
        return _is_number(value) or (keyword.startswith("exclusive") and isinstance(value, bool))
    if keyword == "multipleOf":
        return _is_number(value) and value > 0
    if keyword == "required":
        return isinstance(value, list) and all(isinstance(name, str) for name in value)
    if keyword == "enum":
        return isinstance(value, list) and bool(value)
    return isinstance(value, str) or keyword not in ("pattern", "format")


def list_types(value: Any) -> list[Any]:
    """Return the value of a `type` as a list."""
    return value if isinstance(value, list) else [value]


def _repair_value(keyword: str, value: Any) -> Any:
    """Return what a malformed value most likely means, or else the value."""
    if keyword == "type":
        names = [_TYPE_NAMES.get(str(name).lower()) for name in list_types(value)]
        return names if isinstance(value, list) else names[0]
    if keyword in SCHEMA_MAPS and isinstance(value, dict):
        return {name: _repair_subschema(each) for name, each in value.items()}
    if keyword == "items" and isinstance(value, str):
        return _repair_subschema(value)
    if keyword in COUNTS and isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _repair_subschema(value: Any) -> Any:
    """Read a name, where there should be a schema, as that of a type."""
    if _is_schema(value):
        return value
    return {"type": value} if isinstance(value, str) else {}


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))

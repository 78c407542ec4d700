"""Finds the subschemas of a JSON Schema, and follows the references between them."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from berth.utils.validation import Json

DEFINITIONS = ("$defs", "definitions")
SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", *DEFINITIONS)
SUBSCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contains"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_MAX_REFERENCES = 16


def walk_schema(root: object) -> Iterator[Json]:
    """Yield a schema and all its subschemas. Each may be edited before its own are looked for."""
    nodes = [root]
    while nodes:
        if isinstance(node := nodes.pop(), list):
            nodes += node
        elif isinstance(node, dict):
            yield node
            for keyword, value in node.items():
                if keyword in SUBSCHEMAS:
                    nodes.append(value)
                elif keyword in SCHEMA_MAPS and isinstance(value, dict):
                    nodes += value.values()


def find_target(pointer: object, root: Json) -> Json | bool | None:
    """Return the schema that the value of a `$ref` points to, or None if `root` has none there."""
    if not isinstance(pointer, str) or not (pointer == "#" or pointer.startswith("#/")):
        return None
    node: Any = root
    for key in unquote(pointer).split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        key = key.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, dict | bool) else None


def resolve_reference(node: Any, root: Json) -> Json:
    """Follow references to a schema. If there is none, return one that no rewrite applies to."""
    for _ in range(_MAX_REFERENCES):
        if not isinstance(node, dict):
            break
        if not isinstance(pointer := node.get("$ref"), str):
            return node
        node = find_target(pointer, root)
    return {"allOf": []}


def extract_subschema(node: Any, root: Json) -> Json:
    """Return a copy of a subschema of `root` that stands alone, with the definitions it reaches."""
    extracted, definitions = _copy_without_definitions(node), Json()
    names: dict[int, str] = {}
    pending = [extracted]
    while pending:
        for each in walk_schema(pending.pop()):
            if (target := find_target(each.get("$ref"), root)) is None:
                continue
            if id(target) not in names:
                names[id(target)] = name = f"definition-{len(names)}"
                definitions[name] = _copy_without_definitions(target)
                pending.append(definitions[name])
            each["$ref"] = f"#/$defs/{names[id(target)]}"
    return extracted | {"$defs": definitions} if definitions else extracted


def _copy_without_definitions(node: Any) -> Json:
    if not isinstance(node, dict):
        return {"enum": []} if node is False else {}
    omitted = (*DEFINITIONS, "$id")  # An `$id` would change what the references inside it mean.
    copy: Json = json.loads(json.dumps({k: v for k, v in node.items() if k not in omitted}))
    return copy

"""Finds the subschemas of a JSON Schema, and follows the references between them."""

import json
import re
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
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# These keywords restrict a value. Any other is an annotation.
ASSERTIONS = frozenset(
    (
        *SUBSCHEMAS,
        *BOUNDS,
        *COUNTS,
        *("type", "const", "enum", "pattern", "format", "multipleOf", "uniqueItems"),
        *("properties", "patternProperties", "required", "minContains", "maxContains"),
        *("dependentRequired", "dependentSchemas", "dependencies"),
        *("$ref", "$dynamicRef", "$recursiveRef"),
    )
)
UNRESOLVED: Json = {"allOf": []}  # No rewrite applies to this schema.
_MAX_REFERENCES = 16
# llama.cpp names a rule after its definition, and would confuse names that differ only in these.
_UNSAFE_IN_NAME = re.compile("[^A-Za-z0-9-]")
_INDEX = re.compile("[0-9]{1,9}")


def walk_schema(root: object) -> Iterator[Json]:
    """Yield a schema and all its subschemas. Each may be edited before its own are looked for."""
    nodes = [root]
    while nodes:
        if isinstance(node := nodes.pop(), list):
            nodes += node
        elif isinstance(node, dict):
            yield node
            nodes += list_subschemas(node)
            for keyword in DEFINITIONS:
                if isinstance(definitions := node.get(keyword), dict):
                    nodes += definitions.values()


def has_keyword(schema: Json, keyword: str) -> bool:
    """Return whether a schema or any of its subschemas has a keyword."""
    return any(keyword in node for node in walk_schema(schema))


def list_subschemas(node: Json) -> list[Any]:
    """Return the schemas, and lists of schemas, that a schema applies to a value or its parts."""
    found = []
    for keyword, value in node.items():
        if keyword in SUBSCHEMAS:
            found.append(value)
        elif keyword in SCHEMA_MAPS and keyword not in DEFINITIONS and isinstance(value, dict):
            found += value.values()
    return found


def find_target(pointer: object, root: Json) -> Json | bool | None:
    """Return the schema that the value of a `$ref` points to, or None if `root` has none there."""
    if not isinstance(pointer, str) or not (pointer == "#" or pointer.startswith("#/")):
        return None
    node: Any = root
    for key in unquote(pointer).split("/")[1:]:
        if isinstance(node, list) and _INDEX.fullmatch(key) and int(key) < len(node):
            node = node[int(key)]
        else:
            key = key.replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, dict | bool) else None


def resolve_reference(node: Any, root: Json) -> Json:
    """Follow references to a schema. Return `UNRESOLVED` for a boolean, a cycle or none."""
    for _ in range(_MAX_REFERENCES):
        if not isinstance(node, dict):
            break
        if not isinstance(pointer := node.get("$ref"), str):
            return node
        node = find_target(pointer, root)
    return UNRESOLVED


def extract_subschema(node: Any, root: Json, prefix: str = "") -> Json:
    """Return a copy of a subschema of `root` that stands alone, with the definitions it reaches.

    Every reference that has a target then points at an entry of `$defs`, whose name is `prefix`
    and the last part of the original reference.
    """
    extracted, definitions = _copy_without_definitions(node), Json()
    names: dict[int, str] = {}
    pending, aliases = [extracted], None
    while pending:
        for each in walk_schema(pending.pop()):
            for keyword in (*DEFINITIONS, "$id", "$anchor"):
                each.pop(keyword, None)
            if not isinstance(pointer := each.get("$ref"), str):
                continue
            if (target := find_target(pointer, root)) is None:
                aliases = _list_aliases(root) if aliases is None else aliases
                if (target := aliases.get(pointer)) is None:
                    continue
            if id(target) not in names:
                name = prefix + (_UNSAFE_IN_NAME.sub("", pointer.rpartition("/")[2]) or "self")
                while name in definitions:
                    name += f"-{len(names)}"
                names[id(target)] = name
                definitions[name] = _copy_without_definitions(target)
                pending.append(definitions[name])
            each["$ref"] = f"#/$defs/{names[id(target)]}"
    return extracted | {"$defs": definitions} if definitions else extracted


def _list_aliases(root: Json) -> Json:
    """Map the references that are not paths from the root to their targets.

    These name an anchor, an id, or a definition of a schema that was pasted into this one.
    """
    aliases = Json()
    for node in walk_schema(root):
        if isinstance(anchor := node.get("$anchor"), str):
            aliases[f"#{anchor}"] = node
        if isinstance(name := node.get("$id"), str):
            aliases[name] = node
        for keyword in DEFINITIONS:
            if isinstance(nested := node.get(keyword), dict):
                aliases |= {f"#/{keyword}/{name}": each for name, each in nested.items()}
    return aliases


def _copy_without_definitions(node: Any) -> Json:
    if not isinstance(node, dict):
        return {"enum": []} if node is False else {}
    return copy_schema({key: value for key, value in node.items() if key not in DEFINITIONS})


def copy_schema(schema: Json) -> Json:
    """Return a deep copy, in which no two places share a subschema."""
    copy: Json = json.loads(json.dumps(schema))
    return copy

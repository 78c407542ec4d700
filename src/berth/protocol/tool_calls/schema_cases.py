"""Says which values a tool's schema allows for an argument, for syntaxes that are not JSON."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import jsonschema_rs

from berth.protocol.schema_references import extract_subschema, find_target
from berth.protocol.schema_rewrites import rewrite_schema
from berth.protocol.structured_output import build_arguments_schema
from berth.utils.validation import Json

JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")
_TYPE_NAMES: dict[type, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_MAX_STEPS = 1024  # References let a small schema describe very many cases.
_MAX_DEPTH = 32


class ComplexSchemaError(Exception):
    """A schema cannot be split into cases, or its cases cannot be written in some syntax."""

    def __init__(self, reason: str = "this model's tool calls cannot be constrained to it") -> None:
        super().__init__(reason)


@dataclass(frozen=True)
class ToolSchema:
    """The schema of a tool's arguments.

    A *case* is a schema with one `type`, and with no `$ref`, `const`, `anyOf` or `oneOf` at its
    top. Its `allOf` holds only further patterns. A value matches a schema if it matches one of the
    schema's cases.
    """

    source: Json
    is_strict: bool = False
    keeps_patterns: bool = True

    @classmethod
    def from_tool(cls, tool: Json) -> Self:
        return cls(build_arguments_schema(tool), bool(tool["function"].get("strict")))

    @cached_property
    def root(self) -> Json:
        return rewrite_schema(self.source, strict=self.is_strict, keep_patterns=self.keeps_patterns)

    def list_cases(self, node: object) -> list[Json]:
        """Return the cases of a part of the schema. Raises `ComplexSchemaError`."""
        return [case for flat in _Flattener(self.root).flatten(node, 0) for case in _by_type(flat)]

    def list_argument_cases(self, key: str) -> list[Json]:
        """Return the cases of one argument. If the schema does not say, it may have any type."""
        try:
            objects = self.list_cases(self.root)
            nodes = [each["properties"][key] for each in objects if key in each["properties"]]
            nodes = nodes or [each.get("additionalProperties", True) for each in objects]
            cases = self.list_cases({"anyOf": nodes})
        except ComplexSchemaError:
            cases = []
        return cases or self.list_cases(True)

    def matches(self, value: object, case: Json) -> bool:
        """Whether a value is valid. Under a case that is not a valid schema, its type decides."""
        try:
            validator = jsonschema_rs.Draft202012Validator(
                extract_subschema(case, self.root),
                pattern_options=jsonschema_rs.RegexOptions(),  # It takes linear time.
                retriever=_refuse_retrieval,
            )
            return bool(validator.is_valid(value))
        except ValueError:
            return _has_type(value, case["type"])


def list_patterns(case: Json) -> list[str]:
    """Return the regular expressions that each of a case's strings must match."""
    return [each["pattern"] for each in (case, *case.get("allOf", ())) if each.get("pattern")]


def _refuse_retrieval(uri: str) -> Json:
    raise ValueError(f"Berth does not fetch {uri}.")


def _has_type(value: object, name: str) -> bool:
    actual = _TYPE_NAMES[type(value)]
    return actual == name or (actual, name) == ("integer", "number")


def _list_types(node: Json) -> list[Any]:
    types = node.get("type", JSON_TYPES)
    return list(types) if isinstance(types, list | tuple) else [types]


def _by_type(node: Json) -> list[Json]:
    """Split a schema that has no unions or references into one case for each of its types."""
    cases = []
    for name in _list_types(node):
        if name not in (*JSON_TYPES, "integer"):
            raise ComplexSchemaError
        case = node | {"type": name}
        if "enum" in node:
            case["enum"] = [value for value in node["enum"] if _has_type(value, name)]
        if name == "object":
            case = {"properties": {}, "required": []} | case
        if case.get("enum", True):
            cases.append(case)
    return cases


class _Flattener:
    """Multiplies out the references and unions at the top of a schema, within a limit on work."""

    def __init__(self, root: Json) -> None:
        self._root, self._num_steps = root, 0

    def flatten(self, node: object, depth: int) -> list[Json]:
        if isinstance(node, bool):
            return [{}] * node
        if not isinstance(node, dict) or depth > _MAX_DEPTH or not _is_well_formed(node):
            raise ComplexSchemaError
        own = dict(node)
        if "const" in own:
            own["enum"] = [own.pop("const")]
        # A value matches one part of each group.
        groups = [[part] for part in own.pop("allOf", ())]
        groups += [own.pop(keyword) for keyword in ("anyOf", "oneOf") if keyword in own]
        if "$ref" in own:
            groups.append([find_target(own.pop("$ref"), self._root)])
        flat = [own]
        for group in groups:
            choices = [each for part in group for each in self.flatten(part, depth + 1)]
            self._num_steps += len(flat) * len(choices) + 1
            if self._num_steps > _MAX_STEPS:
                raise ComplexSchemaError
            flat = [_intersect(first, second) for first in flat for second in choices]
        return flat


def _is_well_formed(node: Json) -> bool:
    lists = ("allOf", "anyOf", "oneOf", "enum", "required", "prefixItems")
    counts = ("minItems", "maxItems", "minLength", "maxLength")
    return (
        all(isinstance(node.get(keyword, []), list) for keyword in lists)
        and all(isinstance(count := node.get(key, 0), int) and count >= 0 for key in counts)
        and all(isinstance(key, str) for key in node.get("required", ()))
        and isinstance(node.get("properties", {}), dict)
        and isinstance(node.get("pattern", ""), str)
    )


def _intersect(first: Json, second: Json) -> Json:
    """Return a schema for the values that match both, which have no unions at their top."""
    both = first | second
    for keyword in first.keys() & second.keys() - {"$defs", "definitions", "properties"}:
        a, b = first[keyword], second[keyword]
        if keyword == "type":
            types_a, types_b = _list_types(first), _list_types(second)
            numeric = ("integer", "number")
            both["type"] = [name for name in types_a if name in types_b]
            if any(n in types_a for n in numeric) and any(n in types_b for n in numeric):
                both["type"] += [] if any(n in both["type"] for n in numeric) else ["integer"]
        elif keyword == "enum":
            allowed = set(map(json.dumps, b))
            both["enum"] = [value for value in a if json.dumps(value) in allowed]
        elif keyword == "required":
            both["required"] = list(dict.fromkeys(a + b))
        elif keyword in ("additionalProperties", "items"):
            both[keyword] = _both(a, b)
        elif a != b and keyword not in ("pattern", "allOf"):
            raise ComplexSchemaError
    if patterns := list(dict.fromkeys(list_patterns(first) + list_patterns(second))):
        both["pattern"] = patterns[0]
        both |= {"allOf": [{"pattern": each} for each in patterns[1:]]} if patterns[1:] else {}
    if keys := first.get("properties", {}) | second.get("properties", {}):
        both["properties"] = {
            key: _both(_get_property(first, key), _get_property(second, key)) for key in keys
        }
    return both


def _get_property(node: Json, key: str) -> object:
    return node.get("properties", {}).get(key, node.get("additionalProperties", True))


def _both(first: object, second: object) -> object:
    if first is True or second is False:
        return second
    return first if second is True or first is False else {"allOf": [first, second]}

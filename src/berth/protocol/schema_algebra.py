"""Multiplies out a schema's references, unions and intersections into plain alternatives."""

import json
from typing import Any

from berth.protocol.schema_references import ASSERTIONS, BOUNDS, COUNTS, find_target
from berth.protocol.schema_repairs import is_sound, list_types
from berth.utils.validation import Json

# The meaning of these depends on the keywords beside them, which a merge would change.
_POSITIONAL = frozenset(
    ("patternProperties", "prefixItems", "unevaluatedProperties", "unevaluatedItems", "if")
)
_CONTENTS = frozenset(("properties", "additionalProperties", "items", "then", "else")) | _POSITIONAL
_MERGED_APART = frozenset(("properties", "pattern", "allOf"))
_MAX_COPIED_CHARS = 2**20  # References let a small schema describe very many combinations.
_MIN_STEP_CHARS = 32
_MAX_DEPTH = 32


class CannotMergeError(Exception):
    """Some schemas have keywords that do not combine, or too many combinations."""


class UnionExpander:
    """Expands the parts of one schema, within one limit on its work."""

    def __init__(self, root: Json) -> None:
        self._root, self._num_chars_left = root, _MAX_COPIED_CHARS

    def expand(self, node: Any, depth: int = 0) -> list[Json]:
        """Return the alternatives of a schema, none of which has a reference or union on top.

        An alternative's `allOf` holds only further patterns. Raises `CannotMergeError`.
        """
        if isinstance(node, bool):
            return [{}] if node else []
        if not isinstance(node, dict):
            raise CannotMergeError
        if node.get("enum") == []:
            return []
        self._charge(sum(len(value) for value in node.values() if isinstance(value, dict | list)))
        if depth > _MAX_DEPTH or not is_sound(node, self._root) or "oneOf" in node:
            raise CannotMergeError
        own = {key: value for key, value in node.items() if key not in ("allOf", "anyOf", "$ref")}
        if "const" in own:
            own["enum"] = [own.pop("const")]
        # A value matches one schema of each group. Their order becomes that of the properties.
        groups = [] if "properties" in own else [[own]]
        for keyword, value in node.items():
            if keyword == "properties":
                groups.append([own])
            elif keyword == "$ref":
                groups.append(self.expand(find_target(value, self._root), depth + 1))
            elif keyword == "allOf":
                groups += [self.expand(part, depth + 1) for part in value]
            elif keyword == "anyOf":
                groups.append([c for part in value for c in self.expand(part, depth + 1)])
        cases: list[Json] = [{}]
        for group in groups:
            pairs = (self._intersect(first, second) for first in cases for second in group)
            cases = [case for case in pairs if case is not None]
        return cases

    def _charge(self, num_chars: int) -> None:
        self._num_chars_left -= num_chars + _MIN_STEP_CHARS
        if self._num_chars_left < 0:
            raise CannotMergeError

    def _intersect(self, first: Json, second: Json) -> Json | None:
        """Return the schema of the values that match both, or None if clearly none do."""
        self._charge(len(json.dumps([first, second])))
        has_contents = first.keys() & _CONTENTS and second.keys() & _CONTENTS
        if has_contents and (first | second).keys() & _POSITIONAL:
            raise CannotMergeError
        both = first | second
        for keyword in first.keys() & second.keys() & ASSERTIONS - _MERGED_APART:
            both[keyword] = _intersect_keyword(keyword, first[keyword], second[keyword])
        if patterns := list(dict.fromkeys(list_patterns(first) + list_patterns(second))):
            both["pattern"] = patterns[0]
            both |= {"allOf": [{"pattern": each} for each in patterns[1:]]} if patterns[1:] else {}
        if "properties" in both:
            keys = first.get("properties", {}) | second.get("properties", {})
            others = [each.get("additionalProperties") for each in (first, second)]
            self._charge(len(keys) * len(json.dumps(others)))  # Each key may get a copy of these.
            both["properties"] = {
                key: _join(_get_property(first, key), _get_property(second, key)) for key in keys
            }
        if "enum" in both and "type" in both:
            types = set(list_types(both["type"]))
            both["enum"] = [value for value in both["enum"] if types & list_types_of(value)]
        if both.get("type") == "object" and any(
            _get_property(both, key) is False for key in both.get("required", ())
        ):
            return None
        return None if [] in (both.get("type"), both.get("enum")) else both


def _intersect_keyword(keyword: str, first: Any, second: Any) -> Any:
    if json.dumps(first) == json.dumps(second):
        return first
    if keyword == "type":
        a, b = (list_types(x) + ["integer"] * ("number" in list_types(x)) for x in (first, second))
        names = [name for name in dict.fromkeys(a) if name in b]
        if "number" in names:
            names.remove("integer")
        return names[0] if len(names) == 1 else names
    if keyword == "enum":
        allowed = set(map(json.dumps, second))
        return [value for value in first if json.dumps(value) in allowed]
    if keyword == "required":
        return list(dict.fromkeys(first + second))
    if keyword in ("additionalProperties", "items"):
        return _join(first, second)
    if keyword in BOUNDS or keyword in COUNTS:
        return max(first, second) if "min" in keyword.lower() else min(first, second)
    raise CannotMergeError


def list_patterns(case: Json) -> list[str]:
    """Return the regular expressions that each of an alternative's strings must match."""
    return [each["pattern"] for each in (case, *case.get("allOf", ())) if each.get("pattern")]


def list_types_of(value: object) -> set[str]:
    """Return the names of the types that a JSON value has."""
    names = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    if isinstance(value, int | float) and not isinstance(value, bool):
        return {"number", "integer"} if value % 1 == 0 else {"number"}
    return {names[type(value)]}


def _get_property(node: Json, key: str) -> object:
    return node.get("properties", {}).get(key, node.get("additionalProperties", True))


def _join(first: object, second: object) -> object:
    if first is True or second is False:
        return second
    return first if second is True or first is False else {"allOf": [first, second]}

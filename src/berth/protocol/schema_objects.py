"""Merges the schemas that describe one value, and limits each object to the keys that it lists.

JSON Schema allows any other key by default, and a model that may invent keys often never stops.
The parts of an `allOf` have to be merged first, or else each would forbid the others' keys.
"""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

from berth.protocol.schema_references import (
    ASSERTIONS,
    BOUNDS,
    COUNTS,
    copy_schema,
    find_target,
    list_subschemas,
    walk_schema,
)
from berth.protocol.schema_repairs import is_sound, is_well_formed, list_types
from berth.utils.validation import Json

# With any of these, the author of a schema has said something about other keys.
OPENERS = (
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"),
    *("dependentRequired", "dependentSchemas", "dependencies", "if"),
)
# The meaning of these depends on the keywords beside them, which a merge would change.
_POSITIONAL = frozenset(
    ("patternProperties", "prefixItems", "unevaluatedProperties", "unevaluatedItems", "if")
)
_CONTENTS = frozenset(("properties", "additionalProperties", "items", "then", "else")) | _POSITIONAL
_MAX_COPIED_CHARS = 2**20  # References let a small schema describe very many combinations.
_MIN_STEP_CHARS = 32
_MAX_DEPTH = 32


class _CannotMergeError(Exception):
    """Some schemas have keywords that do not combine, or too many combinations."""


def merge_intersections(root: Json) -> None:
    """Replace each `allOf`, and each `$ref` or `anyOf` beside other keywords, if that is possible.

    The schema is edited in place. It must have come from `extract_subschema`.
    """
    if any(map(is_intersection, walk_schema(root))):
        _Merger(root).merge()


def is_intersection(node: Json) -> bool:
    """Return whether a value must match more than one schema here."""
    keywords = node.keys() & ASSERTIONS
    has_parts = not keywords.isdisjoint(("$ref", "anyOf", "oneOf"))
    return "allOf" in node or (has_parts and len(keywords) > 1)


def close_objects(root: Json) -> None:
    """Close the objects of a schema in place. What matches it afterwards also matched it before."""
    nodes = list(walk_schema(root))
    # Closed, the cases of a `oneOf` might seem to exclude each other when they do not.
    shared = [node[keyword] for node in nodes for keyword in ("oneOf", "not") if keyword in node]
    shared += [node for node in nodes if is_intersection(node) or "if" in node]
    open_ids = set(map(id, _reach(shared, root)))
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        if id(node) in open_ids or not isinstance(listed, dict) or node.keys() & OPENERS:
            continue
        required = required if is_well_formed("required", required, root) else []
        min_count = node.get("minProperties")
        if not isinstance(min_count, int) or min_count <= len(listed.keys() | required):
            listed |= {key: {} for key in required if key not in listed}
            node["additionalProperties"] = False


def _reach(start: list[Any], root: Json) -> Iterator[Json]:
    """Yield some schemas, their subschemas, and all that those refer to."""
    pending, seen = list(start), set[int]()
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            pending += [*list_subschemas(node), find_target(node.get("$ref"), root)]


class _Merger:
    """Merges the intersections of one schema, within a limit on its work."""

    def __init__(self, root: Json) -> None:
        self._root, self._original = root, copy_schema(root)
        self._num_chars_left = _MAX_COPIED_CHARS
        self._pointers: dict[str, str] = {}  # to each merged definition, by the text of its source
        self._definitions = Json()
        taken = root.get("$defs", ())
        self._names = (name for n in count() if (name := f"merged-{n}") not in taken)

    def merge(self) -> None:
        pending = [self._root]
        while pending:
            for node in walk_schema(pending.pop()):
                if not is_intersection(node):
                    continue
                keywords = {key: value for key, value in node.items() if key in ASSERTIONS}
                try:
                    merged = self._merge_node(keywords, pending)
                except _CannotMergeError:
                    continue
                for keyword in keywords:
                    del node[keyword]
                node |= merged | node
        if self._definitions:
            self._root.setdefault("$defs", {}).update(self._definitions)

    def _merge_node(self, node: Json, pending: list[Json]) -> Json:
        """A merge of references becomes a definition, so that a recursive one comes to an end."""
        parts = node.get("allOf")
        only = parts[0] if len(node) == 1 and isinstance(parts, list) and len(parts) == 1 else None
        if isinstance(only, dict) and not is_intersection(only):
            return only
        if (text := json.dumps(node)) not in self._pointers:
            cases = self._list_cases(node, 0)
            if len(cases) == 1:
                merged = copy_schema(cases[0])
            else:
                merged = copy_schema({"anyOf": cases}) if cases else {"enum": []}
            if '"$ref"' not in text:
                return merged
            self._definitions[name := next(self._names)] = merged
            self._pointers[text] = f"#/$defs/{name}"
            pending.append(merged)
        return {"$ref": self._pointers[text]}

    def _list_cases(self, node: Any, depth: int) -> list[Json]:
        """Return the alternatives of a schema, none of which has a reference or union on top."""
        if isinstance(node, bool):
            return [{}] if node else []
        if node.get("enum") == []:
            return []
        self._charge(sum(len(value) for value in node.values() if isinstance(value, dict | list)))
        if depth > _MAX_DEPTH or not is_sound(node, self._original) or "oneOf" in node:
            raise _CannotMergeError
        own = {key: value for key, value in node.items() if key not in ("allOf", "anyOf", "$ref")}
        if "const" in own:
            own["enum"] = [own.pop("const")]
        # A value matches one schema of each group. Their order becomes that of the properties.
        groups = [] if "properties" in own else [[own]]
        for keyword, value in node.items():
            if keyword == "properties":
                groups.append([own])
            elif keyword == "$ref":
                groups.append(self._list_cases(find_target(value, self._original), depth + 1))
            elif keyword == "allOf":
                groups += [self._list_cases(part, depth + 1) for part in value]
            elif keyword == "anyOf":
                groups.append([c for part in value for c in self._list_cases(part, depth + 1)])
        cases: list[Json] = [{}]
        for group in groups:
            pairs = (self._intersect(first, second) for first in cases for second in group)
            cases = [case for case in pairs if case is not None]
        return cases

    def _charge(self, num_chars: int) -> None:
        self._num_chars_left -= num_chars + _MIN_STEP_CHARS
        if self._num_chars_left < 0:
            raise _CannotMergeError

    def _intersect(self, first: Json, second: Json) -> Json | None:
        """Return the schema of the values that match both, or None if clearly none do."""
        self._charge(len(json.dumps([first, second])))
        has_contents = first.keys() & _CONTENTS and second.keys() & _CONTENTS
        if has_contents and (first | second).keys() & _POSITIONAL:
            raise _CannotMergeError
        both = first | second
        for keyword in first.keys() & second.keys() & ASSERTIONS - {"properties"}:
            both[keyword] = _intersect_keyword(keyword, first[keyword], second[keyword])
        if "properties" in both:
            keys = first.get("properties", {}) | second.get("properties", {})
            others = [each.get("additionalProperties") for each in (first, second)]
            self._charge(len(keys) * len(json.dumps(others)))  # Each key may get a copy of these.
            both["properties"] = {
                key: _join(_get_property(first, key), _get_property(second, key)) for key in keys
            }
        if "enum" in both and "type" in both:
            types = set(list_types(both["type"]))
            both["enum"] = [value for value in both["enum"] if types & _list_types_of(value)]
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
    raise _CannotMergeError


def _list_types_of(value: object) -> set[str]:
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

"""Rewrites the JSON Schemas that clients generate into forms that llguidance can enforce.

The built-in engine compiles schemas with llguidance. The gateway uses the same rules to tell a
client which keywords that engine will not enforce.
"""

import json
import re
from typing import Any

from berth.protocol.schema_references import resolve_reference, walk_schema
from berth.utils.validation import Json

_FORMATS = (
    *("date-time", "time", "date", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
)
# These keywords assert nothing, but llguidance refuses some of them beside a recursive reference.
_ANNOTATIONS = (
    *("$schema", "$comment", "title", "description", "default", "examples"),
    *("discriminator", "deprecated", "readOnly", "writeOnly"),
)
# Lookarounds, backreferences and word boundaries, where the backslash is not itself escaped.
_IRREGULAR_PATTERN = re.compile(r"(?<!\\)(?:\\\\)*+(?:\(\?<?[=!]|\\[1-9kbB])")
# Generators give the range of a type such as float64 or uint64, which is beyond llguidance's.
_MAX_BOUND = 9 * 10**18
_BOUND_SIGNS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_MAX_KEYS = 256
_MAX_UNION_STEPS = 2**14  # References let a small schema describe very many cases.
_PROPERTY_COUNTS = ("minProperties", "maxProperties")
_UNENFORCEABLE = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"),
    *("propertyNames", "not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
)


def relax_schema(schema: Json) -> tuple[Json, list[str]]:
    """Return a copy of a schema without the keywords that cannot be enforced, and their names."""
    root, dropped = rewrite_schema(schema, strict=True), set()
    for node in list(walk_schema(root)):
        keywords = list(_UNENFORCEABLE)
        if _has_irregular_pattern(node):
            keywords.append("pattern")
        if not _can_count_properties(node):
            keywords += _PROPERTY_COUNTS
        for keyword in node.keys() & keywords:
            del node[keyword]
            dropped.add(keyword)
        if isinstance(pointer := node.get("$ref"), str):
            node["$ref"] = pointer.replace("/oneOf/", "/anyOf/")
        # A value must still match one of the cases, but may match several.
        if "oneOf" in node:
            cases = node.pop("oneOf")
            node.setdefault("anyOf", cases)
            dropped.add("oneOf")
    return root, sorted(dropped)


def rewrite_schema(schema: Json, *, strict: bool, keep_patterns: bool = True) -> Json:
    """Return a copy of a schema in forms that llguidance compiles.

    If it is strict, whatever matches the copy is valid under the original. Otherwise patterns that
    are not regular are dropped.
    """
    root: Json = json.loads(text := json.dumps(schema))
    refers_to_cases, unions = "/oneOf/" in text, _UnionChecker(root)
    for node in list(walk_schema(root)):
        _rewrite_keywords(node)
        if not strict and (_has_irregular_pattern(node) or not keep_patterns):
            node.pop("pattern", None)
            if not keep_patterns and node.pop("patternProperties", None):
                node.pop("additionalProperties", None)
        if isinstance(cases := node.get("anyOf"), list):
            # pydantic's Decimal is a string with a lookahead, or else a number, which will do.
            unusable = [strict and _has_irregular_pattern(case) for case in cases]
            if not all(unusable):  # A reference may count on each case keeping its place.
                node["anyOf"] = [not bad and c for c, bad in zip(cases, unusable, strict=True)]
        elif not refers_to_cases and unions.separate_cases(node.get("oneOf")):
            node["anyOf"] = node.pop("oneOf")
        if "propertyNames" in node:
            _rewrite_property_names(node, root)
    return root


def _rewrite_keywords(node: Json) -> None:
    for keyword in _ANNOTATIONS:
        node.pop(keyword, None)
    if node.get("format") not in _FORMATS:  # JSON Schema lets a validator ignore any format.
        node.pop("format", None)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if node.get("not") == {}:  # This is how zod writes `never` and `undefined`.
        del node["not"]
        node["enum"] = []
    for keyword, sign in _BOUND_SIGNS.items():
        if isinstance(bound := node.get(keyword), int | float) and sign * bound > _MAX_BOUND:
            node[keyword] = sign * _MAX_BOUND


def _has_irregular_pattern(node: object) -> bool:
    pattern = node.get("pattern") if isinstance(node, dict) else None
    return isinstance(pattern, str) and bool(_IRREGULAR_PATTERN.search(pattern))


def _can_count_properties(node: Json) -> bool:
    """llguidance counts optional properties only up to one, and only in a closed object."""
    listed, required = node.get("properties"), node.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list)):
        return True
    bounds = (node.get(keyword, 0) for keyword in _PROPERTY_COUNTS)
    counts_to_one = all(isinstance(bound, int) and bound <= len(required) + 1 for bound in bounds)
    is_closed = node.get("additionalProperties") is False
    return (is_closed and counts_to_one) or listed.keys() <= set(map(str, required))


def _list_values(node: Json) -> list[Any] | None:
    """Return the values to which a schema is limited by `const` or `enum`."""
    values = [node["const"]] if "const" in node else node.get("enum")
    return values if isinstance(values, list) else None


class _UnionChecker:
    """Finds the `oneOf`s of one schema whose cases are disjoint, within a limit on its work."""

    def __init__(self, root: Json) -> None:
        self._root, self._num_steps_left = root, _MAX_UNION_STEPS

    def separate_cases(self, cases: object) -> bool:
        """Return whether no value can match two cases, because their types or their tags differ.

        A tag is a property with other values in each case. It is made required, if it was not.
        """
        if not isinstance(cases, list):
            return False
        groups = [self._list_leaves(case) for case in cases]
        leaves = [leaf for group in groups for leaf in group]
        objects = [leaf for leaf in leaves if leaf.get("type") == "object"]
        types = [leaf.get("type") for leaf in leaves if leaf.get("type") != "object"]
        types = ["number" if name == "integer" else name for name in types]
        if not all(isinstance(name, str) for name in types) or len(set(types)) < len(types):
            return False
        if len(objects) < 2:
            return True
        if not all(
            isinstance(each.get("properties"), dict) and isinstance(each.get("required", []), list)
            for each in objects
        ):
            return False
        for tag in objects[0]["properties"]:
            if not self._take_steps(len(leaves)):
                break
            if self._tells_apart(tag, groups):
                for each in objects:
                    self._take_steps(len(each.setdefault("required", [])))
                    if tag not in each["required"]:
                        each["required"].append(tag)
                return True
        return False

    def _take_steps(self, count: int) -> bool:
        self._num_steps_left -= count
        return self._num_steps_left >= 0

    def _list_leaves(self, case: object) -> list[Json]:
        """Return the cases of a union inside a union, or else the case itself."""
        node = resolve_reference(case, self._root)
        inner = node.get("oneOf", node.get("anyOf"))
        if "type" in node or not isinstance(inner, list) or not self._take_steps(len(inner)):
            return [node]
        return [resolve_reference(each, self._root) for each in inner]

    def _tells_apart(self, tag: str, groups: list[list[Json]]) -> bool:
        """Whether each group's objects have values of the property `tag` that no other has."""
        seen: set[object] = set()
        for group in groups:
            own: set[object] = set()
            for leaf in (each for each in group if each.get("type") == "object"):
                values = _list_values(resolve_reference(leaf["properties"].get(tag), self._root))
                if not values or not self._take_steps(len(values)):
                    return False
                if any(isinstance(value, dict | list) for value in values):
                    return False
                own.update(values)
            if own & seen:
                return False
            seen |= own
        return True


def _rewrite_property_names(node: Json, root: Json) -> None:
    """Express the keys of a map, as zod's `record` and pydantic's `dict` write them, otherwise."""
    names = resolve_reference(node["propertyNames"], root)
    keywords = names.keys() - {"type", *_ANNOTATIONS}
    if "format" in keywords and names["format"] not in _FORMATS:
        keywords.remove("format")
    if not keywords:
        del node["propertyNames"]
    elif node.keys().isdisjoint(("properties", "patternProperties")):
        value, keys = node.get("additionalProperties", True), _list_values(names)
        is_short_list = keys and len(keys) < _MAX_KEYS and keywords <= {"const", "enum"}
        if keys and is_short_list and isinstance(root.get("$defs", {}), dict):
            # The keys share one definition, so that maps of maps do not multiply in size.
            definitions = root.setdefault("$defs", {})
            definitions[name := f"map-value-{len(definitions)}"] = value
            node["properties"] = {str(key): {"$ref": f"#/$defs/{name}"} for key in keys}
        elif keywords - {"format"} == {"pattern"} and not _has_irregular_pattern(names):
            node["patternProperties"] = {str(names["pattern"]): value}
        else:
            return
        del node["propertyNames"]
        node["additionalProperties"] = False

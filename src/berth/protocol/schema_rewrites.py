"""Rewrites the JSON Schemas that clients generate into forms that a grammar can enforce.

The gateway sends the result to an engine, and tells the client which keywords it has lost.
"""

from typing import Any

from berth.protocol.schema_objects import OPENERS, close_objects, merge_intersections
from berth.protocol.schema_patterns import is_regular
from berth.protocol.schema_references import (
    ASSERTIONS,
    BOUNDS,
    extract_subschema,
    find_target,
    resolve_reference,
    walk_schema,
)
from berth.protocol.schema_repairs import repair_schema
from berth.utils.validation import Json

UNENFORCEABLE = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"),
    *("propertyNames", "not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
)
_FORMATS = (
    *("date-time", "time", "date", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
)
_UUID = (
    "^[0-9a-fA-F]{{8}}-[0-9a-fA-F]{{4}}-{}[0-9a-fA-F]{{3}}-{}[0-9a-fA-F]{{3}}-[0-9a-fA-F]{{12}}$"
)
# pydantic names a UUID's version in its format, and refuses any other.
_VERSIONED_UUIDS = {f"uuid{version}": _UUID.format(version, "[89abAB]") for version in range(1, 9)}
_KEY_FORMATS = {
    "uuid": _UUID.format("[0-9a-fA-F]", "[0-9a-fA-F]"),
    "date": "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$",
}
# Generators give the range of a type such as float64 or uint64, which no library compiles.
_MAX_BOUND = 9 * 10**18
_ZOD_ANY_TYPES = ["string", "number", "integer", "boolean", "array", "null"]
_MAX_KEYS = 256
_MAX_UNION_STEPS = 2**14  # References let a small schema describe very many cases.
_PROPERTY_COUNTS = ("minProperties", "maxProperties")


def relax_schema(schema: Json) -> tuple[Json, list[str]]:
    """Return a copy of a schema without the keywords that cannot be enforced, and their names.

    Its annotations are kept, since some chat templates show the schema to the model.
    """
    return _rewrite(schema, drops=True)


def rewrite_schema(schema: Json, *, strict: bool, keep_patterns: bool = True) -> Json:
    """Return a copy of a schema, with no annotations, in forms that llguidance compiles.

    If it is strict, whatever matches the copy is valid under the original. Otherwise its mistakes
    are repaired, and the keywords that cannot be enforced are dropped.
    """
    root, _ = _rewrite(schema if strict else repair_schema(schema), drops=not strict)
    for node in walk_schema(root):
        for keyword in node.keys() - ASSERTIONS - {"$defs"}:
            del node[keyword]  # llguidance refuses some annotations beside a recursive reference.
        if not keep_patterns:
            node.pop("pattern", None)
            drop_key_patterns(node)
    return root


def clamp_bounds(root: Json) -> None:
    """Narrow the bounds of a schema's numbers, in place, to those that libraries can compile."""
    for node in walk_schema(root):
        for keyword in node.keys() & BOUNDS:
            sign = -1 if keyword.endswith("inimum") else 1
            if isinstance(bound := node[keyword], int | float) and sign * bound > _MAX_BOUND:
                node[keyword] = sign * _MAX_BOUND


def drop_key_patterns(node: Json) -> None:
    """Let an object have any key in place of those that its `patternProperties` allow."""
    if isinstance(patterns := node.pop("patternProperties", None), dict) and patterns:
        is_closed = node.get("additionalProperties") is False
        node["additionalProperties"] = {"anyOf": list(patterns.values())} if is_closed else True


def is_impossible(node: object) -> bool:
    """Return whether a schema says outright that no value matches it."""
    return node is False or (isinstance(node, dict) and node.get("enum") == [])


def _rewrite(schema: Json, drops: bool) -> tuple[Json, list[str]]:
    root = extract_subschema(schema, schema)  # References no longer point into what may move.
    nodes, unions = list(walk_schema(root)), _UnionChecker(root)
    for node in nodes:
        _rewrite_keywords(node, root)
    for node in nodes:
        if isinstance(cases := node.get("anyOf"), list):
            # pydantic's Decimal is a string with a lookahead, or else a number, which will do.
            if any(isinstance(case, dict) and case.get("type") == "number" for case in cases):
                node["anyOf"] = [
                    case for case in cases if not _has_irregular_pattern(case)
                ] or cases
        elif unions.separate_cases(node.get("oneOf")):
            node["anyOf"] = node.pop("oneOf")
        if "propertyNames" in node:
            _rewrite_property_names(node, root)
    dropped = _drop_unenforceable(root) if drops else set()
    merge_intersections(root)
    close_objects(root)
    for node in reversed(nodes := list(walk_schema(root))):
        _remove_impossible_parts(node, root)
    for node in nodes if drops else ():
        if not _can_count_properties(node):
            dropped |= {key for key in _PROPERTY_COUNTS if node.pop(key, None) is not None}
    return root, sorted(dropped)


def _has_irregular_pattern(node: object) -> bool:
    return isinstance(node, dict) and not is_regular(node.get("pattern"))


def _remove_impossible_parts(node: Json, root: Json) -> None:
    """Remove the cases, properties and items that no value matches, which most libraries refuse."""

    def is_possible(part: object) -> bool:
        target = find_target(part.get("$ref"), root) if isinstance(part, dict) else None
        return not (is_impossible(part) or is_impossible(target))

    if isinstance(cases := node.get("anyOf"), list) and any(map(is_possible, cases)):
        node["anyOf"] = list(filter(is_possible, cases))
    listed, required = node.get("properties"), node.get("required", [])
    if not is_possible(node.get("additionalProperties")):
        node["additionalProperties"] = False
        if (
            isinstance(listed, dict)
            and isinstance(required, list)
            and "patternProperties" not in node
        ):
            for key in [key for key, part in listed.items() if not is_possible(part)]:
                if key not in required:
                    del listed[key]
    if not is_possible(node.get("items")):
        node["items"] = False


def _rewrite_keywords(node: Json, root: Json) -> None:
    node.pop("$schema", None)  # Its draft would change what the rewritten keywords mean.
    if pattern := _VERSIONED_UUIDS.get(str(node.get("format"))):
        node.setdefault("pattern", pattern)
    if node.get("format") not in _FORMATS:  # JSON Schema lets a validator ignore any format.
        node.pop("format", None)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if "not" in node and _allows_any_value(resolve_reference(node["not"], root)):
        del node["not"]  # This is how zod writes `never` and `undefined`.
        node["enum"] = []
    if isinstance(node.get("items"), list):  # This is a tuple, as drafts before 2020 wrote it.
        node["prefixItems"] = node["items"]
        node["items"] = node.get("additionalItems", True)
    node.pop("additionalItems", None)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        # Draft 4 and OpenAPI make a bound exclusive with a flag.
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)


def _allows_any_value(node: Json) -> bool:
    """zod spells this as `{}`, or for OpenAI as a list of all the types."""
    return node.keys().isdisjoint(ASSERTIONS) or (
        node.keys() == {"type", "items"} and node["type"] == _ZOD_ANY_TYPES
    )


def _drop_unenforceable(root: Json) -> set[str]:
    """Remove the keywords that cannot be enforced, and return their names."""
    dropped = set()
    for node in walk_schema(root):
        keywords = node.keys() & UNENFORCEABLE
        if _has_irregular_pattern(node):
            keywords.add("pattern")
        patterns = node.get("patternProperties")
        if isinstance(patterns, dict) and not all(map(is_regular, patterns)):
            drop_key_patterns(node)
            dropped.add("patternProperties")
        openers = keywords.intersection(OPENERS)  # They may have allowed keys that are not listed.
        if any(node[keyword] is not False for keyword in openers):
            node.setdefault("additionalProperties", True)
        for keyword in keywords:
            del node[keyword]
        dropped |= keywords
        # A value must still match one of the cases, but may match several.
        if "oneOf" in node:
            node.setdefault("anyOf", node.pop("oneOf"))
            dropped.add("oneOf")
    return dropped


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
    keywords = (names.keys() & ASSERTIONS) - {"type", "format"}
    if not keywords and names.get("format") not in _KEY_FORMATS:
        del node["propertyNames"]
    elif node.keys().isdisjoint(("properties", "patternProperties")):
        value = node.get("additionalProperties", True)
        if (keys := _list_keys(names, root)) and len(keys) < _MAX_KEYS:
            # The keys share one definition, so that maps of maps do not multiply in size.
            definitions = root.setdefault("$defs", {})
            definitions[name := f"map-value-{len(definitions)}"] = value
            node["properties"] = {str(key): {"$ref": f"#/$defs/{name}"} for key in keys}
        elif not keywords:
            node["patternProperties"] = {_KEY_FORMATS[names["format"]]: value}
        elif keywords == {"pattern"} and not _has_irregular_pattern(names):
            node["patternProperties"] = {str(names["pattern"]): value}
        elif keywords <= {"minLength", "maxLength"}:
            lengths = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
            node["patternProperties"] = {rf"^[\s\S]{{{lengths}}}$": value}
        else:
            return
        del node["propertyNames"]
        node["additionalProperties"] = False


def _list_keys(names: Json, root: Json) -> list[Any]:
    """Return the keys that a `propertyNames` lists, itself or in the cases of a union."""
    cases = names["anyOf"] if (names.keys() & ASSERTIONS) - {"type"} == {"anyOf"} else [names]
    keys = []
    for case in cases[:_MAX_KEYS] if isinstance(cases, list) else ():
        node = resolve_reference(case, root)
        values = _list_values(node)
        if not values or not node.keys() & ASSERTIONS <= {"type", "const", "enum"}:
            return []
        keys += values[:_MAX_KEYS]
    return keys

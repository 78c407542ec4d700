"""Merges the schemas that describe one value, and limits each object to the keys that it lists.

JSON Schema allows any other key by default, and a model that may invent keys often never stops.
The parts of an `allOf` have to be merged first, or else each would forbid the others' keys.
"""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

from berth.protocol.schema_algebra import CannotMergeError, UnionExpander
from berth.protocol.schema_references import (
    ASSERTIONS,
    copy_schema,
    find_target,
    list_subschemas,
    walk_schema,
)
from berth.protocol.schema_repairs import is_well_formed
from berth.utils.validation import Json

# With any of these, the author of a schema has said something about other keys.
OPENERS = (
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"),
    *("dependentRequired", "dependentSchemas", "dependencies", "if"),
)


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
        self._root, self._expander = root, UnionExpander(copy_schema(root))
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
                except CannotMergeError:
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
            cases = self._expander.expand(node)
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

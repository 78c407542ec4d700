"""Rewrites a JSON Schema in the subset that every build of llama-server enforces correctly.

One keyword outside that subset makes it refuse the whole request or, on older builds, drop every
constraint. It ignores other keywords without saying so.
"""

import math
import re
from typing import Any

from berth.engines.llamacpp.gbnf import MAX_REPETITIONS, GrammarError, check_grammar
from berth.protocol import schema_rewrites
from berth.protocol.schema_objects import is_intersection
from berth.protocol.schema_patterns import UnsupportedError, write_pattern
from berth.protocol.schema_references import ASSERTIONS, BOUNDS, walk_schema
from berth.protocol.schema_repairs import is_sound, list_types
from berth.protocol.schema_rewrites import clamp_bounds, drop_key_patterns, is_impossible
from berth.protocol.schema_tools import simplify_tools
from berth.utils.validation import Json

_ANY_VALUE = {"description": "Any value"}  # Older builds read `{}` as any object.
_FORMATS = ("date", "time", "date-time", "uuid")
_LENGTHS = ("minLength", "maxLength")
# To match any other key, llama-server puts the listed keys' characters in sets, unescaped.
_UNSAFE_IN_KEY = re.compile(r"[^ -\[_-~]")
_MAX_ITEMS = MAX_REPETITIONS // 2  # Each item takes two rules.
_MAX_OPTIONAL = MAX_REPETITIONS // 2 - 8  # So does each optional property, in one repetition.
_MAX_CHAINED = 200  # Newer builds refuse a long chain of rules, as optional properties make.
_MAX_PATTERN_CHARS = 2**17  # in all of a schema's patterns, once they are translated


def fit_schema(schema: Json, *, must_compile: bool = False) -> tuple[Json, list[str]]:
    """Return a schema for llama-server, and the keywords that it will not enforce.

    Its patterns describe JSON text, so the result must not be rewritten again. With `must_compile`,
    an object that some builds refuse, for its size or for a key, allows any key.
    """
    root, dropped = schema_rewrites.relax_schema(schema)
    lost = _Rewriter(root, must_compile=must_compile, translates_patterns=True).rewrite()
    return root, sorted(lost.union(dropped))


def relax_tools(tools: list[Json]) -> list[Json]:
    """Simplify the parameters of each tool that is not `strict`."""

    def finish(schema: Json) -> Json:
        _Rewriter(schema, must_compile=True, translates_patterns=False).rewrite()
        return schema

    return simplify_tools(tools, finish)


class _Rewriter:
    """Edits one relaxed schema in place. A tool's patterns stay as they are, for the model."""

    def __init__(self, root: Json, *, must_compile: bool, translates_patterns: bool) -> None:
        self._must_compile = must_compile
        self._max_optional = _MAX_CHAINED if must_compile else _MAX_OPTIONAL
        self._root, self._translates_patterns = root, translates_patterns
        self._lost: set[str] = set()
        self._num_pattern_chars = 0
        self._pending, self._definitions = [root], Json()

    def rewrite(self) -> set[str]:
        """Return the keywords that were lost. A malformed part is left for the engine to judge."""
        clamp_bounds(self._root)
        while self._pending:
            for node in walk_schema(self._pending.pop()):
                if is_sound(node, self._root):
                    self._rewrite_node(node)
        if self._definitions:
            self._root.setdefault("$defs", {}).update(self._definitions)
        return self._lost

    def _drop(self, node: Json, *keywords: str) -> None:
        for keyword in node.keys() & keywords:
            del node[keyword]
            self._lost.add(keyword)

    def _define(self, schema: Json) -> str:
        """Return a pointer to a new definition. Copies of nested schemas would multiply in size."""
        self._definitions[name := f"other-value-{len(self._definitions)}"] = schema
        self._pending.append(schema)
        return f"#/$defs/{name}"

    def _rewrite_node(self, node: Json) -> None:
        if "allOf" in node:  # It would be read as an object with only required properties.
            first = node["allOf"][0]
            self._drop(node, "allOf")
            node |= (
                first if isinstance(first, dict) and is_sound(first, self._root) else {}
            ) | node
            self._drop(node, "allOf")
        if is_intersection(node):  # Only the reference or the union would be read.
            self._drop(node, *(node.keys() & ASSERTIONS - {"$ref", "anyOf"}))
        if node.keys().isdisjoint(("const", "enum")):
            self._rewrite_string(node)
            self._rewrite_number(node)
            self._rewrite_array(node)
            self._rewrite_object(node)
        if "anyOf" in node:
            node["anyOf"] = list(map(_as_object, node["anyOf"]))
        if not node:
            node |= _ANY_VALUE

    def _rewrite_string(self, node: Json) -> None:
        if "pattern" in node and self._translates_patterns:
            if translated := self._translate_pattern(node["pattern"]):
                node["pattern"] = translated
            else:
                self._drop(node, "pattern")
        if "pattern" in node:
            node.pop("format", None)
        elif node.get("format") not in _FORMATS:
            self._drop(node, "format")
        if "pattern" in node or "format" in node:
            self._drop(node, *_LENGTHS)
        self._drop(node, *(key for key in _LENGTHS if node.get(key, 0) >= MAX_REPETITIONS))

    def _translate_pattern(self, pattern: str) -> str | None:
        """llama-server matches a pattern against JSON text, where `.` could match a bare quote."""
        if self._num_pattern_chars > _MAX_PATTERN_CHARS:
            return None
        try:
            self._num_pattern_chars += len(expression := write_pattern(pattern))
            check_grammar(f"root ::= {expression}")
        except (UnsupportedError, GrammarError):
            return None
        return f"^{expression}$"

    def _rewrite_number(self, node: Json) -> None:
        self._drop(node, "multipleOf")
        if "number" in list_types(node.get("type", "number")):
            self._drop(node, *BOUNDS)
        for key in node.keys() & BOUNDS:  # Older builds round towards zero.
            rounds_up = key in ("minimum", "exclusiveMaximum")
            node[key] = math.ceil(node[key]) if rounds_up else math.floor(node[key])

    def _rewrite_array(self, node: Json) -> None:
        self._drop(node, *(k for k in ("minItems", "maxItems") if node.get(k, 0) >= _MAX_ITEMS))
        if prefix := node.get("prefixItems"):  # A tuple can have only one length.
            rest, min_items = node.pop("items", True), node.get("minItems", 0)
            prefix = prefix[: node.get("maxItems")] + [rest] * min(min_items - len(prefix), 1)
            if min_items > len(prefix):
                self._drop(node, "minItems")
            length = next((i for i, item in enumerate(prefix) if is_impossible(item)), None)
            node["prefixItems"] = list(map(_as_object, prefix[:length]))
        elif node.get("items") is False:
            node |= {"items": {}, "maxItems": 0}
        elif "array" in list_types(node.get("type")):
            node["items"] = _as_object(node.get("items", True))

    def _rewrite_object(self, node: Json) -> None:
        self._drop(node, "minProperties", "maxProperties")
        if "patternProperties" in node:
            drop_key_patterns(node)
            self._lost.add("patternProperties")
        listed, required = node.get("properties", {}), dict.fromkeys(node.get("required", ()))
        if missing := [key for key in required if key not in listed]:  # They would be ignored.
            pointer = self._define(_as_object(node.get("additionalProperties", True)))
            node["properties"] = listed = listed | {key: {"$ref": pointer} for key in missing}
            node["additionalProperties"] = {"$ref": pointer}
        if self._must_compile and "$ref" in listed:  # Older builds read the map as a reference.
            del listed["$ref"]
            node["required"] = [key for key in required if key != "$ref"]
            node["additionalProperties"] = True
            self._lost.add("properties")
        optional = listed.keys() - required
        for key, value in list(listed.items()):
            listed[key] = _as_object(value)
            if key in optional and (len(optional) > self._max_optional or is_impossible(value)):
                del listed[key]
                node["additionalProperties"] = False
        if len(optional) > self._max_optional:
            node["additionalProperties"] = True
            self._lost.add("properties")
        is_open = node.get("additionalProperties", False) is not False
        if is_open and any(map(_UNSAFE_IN_KEY.search, listed)):
            node["additionalProperties"] = False
            self._lost.add("additionalProperties")


def _as_object(schema: Any) -> Json:
    """llama-server does not read `true` or `false` as a schema."""
    return schema if isinstance(schema, dict) else {} if schema else {"enum": []}

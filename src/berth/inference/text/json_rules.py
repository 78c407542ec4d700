"""Writes a JSON Schema as a rule of an llguidance grammar.

llguidance's own compiler allows no `\\/` in a string, and `\\u00e9` only where there is no pattern
or enum, so a model that has begun such an escape must finish it as a control character. It also
rounds integers beyond 2**53. Strings, integers, and the objects and arrays around them are
therefore written here. That compiler gets numbers, formats, and any schema that is beyond this one.
"""

import contextlib
import json
import math
import re
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from berth.protocol.schema_patterns import (
    UnsupportedError,
    write_any_text,
    write_integers,
    write_pattern,
    write_repeat,
    write_text,
)
from berth.protocol.schema_references import BOUNDS, copy_schema, find_target, walk_schema
from berth.protocol.schema_repairs import TYPES, is_sound, list_types
from berth.protocol.schema_rewrites import (
    UNENFORCEABLE,
    clamp_bounds,
    is_impossible,
    rewrite_schema,
)
from berth.protocol.tool_calls.schema_cases import ComplexSchemaError
from berth.utils.validation import Json

# This is enough white space to indent with. With no bound, a weak model writes nothing else.
JSON_WHITESPACE = r" |\n[ \t]{0,20}"
_PUNCTUATION = (f"W: /{JSON_WHITESPACE}/", "w: W?", 'colon: w ":" w', 'comma: "," w')
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
_APPLICATORS = frozenset(("$ref", "allOf", "anyOf", "oneOf"))
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_PLAIN_TEXT = re.compile(r"[ -.0-~]*")  # Such a text needs only one spelling.
_MAX_INTEGER = 10**40
# Each token after a comma costs time for every property that may come next.
MAX_OPTIONAL_PROPERTIES = 1024
_MAX_CACHED_CHARS = 256
_MAX_PATTERN_CHARS = 2**20  # in all of a schema's patterns, once they are translated
_MAX_DEFINITIONS = 64  # llguidance follows Lark's rules by recursion, with large stack frames.
_MAX_CHECKED_SCALARS = 128  # Each check compiles a schema, outside the probe's limit on time.


def build_json_rule(schema: Json, strict: bool, keep_patterns: bool = True) -> str:
    """Return a rule for a schema. Raises `ComplexSchemaError`.

    Unless the schema is strict, the keywords that cannot be enforced are ignored.
    """
    text = json.dumps(schema)
    write = _write_cached_rule if len(text) < _MAX_CACHED_CHARS else _write_rule
    return write(text, strict, keep_patterns)


def _write_rule(text: str, strict: bool, keep_patterns: bool) -> str:
    schema = rewrite_schema(json.loads(text), strict=strict, keep_patterns=keep_patterns)
    for node in walk_schema(schema):
        _limit_properties(node, strict)
    try:
        return _GrammarWriter(schema, strict).write()
    except UnsupportedError:
        options = {"whitespace_pattern": JSON_WHITESPACE, "lenient": not strict}
        return _write_for_llguidance(schema, options)


_write_cached_rule = lru_cache(256)(_write_rule)  # Most arguments have one of a few schemas.


def _limit_properties(node: Json, strict: bool) -> None:
    """Refuse an object that would be too slow to follow, or unless it is strict allow any."""
    listed, required = node.get("properties"), node.get("required")
    if isinstance(listed, dict):
        count = len(listed.keys() - map(str, required if isinstance(required, list) else ()))
        if count > MAX_OPTIONAL_PROPERTIES and strict:
            raise ComplexSchemaError(
                f"it has an object with {count} optional properties, and the limit is "
                f"{MAX_OPTIONAL_PROPERTIES}. Group them in nested objects, or require some"
            )
        if count > MAX_OPTIONAL_PROPERTIES:
            node |= {"properties": {}, "required": [], "additionalProperties": True}


def _write_for_llguidance(schema: Json, options: Json) -> str:
    clamp_bounds(schema := copy_schema(schema))
    options = options | {"json_allow_general_unicode_escapes": True}
    return "%json " + json.dumps(schema | {"x-guidance": options})


@lru_cache(1024)
def _find_error(rule: str) -> str:
    return LLMatcher.validate_grammar(f"start: {rule}")


class _GrammarWriter:
    """Writes the grammar of one schema. A method returns None if no value matches its schema."""

    def __init__(self, root: Json, strict: bool) -> None:
        self._root, self._strict = root, strict
        self._terminal_names: dict[str, str] = {}
        self._rule_names: dict[str, str] = {}
        self._target_names: dict[str | None, str] = {}  # By reference. None is for any value.
        self._pending: list[tuple[str, Any]] = []
        self._checked_rules: set[str] = set()
        self._num_pattern_chars = 0

    def write(self) -> str:
        lines = list(_PUNCTUATION)
        self._pending.append(("start", self._root))
        while self._pending:
            name, node = self._pending.pop()
            if (rule := self._write_value(node)) is None:
                raise UnsupportedError  # llguidance says why there is no such value.
            lines.append(f"{name}: {rule}")
        lines += [f"{name}: {rule}" for rule, name in self._rule_names.items()]
        lines += [f"{name}: {terminal}" for terminal, name in self._terminal_names.items()]
        return "\n".join(["%lark {", *lines, "}"])

    def _define_terminal(self, terminal: str) -> str:
        return self._terminal_names.setdefault(terminal, f"T{len(self._terminal_names)}")

    def _define(self, rule: str) -> str:
        return self._rule_names.setdefault(rule, f"r{len(self._rule_names)}")

    def _write_choice(self, cases: list[str | None]) -> str | None:
        names = list(dict.fromkeys(filter(None, cases)))
        return self._define(" | ".join(names)) if len(names) > 1 else next(iter(names), None)

    def _write_reference(self, pointer: str | None, target: object) -> str:
        if pointer not in self._target_names:
            if len(self._target_names) == _MAX_DEFINITIONS:
                raise UnsupportedError
            self._target_names[pointer] = f"d{len(self._target_names)}"
            self._pending.append((self._target_names[pointer], target))
        return self._target_names[pointer]

    def _write_value(self, schema: Any) -> str | None:
        if is_impossible(schema):
            return None
        node = {} if schema is True else {k: v for k, v in schema.items() if k != "$defs"}
        if not node:
            return self._write_reference(None, {"type": list(TYPES)})
        if node.keys() & UNENFORCEABLE or not is_sound(node, self._root):
            raise UnsupportedError
        if node.keys() == {"$ref"}:
            target = find_target(node["$ref"], self._root)
            return self._write_reference(node["$ref"], target)
        if node.keys() == {"anyOf"}:
            return self._write_choice(list(map(self._write_value, node["anyOf"])))
        types = list_types(node.get("type", list(TYPES)))
        if node.keys() - {"type"} in ({"const"}, {"enum"}):
            return self._write_constants(node.get("enum") or [node["const"]], types)
        if node.keys().isdisjoint((*_APPLICATORS, "const", "enum")):
            return self._write_choice([self._write_type(name, node) for name in types])
        if "object" in types or "array" in types or any("$ref" in n for n in walk_schema(node)):
            raise UnsupportedError
        return self._write_scalar(node)

    def _write_constants(self, values: list[Any], types: list[str]) -> str | None:
        cases, others = [], []
        for value in values:
            if isinstance(value, dict | list):
                raise UnsupportedError
            if isinstance(value, str):
                cases += [_write_constant(value)] if "string" in types else []
            elif type(value) is int and "integer" in types:
                cases.append(f'"{value}"')
            else:
                others.append(value)
        own = self._define_terminal(" | ".join(cases)) if cases else None
        rest = self._write_scalar({"type": types, "enum": others}) if others else None
        return self._write_choice([own, rest])

    def _write_type(self, name: str, node: Json) -> str | None:
        match name:
            case "object":
                return self._write_object(node)
            case "array":
                return self._write_array(node)
            case "string":
                return self._write_string(node)
            case "boolean" | "null":
                return self._define_terminal('"null"' if name == "null" else '"true" | "false"')
        limits = {key: node[key] for key in (*BOUNDS, "multipleOf") if key in node}
        if name == "integer" and "multipleOf" not in limits:
            return self._write_integer(limits)
        if limits:
            return self._write_scalar({"type": name, **limits})
        return self._define_terminal(_NUMBER)

    def _write_integer(self, limits: Json) -> str | None:
        lows, highs = [], []
        for keyword, bound in limits.items():
            if keyword == "minimum" or keyword == "exclusiveMinimum":
                low = math.ceil(bound) if keyword == "minimum" else math.floor(bound) + 1
                lows.append(max(low, -_MAX_INTEGER))
            else:
                high = math.floor(bound) if keyword == "maximum" else math.ceil(bound) - 1
                highs.append(min(high, _MAX_INTEGER))
        if max(lows, default=-_MAX_INTEGER) > min(highs, default=_MAX_INTEGER):
            return None
        integers = write_integers(max(lows, default=None), min(highs, default=None))
        return self._define_terminal(f"/{integers}/")

    def _write_string(self, node: Json) -> str | None:
        limits = {key: value for key, value in node.items() if key in _STRING_KEYWORDS}
        min_length, max_length = limits.get("minLength", 0), limits.get("maxLength")
        if max_length is not None and min_length > max_length:
            return None
        sized = _quote(write_any_text(min_length, max_length))
        if limits.keys().isdisjoint(("pattern", "format")):
            return self._define_terminal(sized)
        if "format" not in limits and self._num_pattern_chars < _MAX_PATTERN_CHARS:
            with contextlib.suppress(UnsupportedError):
                matching = _quote(write_pattern(limits["pattern"]))
                self._num_pattern_chars += len(matching)
                if len(limits) == 1:
                    return self._define_terminal(matching)
                if not self._check({"type": "string", **limits})[1]:  # The two may conflict.
                    return self._define_terminal(f"{matching} & {sized}")
        return self._write_scalar({"type": "string", **limits})

    def _check(self, node: Json) -> tuple[str, str]:
        """Return llguidance's rule for a scalar, and its error if it does not compile."""
        rule = _write_for_llguidance(node, {"whitespace_flexible": False})
        if len(self._checked_rules) < _MAX_CHECKED_SCALARS:
            self._checked_rules.add(rule)
        return rule, _find_error(rule) if rule in self._checked_rules else ""

    def _write_scalar(self, node: Json) -> str | None:
        rule, error = self._check(node)
        if "Unsatisfiable" in error and (self._strict or "enum" in node):
            return None
        if error and not self._strict:
            return self._write_value({"type": node["type"]})
        return self._define(rule)

    def _write_array(self, node: Json) -> str | None:
        min_items, max_items = node.get("minItems", 0), node.get("maxItems")
        prefix = list(map(self._write_value, node.get("prefixItems", [])[:max_items]))
        item = self._write_value(node.get("items", True))
        if None in (items := [*prefix, item]):
            num_possible = items.index(None)
            max_items = num_possible if max_items is None else min(max_items, num_possible)
        if max_items is not None and min_items > max_items:
            return None
        # Each rule matches the items from one position on, of which there is at least one.
        prefix, rest = prefix[:max_items], None
        if max_items is None or max_items > len(prefix):
            low, high = max(min_items - len(prefix), 1), max_items and max_items - len(prefix)
            more = (
                "" if high == 1 else f"(comma {item} w){write_repeat(low - 1, high and high - 1)}"
            )
            rest = self._define(f"{item} w {more}")
        for index in reversed(range(len(prefix))):
            more = _write_rest(rest, "comma", is_required=index + 1 < min_items)
            rest = self._define(f"{prefix[index]} w {more}")
        return self._define(f'"[" w {_write_rest(rest, "", is_required=min_items > 0)} "]"')

    def _write_object(self, node: Json) -> str | None:
        if node.get("minProperties") or "maxProperties" in node:
            raise UnsupportedError
        required, other = set(node.get("required", ())), node.get("additionalProperties", True)
        other_value = self._write_value(other)
        listed = {key: self._write_value(each) for key, each in node.get("properties", {}).items()}
        listed |= {key: other_value for key in node.get("required", ()) if key not in listed}
        if node.get("patternProperties") and (listed or other is not False):
            raise UnsupportedError
        members = []
        for key, value in listed.items():
            if value:
                name = self._define_terminal(_write_constant(key))
                members.append((f"{name} colon {value} w", key in required))
            elif key in required:
                return None
        if others := self._write_other_members(node, list(listed), other_value):
            members.append((others, False))
        inside = _write_rest(self._join(members), "", bool(required)) if members else ""
        return self._define(f'"{{" w {inside} "}}"')

    def _join(self, members: list[tuple[str, bool]]) -> str:
        """Match one or more members in their order, including all those that are required.

        The rules form a balanced tree, because llguidance would follow a chain by recursion.
        """
        if len(members) == 1:
            return members[0][0]
        halves = members[: len(members) // 2], members[len(members) // 2 :]
        first, second = map(self._join, halves)
        needs_first, needs_second = (any(required for _, required in half) for half in halves)
        rule = f"{first} {_write_rest(second, 'comma', needs_second)}"
        return self._define(rule if needs_first else f"{rule} | {second}")

    def _write_other_members(self, node: Json, listed: list[str], value: str | None) -> str | None:
        """Match one or more members whose keys are not listed. `value` is for any such key."""
        name: str | None
        if patterns := node.get("patternProperties"):
            if len(patterns) > 1:
                raise UnsupportedError
            ((pattern, schema),) = patterns.items()
            name, value = self._write_string({"pattern": pattern}), self._write_value(schema)
        elif listed and value:
            taken = " | ".join(_quote(write_text(key, escapes_ascii=True)) for key in listed)
            name = self._define_terminal(f"{_quote(write_any_text())} & ~({taken})")
        else:
            name = value and self._write_string({})
        if not (name and value):
            return None
        member = self._define(f"{name} colon {value} w")
        return self._define(f"{member} (comma {member})*")


def _write_rest(rest: str | None, separator: str, is_required: bool) -> str:
    return f"({separator} {rest}){'' if is_required else '?'}" if rest else ""


def _quote(expression: str) -> str:
    return f'/"{expression}"/'


def _write_constant(text: str) -> str:
    return json.dumps(json.dumps(text)) if _PLAIN_TEXT.fullmatch(text) else _quote(write_text(text))

"""Writes the schema of a value as rules, in JSON or in a syntax like it.

llguidance compiles a schema only to JSON, with an object's keys in the schema's order. These rules
describe the objects and arrays instead, and leave llguidance the numbers and JSON's strings. A part
of a schema that they cannot describe is also left to it, since every syntax's parser reads JSON.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from berth.inference.text.json_rules import build_json_rule
from berth.inference.text.lark import ANY_TEXT, SPACE, Member, Rules
from berth.inference.text.string_rules import write_string_constraint
from berth.protocol.markup import any_of, escape
from berth.protocol.schema_references import extract_subschema
from berth.protocol.tool_calls.literals import CONSTANTS, RAW_QUOTE
from berth.protocol.tool_calls.schema_cases import ComplexSchemaError, ToolSchema
from berth.utils.validation import Json

COMMA = f"/{SPACE},/"
# Objects with these keywords are left to llguidance.
KEY_KEYWORDS = ("patternProperties", "minProperties", "maxProperties")
_MAX_VALUES = 4096  # Intersections of recursive schemas could otherwise give new ones for ever.
_KEY_EDGE = r"""[^\s"'<>:=,(){}\[\]]"""
_BARE_KEY = rf"{_KEY_EDGE}(?:[^\n<>:=,(){{}}\[\]]{{0,100}}{_KEY_EDGE})?"
_HEX = "[0-9a-fA-F]"
# A surrogate must be one of a pair.
_CODE_POINT = (
    rf"u(?:[0-9a-cA-Ce-fE-F]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}"
)
_JSON_STRING = rf'"(?:[^"\\\x00-\x1f]|\\["\\\x2fbfnrt]|\\{_CODE_POINT})*"'
_PYTHON_STRING = any_of(
    rf"{q}(?:[^{q}\\]|\\[^uxU]|\\x{_HEX}{{2}}|\\{_CODE_POINT})*{q}" for q in "\"'"
)


class Dialect(Enum):
    """A syntax for values. `PYTHON` includes JSON, and `RAW` is Gemma's."""

    JSON = auto()
    PYTHON = auto()
    RAW = auto()


@dataclass(frozen=True)
class KeySyntax:
    """How an object's keys are written. The texts are regular expressions.

    Attributes:
        spell: Returns the expression for a key that the schema lists.
        any_key: Matches any key.
        plain_key: Matches keys with only one spelling, which cannot be a listed key in disguise.
    """

    before: str
    after: str
    spell: Callable[[str], str]
    any_key: str
    plain_key: str

    def write_key(self, name: str) -> str:
        """Return the terminal for a key that the schema lists."""
        return f"/{self.before}{self.spell(name)}{self.after}/"


def bare_keys(assignment: str) -> KeySyntax:
    """Return the syntax of keys that have quotes only if they need them."""

    def spell(key: str) -> str:
        return escape(key if re.fullmatch(_BARE_KEY, key) else json.dumps(key))

    return KeySyntax(SPACE, f"{SPACE}{escape(assignment)}{SPACE}", spell, _BARE_KEY, _BARE_KEY)


def _spell_json(text: str) -> str:
    plain = json.dumps(text, ensure_ascii=False)
    return any_of(map(escape, (plain, json.dumps(text), plain.replace("/", r"\/"))))


def _spell_python(text: str) -> str:
    return any_of([_spell_json(text), escape(repr(text))])


_COLON = f"{SPACE}:{SPACE}"
_PLAIN_JSON, _PLAIN_PYTHON = (rf"{q}[^{q}\\\x00-\x1f]*{q}" for q in "\"'")
_KEYS = {
    Dialect.JSON: KeySyntax(SPACE, _COLON, _spell_json, _JSON_STRING, _PLAIN_JSON),
    Dialect.PYTHON: KeySyntax(
        SPACE, _COLON, _spell_python, _PYTHON_STRING, any_of([_PLAIN_JSON, _PLAIN_PYTHON])
    ),
    Dialect.RAW: bare_keys(":"),
}


class ValueRules:
    """Writes the rules for the values in one tool's schema. Call `finish` after the last one."""

    def __init__(self, rules: Rules, schema: ToolSchema, dialect: Dialect) -> None:
        self._rules, self._schema, self._dialect = rules, schema, dialect
        self._names: dict[str, str] = {}
        # A queue, in place of recursion, lets a chain of references be of any length.
        self._undefined: deque[tuple[str, object]] = deque()

    def add_value(self, node: object) -> str:
        """Return the rule for the values that match a part of the schema."""
        text = json.dumps(node)
        if self._dialect is Dialect.JSON and '"properties"' not in text and '"$ref"' not in text:
            return self._add_json(node)
        if text not in self._names:
            self._names[text] = self._rules.reserve()
            self._undefined.append((self._names[text], node))
        return self._names[text]

    def finish(self) -> None:
        while self._undefined:
            name, node = self._undefined.popleft()
            try:
                cases = self._schema.list_cases(node) if len(self._names) < _MAX_VALUES else []
                alternatives = [self.write_case(case) for case in cases]
            except ComplexSchemaError:
                alternatives = []
            self._rules.define(name, " | ".join(alternatives) or self._add_json(node))

    def write_case(self, case: Json) -> str:
        """Return an expression for one case. Raises `ComplexSchemaError`."""
        kind, is_json = case["type"], self._dialect is Dialect.JSON
        if kind == "object" and "enum" not in case:
            if not case.keys().isdisjoint(KEY_KEYWORDS):
                raise ComplexSchemaError
            members = self.add_members(case, _KEYS[self._dialect], COMMA)
            return rf"/\{{/ {members} /{SPACE}\}}/"
        if kind == "array" and "enum" not in case:
            return rf"/\[{SPACE}/ {self._add_items(case)} /{SPACE}\]/"
        if kind == "string" and not is_json:
            return self._write_string(case)
        if kind in ("boolean", "null") and not is_json:
            values = case.get("enum", [True, False] if kind == "boolean" else [None])
            allowed = set(map(json.dumps, values))
            return f"/{any_of(word for word, value in CONSTANTS.items() if value in allowed)}/"
        return self._add_json(case)

    def add_members(
        self,
        case: Json,
        keys: KeySyntax,
        separator: str,
        write_member: Callable[[Callable[[KeySyntax], str], object], str] | None = None,
    ) -> str:
        """Return the rule for the inside of an object. Raises `ComplexSchemaError`.

        `write_member` replaces the usual rule for a key and its value. It gets a function that
        writes the key's terminal in a syntax, and the value's schema.
        """
        write = write_member or (lambda key, node: f"{key(keys)} {self.add_value(node)}")
        other_node, required = case.get("additionalProperties", True), set(case["required"])
        listed = case["properties"] | {
            key: other_node for key in case["required"] if key not in case["properties"]
        }
        order = sorted(listed, key=str.lower) if self._dialect is Dialect.RAW else listed
        members = []
        for name in order:
            if self._is_possible(listed[name]):
                rule = write(partial(KeySyntax.write_key, name=name), listed[name])
                members.append(Member(self._rules.add(rule), name in required))
            elif name in required:
                raise ComplexSchemaError
        other = None
        if self._is_possible(other_node):
            other = self._rules.add(write(lambda k: self._add_other_key(k, listed), other_node))
        add = self._rules.add_in_order if self._schema.is_strict else self._rules.add_in_any_order
        return add(members, other, separator)

    def _add_other_key(self, keys: KeySyntax, listed: Iterable[str]) -> str:
        key = f"/{keys.any_key}/"
        if spellings := [keys.spell(name) for name in listed]:
            key = self._rules.add_terminal(f"/{keys.plain_key}/ & ~/{any_of(spellings)}/")
        return self._rules.add_terminal(f"/{keys.before}/ {key} /{keys.after}/")

    def _add_items(self, case: Json) -> str:
        leading, other = case.get("prefixItems", []), case.get("items", True)
        if isinstance(other, list):  # This is how older drafts write a tuple.
            leading, other = other, case.get("additionalItems", True)
        leading = leading or [other]
        low, high = case.get("minItems", 0), case.get("maxItems")
        for index, node in enumerate([*leading, other]):
            if not self._is_possible(node):
                high = index if high is None else min(high, index)
        if high is not None and high < low:
            raise ComplexSchemaError
        comma, rule = f"/{SPACE},{SPACE}/", ""
        if high is None or high > len(leading):
            bounds = f"{max(low - len(leading), 0)},{'' if high is None else high - len(leading)}"
            rule = f"({comma} {self.add_value(other)}){{{bounds}}}"
        for index, node in reversed(list(enumerate(leading[:high]))):
            items = f"{comma if index else ''} {self.add_value(node)} {rule}"
            rule = self._rules.add_choice([items] + [""] * (index >= low))
        return rule

    def _write_string(self, case: Json) -> str:
        if self._dialect is Dialect.RAW:
            quote = escape(RAW_QUOTE)
            if constraint := write_string_constraint(case, quote):
                return self._rules.add_terminal(f"/{quote}/ ({constraint}) /{quote}/")
            return self._rules.add_lazy(quote + ANY_TEXT + quote)
        if constraint := write_string_constraint(case, r"['\\\n]"):
            in_single_quotes = self._rules.add_terminal(f"/'/ ({constraint}) /'/")
            return f"({self._add_json(case)} | {in_single_quotes})"
        return f"/{_PYTHON_STRING}/"

    def _is_possible(self, node: object) -> bool:
        try:
            return bool(self._schema.list_cases(node))
        except ComplexSchemaError:
            return True

    def _add_json(self, node: object) -> str:
        schema = self._schema
        part = extract_subschema(node, schema.root)
        return self._rules.add(build_json_rule(part, schema.is_strict, schema.keeps_patterns))

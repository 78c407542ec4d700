"""Writes the rule for a call's arguments, in each `ArgumentSyntax`."""

from collections.abc import Callable

from berth.inference.text.json_rules import build_json_rule
from berth.inference.text.lark import ANY_TEXT, SPACE, Rules, markup_terminal
from berth.inference.text.string_rules import write_string_constraint
from berth.inference.text.value_rules import (
    COMMA,
    KEY_KEYWORDS,
    Dialect,
    KeySyntax,
    ValueRules,
    bare_keys,
)
from berth.protocol.markup import escape, to_pattern
from berth.protocol.schema_rewrites import relax_schema
from berth.protocol.tool_calls.base import ArgumentSyntax
from berth.protocol.tool_calls.json_arguments import JsonArguments
from berth.protocol.tool_calls.literal_arguments import LiteralArguments
from berth.protocol.tool_calls.schema_cases import ComplexSchemaError, ToolSchema
from berth.protocol.tool_calls.tagged_arguments import TaggedArguments
from berth.utils.validation import Json

_TAGGED_KEY = '[^<>"\\n]{1,100}'


def add_arguments(rules: Rules, syntax: ArgumentSyntax, schema: ToolSchema) -> str:
    """Return the rule for a tool's arguments. Raises `ComplexSchemaError`.

    They come in the schema's order if the tool is strict, and otherwise in any order.
    """
    match syntax:
        case JsonArguments() if schema.is_strict:
            return rules.add(build_json_rule(schema.source, True))
        case JsonArguments():
            values = ValueRules(rules, schema, Dialect.JSON)
            rule = values.add_value(schema.root)
        case LiteralArguments():
            dialect = Dialect.RAW if syntax.has_raw_strings else Dialect.PYTHON
            values, keys = ValueRules(rules, schema, dialect), bare_keys(syntax.assignment)
            members = [values.add_members(case, keys, COMMA) for case in _list_objects(schema)]
            opening, closing = escape(syntax.opening), escape(syntax.closing)
            rule = f"/{opening}/ {rules.add_choice(members)} /{SPACE}{closing}/"
        case TaggedArguments():
            values = ValueRules(rules, schema, Dialect.PYTHON)
            rule = _TaggedRules(rules, syntax, schema, values).write()
        case _:
            raise NotImplementedError(f"{type(syntax).__name__} has no grammar.")
    values.finish()
    return rule


def _list_objects(schema: ToolSchema) -> list[Json]:
    """Return the cases of the arguments as a whole, which llguidance cannot take over."""
    cases = schema.list_cases(schema.root)
    unenforced = {keyword for case in cases for keyword in case.keys() & {*KEY_KEYWORDS, "enum"}}
    if schema.is_strict and (keywords := unenforced.union(relax_schema(schema.source)[1])):
        raise ComplexSchemaError(f"Unimplemented keys: {', '.join(sorted(keywords))}")
    if not cases:
        raise ComplexSchemaError("no arguments satisfy it")
    # The keys that a pattern allows are not known, so any key is allowed in their place.
    return [c | {"additionalProperties": True} if c.get(KEY_KEYWORDS[0]) else c for c in cases]


class _TaggedRules:
    """Writes one tool's arguments as a series of tags."""

    def __init__(
        self, rules: Rules, syntax: TaggedArguments, schema: ToolSchema, values: ValueRules
    ) -> None:
        self._rules, self._syntax, self._schema, self._values = rules, syntax, schema, values
        self._string_keys = self._define_keys(syntax.start)
        self._other_keys = self._define_keys(syntax.non_string_start or syntax.start)

    def write(self) -> str:
        members = [
            self._values.add_members(case, self._string_keys, "", self._write_member)
            for case in _list_objects(self._schema)
        ]
        return f"{self._rules.add_choice(members)} {markup_terminal(self._syntax.closing)}"

    def _define_keys(self, start: str) -> KeySyntax:
        before, after = (SPACE + to_pattern(start, SPACE, key="\0")).split("\0")
        padding = f"(?:{escape(self._syntax.padding)})?" if self._syntax.padding else ""
        return KeySyntax(before, after + padding, _spell_tagged_key, _TAGGED_KEY, _TAGGED_KEY)

    def _write_member(self, write_key: Callable[[KeySyntax], str], node: object) -> str:
        try:
            cases = self._schema.list_cases(node)
        except ComplexSchemaError:
            if self._schema.is_strict:
                raise
            cases = self._schema.list_cases(True)
        strings = [self._add_string(case) for case in cases if case["type"] == "string"]
        others = [case for case in cases if case["type"] != "string"]
        options = [f"{write_key(self._string_keys)} {string}" for string in strings]
        # Free text includes every other value, unless those have a tag of their own.
        is_covered = self._add_string({}) in strings and not self._syntax.non_string_start
        if others and not is_covered:
            value = self._values.add_value({"anyOf": others})
            end = f"/{SPACE}{escape(self._syntax.end)}/"  # The parser allows no space inside it.
            options.append(f"{write_key(self._other_keys)} {value} {end}")
        return " | ".join(options)

    def _add_string(self, case: Json) -> str:
        """Return the rule for a string and the tag that ends it."""
        end = escape(self._syntax.end)
        if constraint := write_string_constraint(case, end):
            return self._rules.add_terminal(f"({constraint}) /{escape(self._syntax.padding)}{end}/")
        return self._rules.add_lazy(ANY_TEXT + end)


def _spell_tagged_key(key: str) -> str:
    if "<" in key or ">" in key:
        raise ComplexSchemaError("this model cannot write an argument whose name has < or >")
    return escape(key)

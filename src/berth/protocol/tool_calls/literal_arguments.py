"""Arguments that are literals in a syntax like JSON's, such as a Python call's."""

import json
from dataclasses import dataclass

from berth.protocol.markup import ANY_SPACE, escape
from berth.protocol.text_reader import Reading, Sink, TextReader
from berth.protocol.tool_calls import literals
from berth.protocol.tool_calls.base import ArgumentSyntax
from berth.protocol.tool_calls.schema_cases import ToolSchema
from berth.utils.validation import Json


@dataclass(frozen=True, kw_only=True)
class LiteralArguments(ArgumentSyntax):
    """Unquoted keys with their values, between two brackets, as in `(city='Oslo', days=[1])`.

    Attributes:
        assignment: The sign between an argument's key and its value.
        has_raw_strings: Whether values are in Gemma's syntax, with `RAW_QUOTE` around a string and
            with unquoted keys in sorted order. Otherwise they are in Python's.
    """

    opening: str
    assignment: str
    closing: str
    has_raw_strings: bool = False

    @property
    def markup(self) -> tuple[str, ...]:
        return (literals.RAW_QUOTE,) * self.has_raw_strings

    @property
    def first_char(self) -> str:
        return self.opening

    def read(self, reader: TextReader, schema: ToolSchema, sink: Sink) -> Reading[bool]:
        yield from reader.accept(escape(self.opening))
        sink("{")
        separator = ""
        while not (yield from literals.accept_closing(reader, self.closing)):
            yield from reader.accept(f"{ANY_SPACE},")
            if (key := (yield from literals.read_key(reader, self.assignment))) is None:
                return False
            sink(f"{separator}{literals.quote(key)}: ")
            if not (yield from _read_argument(reader, schema, key, sink)):
                return False
            separator = ", "
        sink("}")
        return True

    def write(self, arguments: Json) -> str:
        write_value = _write_raw if self.has_raw_strings else repr
        members = (key + self.assignment + write_value(value) for key, value in arguments.items())
        return self.opening + ("," if self.has_raw_strings else ", ").join(members) + self.closing


def _read_argument(reader: TextReader, schema: ToolSchema, key: str, sink: Sink) -> Reading[bool]:
    """Read a value, and correct the quotes that an unconstrained model added or left out."""
    cases = schema.list_argument_cases(key)
    is_quoted = bool((yield from reader.peek(ANY_SPACE + literals.QUOTE)))
    if any((case["type"] == "string") == is_quoted for case in cases):
        return (yield from literals.read_value(reader, sink))
    pieces: list[str] = []
    if not (yield from literals.read_value(reader, pieces.append)):
        return False
    text = "".join(pieces)
    if is_quoted:
        plain = json.loads(text).encode(errors="replace").decode()
        sink(literals.convert_text(plain, cases, schema))
    else:
        sink(text if text == "null" else literals.quote(text))
    return True


def _write_raw(value: object) -> str:
    if isinstance(value, str):
        return literals.RAW_QUOTE + value + literals.RAW_QUOTE
    if isinstance(value, list):
        return f"[{','.join(map(_write_raw, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write_raw(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)

"""Translates values in JSON, in Python's syntax or in Gemma's into JSON, while they arrive."""

import json
import re
from collections.abc import Sequence

from pydantic_core import from_json

from berth.protocol.markup import ANY_SPACE, any_of, escape
from berth.protocol.text_reader import Reading, Sink, TextReader
from berth.protocol.tool_calls.schema_cases import ToolSchema
from berth.utils.validation import Json

# The templates print a value as JSON or as Python does, and so the models write both.
CONSTANTS = {
    **{"true": "true", "false": "false", "null": "null"},
    **{"True": "true", "False": "false", "None": "null"},
}
RAW_QUOTE = '<|"|>'  # Gemma's strings stand between two of these, and have no escapes.
QUOTE = any_of(map(escape, (RAW_QUOTE, '"', "'")))
_WORD = r"[^\s,:(){}\[\]]{1,400}(?=[\s,:(){}\[\]])"
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|[^uxU])"
_MAX_DEPTH = 100


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def as_string_content(sink: Sink) -> Sink:
    """Return a sink that escapes its text for the inside of a JSON string."""
    return lambda text: sink(quote(text)[1:-1])


def convert_text(text: str, cases: Sequence[Json], schema: ToolSchema) -> str:
    """Return the JSON for an argument that was written as plain text, given its schema's cases.

    The text is a string unless it spells a value of another type. Where the schema also allows a
    string, that value must be valid too.
    """
    reader, pieces = TextReader(), list[str]()
    reader.append(f"{text} ", last=True)

    def read_whole() -> Reading[None]:
        if not ((yield from read_value(reader, pieces.append)) and (yield from is_at_end())):
            pieces.clear()

    def is_at_end() -> Reading[bool]:
        return bool((yield from reader.peek(r"\s*$")))

    next(read_whole(), None)
    try:
        value = from_json(literal := "".join(pieces))
    except ValueError:
        return quote(text)
    others = [case for case in cases if case["type"] != "string"]
    is_valid = len(others) == len(cases) or any(schema.matches(value, case) for case in others)
    return literal if is_valid and not isinstance(value, str) else quote(text)


def read_value(reader: TextReader, sink: Sink, depth: int = 0) -> Reading[bool]:
    """Pass one value to `sink` as JSON. Return False if it is malformed or cut off."""
    token = yield from reader.accept(rf"{ANY_SPACE}(?:({QUOTE})|([\[{{])|({_WORD}))")
    if not token or depth > _MAX_DEPTH:
        return False
    if token[1]:
        return (yield from read_string(reader, token[1], sink))
    if word := token[3]:
        literal = word if _NUMBER.fullmatch(word) else CONSTANTS.get(word)
        sink(literal or "")
        return bool(literal)
    sink(token[2])
    closing, separator = "]" if token[2] == "[" else "}", ""
    while not (yield from accept_closing(reader, closing)):
        if separator and not (yield from reader.accept(f"{ANY_SPACE},")):
            return False
        sink(separator)
        if closing == "}":
            if (key := (yield from read_key(reader, ":"))) is None:
                return False
            sink(f"{quote(key)}: ")
        if not (yield from read_value(reader, sink, depth + 1)):
            return False
        separator = ", "
    sink(closing)
    return True


def accept_closing(reader: TextReader, closing: str) -> Reading[bool]:
    """Consume a closing bracket, with any comma before it."""
    return bool((yield from reader.accept(f"{ANY_SPACE},?{ANY_SPACE}{escape(closing)}")))


def read_key(reader: TextReader, assignment: str) -> Reading[str | None]:
    """Read a key, with or without quotes, and the sign that follows it."""
    sign = escape(assignment)
    token = yield from reader.accept(
        rf"{ANY_SPACE}(?:({QUOTE})|([^\s\"'<][^{sign}]{{0,400}}){sign})"
    )
    if not token or token[2]:
        return token[2].rstrip() if token else None
    pieces: list[str] = []
    if not (yield from read_string(reader, token[1], pieces.append)):
        return None
    key: str = json.loads("".join(pieces)).encode(errors="replace").decode()
    return key if (yield from reader.accept(ANY_SPACE + sign)) else None


def read_string(reader: TextReader, opening: str, sink: Sink) -> Reading[bool]:
    """Pass a string whose opening quote has been read to `sink`, as JSON."""
    sink('"')
    pattern = escape(opening) if opening == RAW_QUOTE else f"{opening}|{_ESCAPE}"
    while match := (yield from reader.read_until(pattern, as_string_content(sink))):
        if match[0] == opening:
            sink('"')
            return True
        sink(_translate_escape(match[0]))
    return False


def _translate_escape(sequence: str) -> str:
    kind = sequence[1]
    if kind in 'u"\\/bfnrt':
        return sequence
    if kind in "xU":
        return json.dumps(chr(int(sequence[2:], 16)))[1:-1]
    return "'" if kind == "'" else quote(sequence)[1:-1]  # Python keeps an unknown escape as it is.

"""Arguments that each stand between two tags, as in the formats that look like XML."""

import json
from dataclasses import dataclass
from functools import cached_property

from berth.protocol.markup import ANY_SPACE, any_of, escape, fill, to_pattern
from berth.protocol.text_reader import Reading, Sink, TextReader
from berth.protocol.tool_calls import literals
from berth.protocol.tool_calls.base import ArgumentSyntax
from berth.protocol.tool_calls.schema_cases import ToolSchema
from berth.utils.validation import Json

_KEY = "(?P<key>[^<>]{0,400}?)"
_BRACKET = ANY_SPACE + r"[\[{]"
_CDATA_START, _CDATA_END = "<![CDATA[", "]]>"
_TYPE_NAMES = {bool: "boolean", list: "array", dict: "object", type(None): "null"}


@dataclass(frozen=True, kw_only=True)
class TaggedArguments(ArgumentSyntax):
    """A series of `start VALUE end`, and then `closing`. The texts are markup.

    A string is written as it is, with no quotes or escapes, and any other value as JSON. So only
    the tool's schema tells the string "7" from the number, and a string cannot contain `end`.

    Attributes:
        start: The markup before a value, which has the argument's `$key`.
        non_string_start: The same for a value that is not a string, if the family tells them apart.
        padding: White space on each side of a value that is not part of it.
        spacing: White space that the template writes before `start` and `closing`.
        has_cdata: Whether a string that has `<`, `&` or a line break stands in a CDATA section.
    """

    start: str
    end: str
    closing: str
    non_string_start: str = ""
    padding: str = ""
    spacing: str = "\n"
    has_cdata: bool = False

    @property
    def markup(self) -> tuple[str, ...]:
        return (self.start, self.non_string_start, self.end, self.closing)

    @property
    def first_char(self) -> str:
        return self.start[0]

    def read(self, reader: TextReader, schema: ToolSchema, sink: Sink) -> Reading[bool]:
        sink("{")
        separator = ""
        # An unconstrained model may write text between the tags, which belongs to no argument.
        while tag := (yield from reader.read_until(self._tag_pattern, lambda _: None)):
            if tag["key"] is None:
                sink("}")
                return True
            sink(f"{separator}{literals.quote(tag['key'])}: ")
            cases = schema.list_argument_cases(tag["key"])
            if self.non_string_start:
                cases = [] if tag["non_string"] else [{"type": "string"}]
            if not (yield from self._read_value(reader, schema, cases, sink)):
                return False
            separator = ", "
        return False

    def write(self, arguments: Json) -> str:
        pieces = []
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            start = self.start if is_string else self.non_string_start or self.start
            text = value if is_string else json.dumps(value, ensure_ascii=False)
            if is_string and self.has_cdata and not set(text).isdisjoint("<&\n"):
                text = _CDATA_START + text + _CDATA_END
            start = fill(start, key=key, type=_TYPE_NAMES.get(type(value), "number"))
            pieces.append(f"{start}{self.padding}{text}{self.padding}{self.end}")
        return "".join(self.spacing + piece for piece in [*pieces, self.closing])

    @cached_property
    def _tag_pattern(self) -> str:
        tags = [to_pattern(self.start, key=_KEY), to_pattern(self.closing)]
        if self.non_string_start:
            tags.append(f"(?P<non_string>{to_pattern(self.non_string_start, key=_KEY)})")
        return any_of(tags)

    def _read_value(
        self, reader: TextReader, schema: ToolSchema, cases: list[Json], sink: Sink
    ) -> Reading[bool]:
        """Read through the end tag. A string is passed on as soon as it can be nothing else."""
        end = f"(?:{escape(self.padding)})?{escape(self.end)}"
        if self.padding:
            yield from reader.accept(escape(self.padding))
        types = {case["type"] for case in cases}
        if self.has_cdata and (yield from reader.accept(escape(_CDATA_START))):
            end = f"(?:{escape(_CDATA_END)})?{end}"
            types = {"string"} if "string" in types else types
        literal = rf"{_BRACKET}|{ANY_SPACE}[\w.+-]{{1,400}}{ANY_SPACE}{escape(self.end)}"
        if types == {"string"} or ("string" in types and not (yield from reader.peek(literal))):
            sink('"')
            if not (yield from reader.read_until(end, literals.as_string_content(sink))):
                return False
            sink('"')
            return True
        if not any(map(_allows_bracket_in_string, cases)) and (yield from reader.peek(_BRACKET)):
            # The value is read by its own syntax, since a string inside it may contain the end tag.
            is_complete = yield from literals.read_value(reader, sink)
            return is_complete and bool((yield from reader.read_until(end, lambda _: None)))
        pieces: list[str] = []
        if not (yield from reader.read_until(end, pieces.append)):
            return False
        sink(literals.convert_text("".join(pieces), cases, schema))
        return True


def _allows_bracket_in_string(case: Json) -> bool:
    """Whether a case allows a string that begins as an array or an object does."""
    return case["type"] == "string" and any(s.lstrip()[:1] in "[{" for s in case.get("enum", "["))

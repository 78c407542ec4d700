"""Arguments that are a JSON object."""

import json
from dataclasses import dataclass

from berth.protocol.text_reader import Reading, Sink, TextReader
from berth.protocol.tool_calls.base import ArgumentSyntax
from berth.protocol.tool_calls.schema_cases import ToolSchema
from berth.utils.validation import Json


@dataclass(frozen=True)
class JsonArguments(ArgumentSyntax):
    """A JSON object, which reaches the client exactly as the model wrote it."""

    @property
    def markup(self) -> tuple[str, ...]:
        return ()

    @property
    def first_char(self) -> str:
        return "{"

    def read(self, reader: TextReader, schema: ToolSchema, sink: Sink) -> Reading[bool]:
        depth, in_string = 0, False
        while match := (yield from reader.read_until(r'"|\\.' if in_string else r'["{}]', sink)):
            sink(match[0])
            in_string ^= match[0] == '"'
            depth += {"{": 1, "}": -1}.get(match[0], 0)
            if depth == 0:
                return True
        return False

    def write(self, arguments: Json) -> str:
        return json.dumps(arguments, ensure_ascii=False)

"""The definition of a tool-call format, and the interface of its arguments."""

import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from berth.protocol.markup import ANY_SPACE, any_of, fill, split_parts, to_pattern
from berth.protocol.text_reader import Reading, Sink, TextReader
from berth.protocol.tool_calls.schema_cases import ToolSchema
from berth.utils.validation import Json

CALL_ID_LENGTH = 9  # Mistral's templates refuse ids of any other length.
_NAME = r"(?P<name>[\w.:/@+-][\w.:/@+ -]{0,127}?)"
_CALL_ID_ALPHABET = string.ascii_letters + string.digits


def generate_call_id() -> str:
    return "".join(secrets.choice(_CALL_ID_ALPHABET) for _ in range(CALL_ID_LENGTH))


class ArgumentSyntax(ABC):
    """A way to write the arguments of a call, such as JSON or a tag for each argument."""

    @property
    @abstractmethod
    def markup(self) -> tuple[str, ...]:
        """The fixed texts of the syntax, in which a vocabulary may have special tokens."""

    @property
    @abstractmethod
    def first_char(self) -> str:
        """The character that follows a call's header, even if the call has no arguments."""

    @abstractmethod
    def read(self, reader: TextReader, schema: ToolSchema, sink: Sink) -> Reading[bool]:
        """Pass the arguments to `sink` as JSON while they arrive. Return whether they ended."""

    @abstractmethod
    def write(self, arguments: Json) -> str:
        """Return the arguments as a model would write them."""


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """How one family of models writes tool calls. The texts are markup, as `markup` describes.

    The calls of a message have this form, in which a call is `header ARGUMENTS call_end`:

        start_marker list_start call (separator call)* list_end

    Attributes:
        name: The name that the plan shows.
        start_marker: Once a model has written this, a grammar makes it complete a call. It is empty
            in a format whose calls are messages with a header, as `ReasoningFormat` describes.
        headers: The spellings of the text before a call's arguments. The first is the usual one.
        call_ends: Likewise, the spellings of the text after them.
        call_id: The form of the ids that the family's models expect in a conversation, if any.
        end_tokens: Tokens that end a turn with calls, which a checkpoint may not list as its own.
        allows_bare_calls: Whether a call at the start of an answer needs no start marker.
        may_omit_marker: Whether the family's models leave out the start marker even after text.
        ends_reasoning: Whether the family's models may call without closing their reasoning.
        prompt_cues: Text in a prompt that identifies the format, if a template renders no calls.
    """

    name: str
    start_marker: str = ""
    list_start: str = ""
    headers: tuple[str, ...]
    arguments: ArgumentSyntax
    call_ends: tuple[str, ...] = ("",)
    separator: str = ""
    list_end: str = ""
    call_id: str = ""
    end_tokens: tuple[str, ...] = ()
    allows_bare_calls: bool = False
    may_omit_marker: bool = False
    ends_reasoning: bool = False
    prompt_cues: tuple[str, ...] = ()

    @property
    def markup(self) -> tuple[str, ...]:
        """The format's fixed texts, in which a vocabulary may have special tokens."""
        around = (self.start_marker, self.list_start, self.separator, self.list_end)
        return (*around, *self.headers, *self.call_ends, *self.arguments.markup)

    @cached_property
    def header_pattern(self) -> str:
        """Matches the text up to a call's arguments. The group `name` has the function's name."""
        headers = any_of(to_pattern(header, name=_NAME) for header in self.headers)
        return f"{ANY_SPACE}{headers}{ANY_SPACE}(?={to_pattern(self.arguments.first_char)})"

    @cached_property
    def opening_pattern(self) -> str:
        """Matches the text up to the first call's arguments."""
        return to_pattern(self.start_marker + self.list_start) + self.header_pattern

    @cached_property
    def opening_in_content_pattern(self) -> str:
        """The same, for a call that follows content."""
        patterns = [self.opening_pattern, *[self.header_pattern] * self.may_omit_marker]
        return any_of(patterns)

    @cached_property
    def closing_part_pattern(self) -> str:
        """Matches any one part of the markup that follows a call."""
        parts = split_parts(" ".join((*self.call_ends, self.separator, self.list_end)))
        return any_of(map(to_pattern, parts))

    def write_calls(self, calls: Sequence[tuple[str, Json]]) -> str:
        """Return the text that a model would write for some names and their arguments."""
        written = (
            fill(self.headers[0], name=name, id=str(index))
            + self.arguments.write(arguments)
            + self.call_ends[0]
            for index, (name, arguments) in enumerate(calls)
        )
        return self.start_marker + self.list_start + self.separator.join(written) + self.list_end

"""Splits a model's output, as it is generated, into reasoning, content and tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from berth.protocol.markup import ANY_SPACE, any_of, split_parts, to_pattern
from berth.protocol.reasoning import ReasoningFormat
from berth.protocol.text_reader import Match, Reading, Sink, TextReader
from berth.protocol.tool_calls.base import ToolCallFormat, generate_call_id
from berth.protocol.tool_calls.formats import FALLBACK_FORMAT
from berth.protocol.tool_calls.schema_cases import ToolSchema
from berth.utils.validation import Json

_NEVER = "(?!)"


class OutputParser(ABC):
    """Parses the output of one choice.

    However the text is cut into pieces, the deltas add up to the same message.
    """

    @abstractmethod
    def parse_delta(self, text: str, *, last: bool) -> Json:
        """Consume more text, and return the `delta` of an OpenAI chat chunk. It may be empty."""

    @property
    @abstractmethod
    def has_finished_reasoning(self) -> bool:
        """Whether the text so far has reasoning that has ended."""

    @abstractmethod
    def finish_reason(self, reason: str | None) -> str | None:
        """Return `tool_calls` in place of `stop` if the message ended with complete calls."""

    def parse_message(self, text: str) -> Json:
        """Consume the whole text at once, and return an OpenAI chat `message`."""
        message = self.parse_delta(text, last=True)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {"role": "assistant", "content": None if "tool_calls" in message else "", **message}


ParserFactory = Callable[[], OutputParser]


@dataclass(frozen=True, kw_only=True)
class OutputSyntax:
    """What to look for in the output of one request. Its choices share it.

    Attributes:
        tools: The tools that may be called. A call of any other stays text.
        allows_bare_calls: Whether a call at the start of the answer may omit its start marker.
        split_reasoning: Whether to move reasoning out of the content even if its format
            `stays_in_content`.
        starts_in_reasoning: Whether the prompt has opened the reasoning.
    """

    tool_call_format: ToolCallFormat = FALLBACK_FORMAT
    tools: Sequence[Json] = ()
    allows_bare_calls: bool = False
    reasoning_format: ReasoningFormat | None = None
    split_reasoning: bool = False
    starts_in_reasoning: bool = False

    def make_parser(self) -> OutputParser:
        return _StreamingParser(self)

    @property
    def splits_reasoning(self) -> bool:
        reasoning = self.reasoning_format
        return reasoning is not None and (self.split_reasoning or not reasoning.stays_in_content)

    @cached_property
    def schemas(self) -> dict[str, ToolSchema]:
        return {tool["function"]["name"]: ToolSchema.from_tool(tool) for tool in self.tools}

    @cached_property
    def hidden_tags(self) -> tuple[str, ...]:
        """The control tokens in the reasoning format's markup."""
        if not (reasoning := self.reasoning_format) or reasoning.stays_in_content:
            return ()
        return tuple(part for part in split_parts(" ".join(reasoning.markup)) if part[0] in "<[")

    @cached_property
    def content_pattern(self) -> str:
        """Matches the markup that interrupts content. The group `reasoning` opens reasoning."""
        patterns = [self.tool_call_format.opening_in_content_pattern] if self.tools else []
        # A tag that is plain text counts only at the start, since an answer may also quote it.
        if (reasoning := self.reasoning_format) and not reasoning.stays_in_content:
            framing = (*reasoning.content_starts, *reasoning.content_ends, reasoning.separator)
            patterns += map(to_pattern, filter(None, (*framing, reasoning.end)))
            patterns.append(f"(?P<reasoning>{to_pattern(reasoning.start)})")
        return ANY_SPACE + any_of(patterns) if patterns else _NEVER


class _StreamingParser(OutputParser):
    """Reads any format. Its `_read` methods are generators, as `text_reader` describes."""

    def __init__(self, syntax: OutputSyntax) -> None:
        self._syntax, self._reader = syntax, TextReader()
        self._delta: Json = {}
        self._num_calls, self._num_complete_calls = 0, 0
        self._has_finished_reasoning = False
        self._is_in_broken_call = False  # What is left of such a call is not content.
        self._reading = self._read_output()

    def parse_delta(self, text: str, *, last: bool) -> Json:
        self._reader.append(text, last=last)
        next(self._reading, None)
        delta, self._delta = self._delta, {}
        return delta

    @property
    def has_finished_reasoning(self) -> bool:
        return self._has_finished_reasoning

    def finish_reason(self, reason: str | None) -> str | None:
        has_complete_calls = self._num_calls == self._num_complete_calls > 0
        return "tool_calls" if reason == "stop" and has_complete_calls else reason

    def _read_output(self) -> Reading[None]:
        syntax, reader = self._syntax, self._reader
        if syntax.starts_in_reasoning:
            yield from self._read_reasoning("")
        elif (reasoning := syntax.reasoning_format) and (
            start := (yield from reader.accept(ANY_SPACE + to_pattern(reasoning.start)))
        ):
            yield from self._read_reasoning(start[0])
        if syntax.allows_bare_calls and (header := (yield from self._accept_header())):
            yield from self._read_calls(header)
        while match := (yield from self._read_text(syntax.content_pattern, self._add_content)):
            if match.groupdict().get("reasoning"):
                yield from self._read_reasoning(match[0])
            elif (name := match.groupdict().get("name")) in syntax.schemas:
                yield from self._read_calls(match)
            elif name:
                self._add_content(match[0])

    def _read_text(self, pattern: str, sink: Sink) -> Reading[Match | None]:
        """Read up to the next markup. Drop a header of control tokens that a limit has cut off."""

        def add_unless_markup(text: str) -> None:
            if not any(tag in text for tag in self._syntax.hidden_tags):
                sink(text)

        return self._reader.read_until(pattern, sink, add_unless_markup)

    def _read_reasoning(self, start_tag: str) -> Reading[None]:
        syntax = self._syntax
        assert syntax.reasoning_format
        sink = self._add_reasoning if syntax.splits_reasoning else self._add_content
        ends = [to_pattern(syntax.reasoning_format.end)]
        if syntax.tools and syntax.tool_call_format.ends_reasoning:
            ends.append(syntax.tool_call_format.opening_pattern)
        yield from self._skip_tag(start_tag)
        while end := (yield from self._read_text(ANY_SPACE + any_of(ends), sink)):
            if (name := end.groupdict().get("name")) and name not in syntax.schemas:
                sink(end[0])
                continue
            self._has_finished_reasoning = True
            yield from self._read_calls(end) if name else self._skip_tag(end[0])
            return

    def _skip_tag(self, tag: str) -> Reading[None]:
        """Drop a reasoning tag and the white space after it, unless it belongs in the content."""
        if self._syntax.splits_reasoning:
            yield from self._skip_space()
        elif tag:
            self._add_content(tag)

    def _skip_space(self) -> Reading[None]:
        while (yield from self._reader.accept(r"\s")):
            pass

    def _accept_header(self) -> Reading[Match | None]:
        header = yield from self._reader.peek(self._syntax.tool_call_format.header_pattern)
        if not header or header["name"] not in self._syntax.schemas:
            return None
        self._reader.consume(header)
        return header

    def _read_calls(self, header: Match) -> Reading[None]:
        """Read consecutive calls. An unconstrained model may omit some markup between them."""
        call_format = self._syntax.tool_call_format
        yield from self._read_call(header["name"])
        while True:
            yield from self._skip_space()
            if next_header := (yield from self._accept_header()):
                yield from self._read_call(next_header["name"])
            elif not (yield from self._reader.accept(call_format.closing_part_pattern)):
                return

    def _read_call(self, name: str) -> Reading[None]:
        function = {"name": name, "arguments": ""}
        call = {"id": generate_call_id(), "type": "function", "function": function}
        self._delta.setdefault("tool_calls", []).append({"index": self._num_calls, **call})
        self._num_calls += 1
        is_complete = yield from self._syntax.tool_call_format.arguments.read(
            self._reader, self._syntax.schemas[name], self._add_arguments
        )
        self._num_complete_calls += is_complete
        self._is_in_broken_call = not is_complete

    def _add_content(self, text: str) -> None:
        if not self._is_in_broken_call:
            self._delta["content"] = self._delta.get("content", "") + text

    def _add_reasoning(self, text: str) -> None:
        self._delta["reasoning_content"] = self._delta.get("reasoning_content", "") + text

    def _add_arguments(self, text: str) -> None:
        continuation = [{"index": self._num_calls - 1, "function": {"arguments": ""}}]
        self._delta.setdefault("tool_calls", continuation)[-1]["function"]["arguments"] += text

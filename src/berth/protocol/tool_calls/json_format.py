"""Tool-call formats in which the arguments are a JSON object between fixed pieces of text."""

import json
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from berth.protocol.structured_output import build_arguments_schema
from berth.protocol.tool_calls import base
from berth.protocol.tool_calls.base import THINK_END, THINK_START, ParserFactory, ToolCallFormat
from berth.utils.validation import Json

_PUNCTUATION = "\0"  # the label of the text around and between calls; no tool can have this name


@dataclass(frozen=True, kw_only=True)
class JsonToolCallFormat(ToolCallFormat):
    """A format whose calls have this form, where a call is `call_prefix ARGUMENTS call_suffix`:

    start_marker list_start call (separator call)* list_end
    """

    start_marker: str
    list_start: str = ""
    call_prefix: str  # NAME stands for the function's name
    call_suffix: str = ""
    separator: str
    list_end: str = ""

    def format_prefix(self, tool_name: str) -> str:
        """Return the text that comes before the arguments in a call of `tool_name`."""
        return self.call_prefix.replace("NAME", tool_name)

    def parser_factory(
        self,
        tool_names: Sequence[str],
        *,
        split_reasoning: bool = False,
        starts_in_reasoning: bool = False,
        allow_bare: bool = False,
    ) -> ParserFactory:
        syntax = _CallSyntax(self, tool_names, allow_bare)
        return partial(JsonToolCallParser, syntax, split_reasoning, starts_in_reasoning)

    def grammar_rules(
        self,
        tools: Sequence[Json],
        json_rule: Callable[[Json, bool], str],
        *,
        after_text: bool,
        allow_bare: bool,
        allow_parallel: bool,
    ) -> dict[str, str]:
        rules, calls, bare_calls = {}, [], []
        for index, tool in enumerate(tools):
            function = tool["function"]
            prefix, strict = self.format_prefix(function["name"]), bool(function.get("strict"))
            rules[f"arguments{index}"] = json_rule(build_arguments_schema(tool), strict)
            rest = f"arguments{index} {_quote(self.call_suffix)}"
            calls.append(f"{_quote(prefix)} {rest}")
            if allow_bare:
                rule = _allow_any_spacing(prefix) if after_text else _quote(prefix.rstrip())
                rules[f"bare{index}[lazy]"] = rule
                bare_calls.append(f'bare{index} " "? {rest}')
        # A lazy rule ends at its first match, so it wins over free text that also matches.
        rules["opener[lazy]"] = f"{'/(?s:.*)/' if after_text else ''} {_quote(self.start_marker)}"
        rules["call"] = " | ".join(calls)
        list_start = f'" "? {_quote(self.list_start)}' if self.list_start else ""
        rules["first"] = " | ".join([f"opener {list_start} call", *bare_calls])
        more_calls = f"({_quote(self.separator)} call)*" if allow_parallel else ""
        rules["calls"] = f"first {more_calls} {_quote(self.list_end)}"
        return rules


def _quote(text: str) -> str:
    return json.dumps(text) if text else ""


def _allow_any_spacing(prefix: str) -> str:
    """Return a rule that matches `prefix` with any whitespace.

    The parser ignores spacing, so the grammar must too, or a call could pass as free text.
    """
    return "".join(rf" /\s*/ {_quote(part)}" for part in re.findall(r'"[^"]*"|\S', prefix))


class _MarkerSet:
    """Markers, compared without whitespace. A label is a tool name, a think tag or punctuation."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        self.labels = {"".join(text.split()): label for text, label in labels.items()}
        self._sorted = sorted(self.labels)

    def has_prefix(self, text: str) -> bool:
        index = bisect_left(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)


class _CallSyntax:
    """The markers to look for in each state of the parser. One request's parsers share it.

    A call's marker is the text that opens it, up to the `{` of its arguments. A bare call lacks the
    format's start marker.
    """

    def __init__(
        self, call_format: JsonToolCallFormat, tool_names: Sequence[str], allow_bare: bool
    ) -> None:
        bare_calls = {call_format.format_prefix(name) + "{": name for name in tool_names}
        opening = call_format.start_marker + call_format.list_start
        calls = {opening + text: name for text, name in bare_calls.items()}
        separator = call_format.separator.replace(call_format.start_marker, "")
        punctuation = [*call_format.call_suffix.split(), call_format.list_end, separator]
        first_calls = calls | bare_calls if allow_bare else calls
        skipped = {text: _PUNCTUATION for text in punctuation if text.strip()}
        self.at_start = _MarkerSet(first_calls | {THINK_START: THINK_START})
        self.in_reasoning = _MarkerSet({THINK_END: THINK_END})
        self.after_reasoning = _MarkerSet(first_calls)
        self.in_content = _MarkerSet(calls)
        self.after_call = _MarkerSet(calls | bare_calls | skipped)


@dataclass
class _JsonScanner:
    """Finds the end of a JSON object whose opening brace has been read."""

    depth: int = 1
    in_string: bool = False
    escaped: bool = False

    def advance(self, char: str) -> bool:
        """Consume one character, and return whether it closes the object."""
        if self.in_string:
            self.in_string = self.escaped or char != '"'
            self.escaped = char == "\\" and not self.escaped
        elif char == '"':
            self.in_string = True
        elif char in "{[":
            self.depth += 1
        elif char in "}]":
            self.depth -= 1
        return self.depth == 0


class JsonToolCallParser(base.ToolCallParser):
    """The streaming parser for one choice. Its state is the marker set that it is looking for.

    It reads one character at a time. It holds text back while that text could be the start of a
    marker, such as `<think>` or the opening of a call, and emits it as soon as it cannot be.
    """

    def __init__(
        self, syntax: _CallSyntax, split_reasoning: bool, starts_in_reasoning: bool
    ) -> None:
        self._syntax = syntax
        self._split_reasoning = split_reasoning
        self._markers = syntax.in_reasoning if starts_in_reasoning else syntax.at_start
        self._pending: list[str] = []  # whitespace, and what may be the start of a marker
        self._candidate = ""  # the pending text without its whitespace
        self._strip_leading_space = starts_in_reasoning and split_reasoning
        self._arguments: _JsonScanner | None = None  # set while inside a call's arguments
        self._delta: Json = {}
        self._num_calls = 0

    def parse_delta(self, text: str, *, last: bool) -> Json:
        self._consume(text)
        # Whitespace after the last call is dropped. Other pending text was not a marker.
        if last and (self._candidate or self._markers is not self._syntax.after_call):
            self._emit_text(len(self._pending))
        delta, self._delta = self._delta, {}
        return delta

    def finish_reason(self, reason: str | None) -> str | None:
        has_complete_calls = self._num_calls and not self._arguments
        return "tool_calls" if reason == "stop" and has_complete_calls else reason

    def _consume(self, text: str) -> None:
        unread = deque(text)
        while unread:
            char = unread.popleft()
            if self._arguments:
                self._append_argument(char, self._arguments)
                continue
            self._pending.append(char)
            if char.isspace():
                continue
            self._candidate += char
            if label := self._markers.labels.get(self._candidate):
                self._handle_marker(label)
            elif not self._markers.has_prefix(self._candidate):
                # Only the first character is known to be text. A marker may start after it.
                num_chars = self._pending.index(self._candidate[0]) + 1
                unread.extendleft(reversed(self._pending[num_chars:]))
                self._emit_text(num_chars)

    def _emit_text(self, num_chars: int) -> None:
        """Add the first pending characters to the delta, and discard the rest."""
        text = "".join(self._pending[:num_chars])
        self._pending, self._candidate = [], ""
        in_reasoning = self._markers is self._syntax.in_reasoning
        if text := text.lstrip() if self._strip_leading_space else text:
            field = "reasoning_content" if in_reasoning and self._split_reasoning else "content"
            self._delta[field] = self._delta.get(field, "") + text
        self._strip_leading_space = False
        if not in_reasoning:
            self._markers = self._syntax.in_content

    def _handle_marker(self, label: str) -> None:
        syntax = self._syntax
        if label in (THINK_START, THINK_END):
            if not self._split_reasoning:
                self._emit_text(len(self._pending))
            self._strip_leading_space = self._split_reasoning
            self._markers = syntax.in_reasoning if label == THINK_START else syntax.after_reasoning
        elif label != _PUNCTUATION:
            function = {"name": label, "arguments": "{"}
            call = {"id": base.generate_call_id(), "type": "function", "function": function}
            self._delta.setdefault("tool_calls", []).append({"index": self._num_calls, **call})
            self._num_calls += 1
            self._arguments, self._markers = _JsonScanner(), syntax.after_call
        self._pending, self._candidate = [], ""

    def _append_argument(self, char: str, scanner: _JsonScanner) -> None:
        continuation = [{"index": self._num_calls - 1, "function": {"arguments": ""}}]
        self._delta.setdefault("tool_calls", continuation)[-1]["function"]["arguments"] += char
        if scanner.advance(char):
            self._arguments = None

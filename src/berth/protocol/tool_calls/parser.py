"""Parts a message's text, as it arrives, into reasoning, content and calls.

However the text is cut up, the parts add up to the same message.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from berth.protocol.structured_output import Json
from berth.protocol.tool_calls.base import THINK_END, THINK_START, ToolCallFormat
from berth.protocol.tool_calls.base import generate_call_id as new_call_id

_PUNCTUATION = "\0"  # as a marker's meaning; no function has this name


class _Markers:
    """Texts that mean something, compared without their white space."""

    def __init__(self, meanings: Mapping[str, str]) -> None:
        self.meanings = {"".join(text.split()): meaning for text, meaning in meanings.items()}
        self._sorted = sorted(self.meanings)

    def may_begin(self, text: str) -> bool:
        index = bisect_left(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)


class Notation:
    """What to look for in one request's answers."""

    def __init__(
        self,
        form: ToolCallFormat,
        names: Sequence[str],
        *,
        splits_reasoning: bool = False,
        begins_thinking: bool = False,  # the prompt has opened the tag
        may_be_bare: bool = False,
    ) -> None:
        self.splits_reasoning = splits_reasoning
        self.begins_thinking = begins_thinking
        bare = {form.head_for(name) + "{": name for name in names}
        opened = {form.opener + form.lead + head: name for head, name in bare.items()}
        between = (*form.tail.split(), form.ending, form.separator.replace(form.opener, ""))
        punctuation = dict.fromkeys(filter(str.strip, between), _PUNCTUATION)
        first = opened | bare if may_be_bare else opened
        self.at_start = _Markers(first | {THINK_START: THINK_START})
        self.in_thought = _Markers({THINK_END: THINK_END})
        self.after_thought = _Markers(first)
        self.in_content = _Markers(opened)
        self.after_call = _Markers(opened | bare | punctuation)


@dataclass
class _Arguments:
    """Follows a JSON object from its opening brace to its end."""

    depth: int = 1
    in_string: bool = False
    escaped: bool = False

    def ends_with(self, letter: str) -> bool:
        if self.in_string:
            self.in_string = self.escaped or letter != '"'
            self.escaped = letter == "\\" and not self.escaped
            return False
        self.in_string = letter == '"'
        self.depth += (letter in "{[") - (letter in "}]")
        return letter in "}]" and self.depth <= 0


class ToolCallParser:
    def __init__(self, notation: Notation) -> None:
        self._notation = notation
        self._markers = notation.in_thought if notation.begins_thinking else notation.at_start
        self._held: list[str] = []  # white space, and what may be the start of a marker
        self._squeezed = ""  # that, without the white space
        self._trims = notation.begins_thinking and notation.splits_reasoning
        self._arguments: _Arguments | None = None
        self._delta: Json = {}
        self.calls = 0

    def parse_delta(self, text: str, *, last: bool) -> Json:
        """As in a stream's chunk."""
        self._read(text)
        if last and not (self._markers is self._notation.after_call and not self._squeezed):
            self._release(len(self._held))
        delta, self._delta = self._delta, {}
        return delta

    def parse_message(self, text: str) -> Json:
        """The whole at once."""
        message = self.parse_delta(text, last=True)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {"role": "assistant", "content": None if self.calls else "", **message}

    def finish_reason(self, reason: str | None) -> str | None:
        return "tool_calls" if reason == "stop" and self.calls and not self._arguments else reason

    def _read(self, text: Iterable[str]) -> None:
        unread = deque(text)
        while unread:
            letter = unread.popleft()
            if self._arguments:
                self._add_to_arguments(letter, self._arguments)
                continue
            self._held.append(letter)
            if letter.isspace():
                continue
            self._squeezed += letter
            if meaning := self._markers.meanings.get(self._squeezed):
                self._take(meaning)
            elif not self._markers.may_begin(self._squeezed):
                # Its first letter is plain text. A marker may still begin after that.
                plain = self._held.index(self._squeezed[0]) + 1
                unread.extendleft(reversed(self._held[plain:]))
                self._release(plain)

    def _release(self, count: int) -> None:
        notation, text = self._notation, "".join(self._held[:count])
        self._held, self._squeezed = [], ""
        thinks = self._markers is notation.in_thought
        if text := text.lstrip() if self._trims else text:
            field = "reasoning_content" if thinks and notation.splits_reasoning else "content"
            self._delta[field] = self._delta.get(field, "") + text
        self._trims = False
        self._markers = notation.in_thought if thinks else notation.in_content

    def _take(self, meaning: str) -> None:
        notation = self._notation
        if meaning in (THINK_START, THINK_END):
            if not notation.splits_reasoning:
                self._release(len(self._held))
            self._trims = notation.splits_reasoning
            self._markers = (
                notation.in_thought if meaning == THINK_START else notation.after_thought
            )
        elif meaning != _PUNCTUATION:
            function = {"name": meaning, "arguments": "{"}
            call = {"id": new_call_id(), "type": "function", "function": function}
            self._delta.setdefault("tool_calls", []).append({"index": self.calls, **call})
            self.calls += 1
            self._arguments, self._markers = _Arguments(), notation.after_call
        self._held, self._squeezed = [], ""

    def _add_to_arguments(self, letter: str, arguments: _Arguments) -> None:
        continued = [{"index": self.calls - 1, "function": {"arguments": ""}}]
        self._delta.setdefault("tool_calls", continued)[-1]["function"]["arguments"] += letter
        if arguments.ends_with(letter):
            self._arguments = None

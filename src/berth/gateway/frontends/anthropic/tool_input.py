"""Turns a tool call's streamed arguments into JSON that is always one whole object."""

import json
import re

from pydantic_core import from_json

from berth.utils.validation import Json

INVALID_JSON_KEY = "INVALID_JSON"
_STRUCTURE = re.compile(r'[][{},"\\]')


class ToolInput:
    """Releases the members of the arguments one at a time, each once it is complete and valid.

    A value that was cut short is never released, because a client would run the call with it: half
    of a command is another command. The pieces that `add` and `close` return add up to `value`.

    Attributes:
        value: The members that have been released.
        has_ended: The arguments' closing brace has arrived.
    """

    def __init__(self) -> None:
        self.value: Json = {}
        self.has_ended = False
        self._held: list[str] = []  # the text since the last released member
        self._depth = 0
        self._in_string = False
        self._escaped_offset = -1  # of the character after a backslash, in the next piece of text
        self._is_invalid = False

    def add(self, text: str) -> str:
        """Take more of the arguments, and return the JSON that can be sent now."""
        released, start = [], 0
        for match in _STRUCTURE.finditer(text):
            if self._is_invalid or self.has_ended:
                break
            if self._ends_member(match[0], match.start()):
                self._held.append(text[start : match.end()])
                start = match.end()
                released.append(self._release_held())
        self._held.append(text[start:])
        self._escaped_offset -= len(text)
        return "".join(released)

    def close(self, *, is_cut_off: bool) -> str:
        """Return the rest of the JSON.

        If the model finished but wrote something other than an object, that text becomes a member
        of its own. The tool then refuses the call, and the model sees its mistake.
        """
        rest = "".join(self._held).strip()
        last = self._release({INVALID_JSON_KEY: rest}) if rest and not is_cut_off else ""
        return last + ("}" if self.value else "{}")

    def _ends_member(self, char: str, offset: int) -> bool:
        if offset == self._escaped_offset:
            return False
        if char == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            if char == "\\":
                self._escaped_offset = offset + 1
        elif char in "[{":
            self._depth += 1
        elif char in "]}":
            self._depth -= 1
            return self._depth <= 0
        else:
            return char == "," and self._depth == 1
        return False

    def _release_held(self) -> str:
        """Parse the held text, which ends with a comma or a bracket, as an object of one member."""
        text = ("{" if self.value else "") + "".join(self._held)
        try:
            members = from_json(text[:-1] + "}" if text.endswith(",") else text)
            released = self._release(members) if isinstance(members, dict) else None
        except ValueError:
            released = None
        if released is None:
            self._is_invalid = True
        else:
            self._held, self.has_ended = [], self._depth == 0
        return released or ""

    def _release(self, members: Json) -> str:
        text = json.dumps(members, ensure_ascii=False, allow_nan=False)[1:-1]
        separator = ", " if self.value else "{"
        self.value |= members
        return separator + text if text else ""

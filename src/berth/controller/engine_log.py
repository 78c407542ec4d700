"""An engine's output: passed on with its replica's name, and its end kept for a post-mortem."""

import re
import time
from collections import deque
from collections.abc import Callable

from berth.utils.text import sanitize_line

_KEPT_LINES = 200
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class EngineLog:
    """Written by one thread, and read by another."""

    def __init__(self, title: str, secret: str, report: Callable[[str], None]) -> None:
        self._title = title
        self._secret = secret
        self._report = report
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self.last_heard = time.monotonic()

    def add(self, raw: str) -> None:
        self.last_heard = time.monotonic()
        shown = raw.rstrip().rpartition("\r")[2]  # a progress bar's latest state
        if line := sanitize_line(
            _COLOURS.sub("", shown).replace(self._secret, "<key>").expandtabs()
        ):
            self._lines.append(line)
            self._report(f"[{self._title}] {line}")

    def lines(self) -> list[str]:
        return list(self._lines.copy())

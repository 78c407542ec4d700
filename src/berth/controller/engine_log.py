"""Forwards an engine's output to Berth's log, and keeps its end for diagnosing a failure."""

import logging
import re
import time
from collections import deque

from berth.utils.text import sanitize_line

logger = logging.getLogger(__name__)

_MAX_LINES = 200
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class EngineLog:
    """The output of one run of an engine. One thread writes it, and the event loop reads it."""

    def __init__(self, replica_name: str, api_key: str) -> None:
        self._replica_name = replica_name
        self._api_key = api_key
        self._lines: deque[str] = deque(maxlen=_MAX_LINES)
        self.last_line_time = time.monotonic()

    def add(self, raw_line: str) -> None:
        """Record a line, without its colors or the engine's API key."""
        self.last_line_time = time.monotonic()
        visible = raw_line.rstrip().rpartition("\r")[2]  # the latest state of a progress bar
        redacted = _ANSI_ESCAPE.sub("", visible).replace(self._api_key, "<key>")
        if line := sanitize_line(redacted.expandtabs()):
            self._lines.append(line)
            logger.info("[%s] %s", self._replica_name, line)

    def lines(self) -> list[str]:
        return list(self._lines.copy())  # Copying a deque is atomic, and iterating over it is not.

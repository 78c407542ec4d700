"""Lets a parser read text that is still being generated as if it had all of it.

A parser is a generator, which calls `TextReader`'s methods with `yield from`. A method suspends the
parser for as long as its answer depends on text that has not arrived. So a parser sees the same
matches however the text is cut into pieces.
"""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

import regex

_T = TypeVar("_T")
Reading = Generator[None, None, _T]  # A step of a parser, with its result.
Match = regex.Match[str]
Sink = Callable[[str], object]


@lru_cache(512)
def _compile(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, regex.DOTALL)


class TextReader:
    """Holds the text that a parser has not yet consumed.

    A pattern must end in fixed text or a lookahead, so that more text cannot lengthen its match.
    """

    def __init__(self) -> None:
        self._text, self._position, self._is_complete = "", 0, False

    def append(self, text: str, *, last: bool) -> None:
        self._text, self._position = self._text[self._position :] + text, 0
        self._is_complete = last

    def peek(self, pattern: str) -> Reading[Match | None]:
        """Match a pattern at the current position, and consume nothing."""
        compiled = _compile(pattern)
        while True:
            match = compiled.match(self._text, self._position, partial=not self._is_complete)
            if not (match and match.partial):
                return match
            yield

    def accept(self, pattern: str) -> Reading[Match | None]:
        """Match a pattern at the current position, and consume the match."""
        if match := (yield from self.peek(pattern)):
            self.consume(match)
        return match

    def consume(self, match: Match) -> None:
        """Consume the match that `peek` has just returned."""
        self._position = match.end()

    def read_until(
        self, pattern: str, sink: Sink, unfinished_sink: Sink | None = None
    ) -> Reading[Match | None]:
        """Pass the text before the next match to `sink`, and consume the match.

        Text is passed on as soon as it cannot be part of a match. None means that the text ended.
        If it ended with the start of a match, that part goes to `unfinished_sink`, if there is one.
        """
        compiled = _compile(pattern)
        while True:
            match = compiled.search(self._text, self._position, partial=not self._is_complete)
            if not match and unfinished_sink:
                match = compiled.search(self._text, self._position, partial=True)
            end = match.start() if match else len(self._text)
            if end > self._position:
                sink(self._text[self._position : end])
            self._position = end
            if match and not match.partial:
                self.consume(match)
                return match
            if self._is_complete:
                if match and match[0] and unfinished_sink:
                    self.consume(match)
                    unfinished_sink(match[0])
                return None
            yield

"""Keeps the text of a conversation from being read as control tokens.

A chat template writes messages and control tokens into one string, in which a tokenizer cannot tell
them apart. Before the template runs, a mark is therefore put inside every control token that a
message spells. Neither the template nor the tokenizer then recognizes it. A message is escaped in
the same way whatever follows it, so a longer conversation still starts with the same prompt.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from berth.protocol.reasoning import REASONING_FORMATS
from berth.protocol.tool_calls.formats import TOOL_CALL_FORMATS
from berth.utils.validation import Json

Normalizer = Callable[[str], str]

# The application and the model write these roles' texts, and use some markers on purpose.
_OWN_ROLES = ("system", "developer", "assistant")
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_NAME_KEYS = ("name", "id", "tool_call_id")
_PLAIN_NAME = re.compile(r"[\w.-]*")


class TokenEscaper:
    """Puts `mark` into the control tokens that one model's conversations spell.

    Args:
        tokens: The model's control tokens.
        normalize: What the tokenizer does to a text before it looks for them, if anything.
    """

    def __init__(self, tokens: frozenset[str], mark: str, normalize: Normalizer | None) -> None:
        self._all = _Matcher(tokens, mark, normalize)
        self._own = _Matcher(tokens - _find_own_markers(tokens), mark, normalize)
        self._mark = mark
        self._max_chars = max(map(len, tokens), default=1)

    def escape_messages(self, messages: Iterable[Json]) -> list[Json]:
        """Escape every text of the messages, apart from their roles."""
        escaped, tail = [], ""
        for message in messages:
            matcher = self._own if message["role"] in _OWN_ROLES else self._all
            fields: Json = {}
            for key, value in message.items():
                if key == "content" and isinstance(value, str):
                    value, tail = self._escape_after(tail, value, matcher)
                elif key == "content" and isinstance(value, list):
                    value = [dict(part) for part in value]
                    for part in filter(lambda part: "text" in part, value):
                        part["text"], tail = self._escape_after(tail, part["text"], matcher)
                elif key in _THOUGHT_KEYS and isinstance(value, str):
                    value = matcher.escape(value)
                elif key != "role":
                    key, value = self._escape_name(key), self._escape_item(key, value)
                fields[key] = value
            escaped.append(fields)
        return escaped

    def escape_value(self, value: Any) -> Any:
        """Escape every string and key of a JSON value, such as a list of tools."""
        if isinstance(value, str):
            return self._all.escape(value)
        if isinstance(value, list):
            return [self.escape_value(item) for item in value]
        if not isinstance(value, dict):
            return value
        return {self._escape_name(key): self._escape_item(key, item) for key, item in value.items()}

    def _escape_after(self, tail: str, text: str, matcher: "_Matcher") -> tuple[str, str]:
        """Escape a text that a template may trim and join to `tail`. Also return the new tail."""
        text = matcher.escape(text)
        head = text.lstrip()[: self._max_chars]
        if matcher.finds_across(tail, head):
            text = text.replace(head, self._mark + head, 1)
        return text, (tail + text.strip()[-self._max_chars :])[-self._max_chars :]

    def _escape_item(self, key: str, value: Any) -> Any:
        if key == "arguments" and isinstance(value, str):
            return self._escape_arguments(value)
        if key in _NAME_KEYS and isinstance(value, str):
            return self._escape_name(value)
        return self.escape_value(value)

    def _escape_arguments(self, text: str) -> str:
        """Escape JSON that will be decoded, which turns `\\u003c` into the start of a token."""
        try:
            value = from_json(text)
        except ValueError:
            return self._all.escape(text)
        if (escaped := self._escape_item("arguments", value)) != value:
            text = json.dumps(escaped, ensure_ascii=False)
        return self._all.escape(text)

    def _escape_name(self, name: str) -> str:
        """Also break a token that the brackets of a tag such as `<parameter=NAME>` complete."""
        if _PLAIN_NAME.fullmatch(name):
            return name
        name = self._all.escape(name)
        is_completed = self._all.finds(f"<{name}> [{name}]")
        return f"{self._mark}{name}{self._mark}" if is_completed else name


def _find_own_markers(tokens: Iterable[str]) -> set[str]:
    """Return the markers of reasoning and calls, which a prompt may teach and a reply may hold.

    A format that is made of messages, or whose opening takes several tags, is left out, since its
    markers also start a turn. A token such as Gemma 4's `<|think|>` is in no format, but a system
    prompt has it to switch thinking on.
    """
    formats = [(each.start, each.markup) for each in REASONING_FORMATS if not each.separator]
    formats += [(each.start_marker, each.markup) for each in TOOL_CALL_FORMATS]
    markups = [markup for start, markup in formats if start and start.count("<") < 2]
    known = "\0".join(text for markup in markups for text in markup)
    return {token for token in tokens if token in known or "think" in token.lower()}


class _Matcher:
    """Finds a set of tokens in texts, at a cost that hardly depends on how many there are."""

    def __init__(self, tokens: Collection[str], mark: str, normalize: Normalizer | None) -> None:
        self._mark, self._normalize = mark, normalize
        self._literal = _compile_starts(token.strip() for token in tokens)
        normalized = [normalize(token).strip(" \u2581") for token in tokens] if normalize else []
        self._normalized = _compile_starts(normalized)

    def escape(self, text: str) -> str:
        """Put the mark after the first character of each token."""
        for first, pattern in self._literal.items():
            if first in text:
                text = pattern.sub(lambda match: match[0] + self._mark, text)
        if (normalize := self._normalize) and _search(self._normalized, normalize(text)):
            # The token is spelled in other characters, so mark all that could be its first.
            starts = (char for char in set(text) if self._normalized.keys() & normalize(char))
            text = text.translate({ord(char): char + self._mark for char in starts})
        return text

    def finds(self, text: str) -> bool:
        if _search(self._literal, text):
            return True
        return bool(self._normalize and _search(self._normalized, self._normalize(text)))

    def finds_across(self, before: str, after: str) -> bool:
        """Whether a token starts in `before` and ends in `after`, which has no whole token."""
        return self.finds(before + after) and self.finds(self.escape(before) + after)


def _search(patterns: dict[str, re.Pattern[str]], text: str) -> bool:
    return any(first in text and pattern.search(text) for first, pattern in patterns.items())


def _compile_starts(tokens: Iterable[str]) -> dict[str, re.Pattern[str]]:
    """Return a pattern for each first character, which matches that character of its tokens.

    Tokens that overlap are therefore all found. A search for one literal character is also several
    times faster than one for a set of them.
    """
    return {
        first: re.compile(f"{re.escape(first)}(?={_write_trie([token[1:] for token in group])})")
        for first, group in groupby(sorted(filter(None, tokens)), lambda token: token[0])
    }


def _write_trie(texts: Sequence[str]) -> str:
    """Write a pattern that matches if one of the sorted texts is next."""
    if len(texts) == 1 or not texts[0]:
        return re.escape(texts[0])
    branches = [
        re.escape(first) + _write_trie([text[1:] for text in group])
        for first, group in groupby(texts, lambda text: text[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"

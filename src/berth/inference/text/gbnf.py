"""Parses llama.cpp's GBNF grammars."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

_MAX_NESTING = 64
_RULE_START = re.compile(r"([\w-]+)\s*::=", re.ASCII)
_SPACE = re.compile(r"(?:\s|#[^\r\n]*)*+")
_NAME = re.compile(r"[\w-]+", re.ASCII)
_STRING = re.compile(r'"((?:[^"\\]|\\.)*+)"', re.DOTALL)
_CLASS = re.compile(r"\[(\^?)((?:[^\]\\]|\\.)*+)\]", re.DOTALL)
_TOKEN = re.compile(r"(!?)(<\[([0-9,-]+)\]>|<[^>]+>)")
_REPETITION = re.compile(r"[*+?]|\{\s*([0-9]{1,9})\s*(,?)\s*([0-9]{0,9})\s*\}")
_CHAR = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_CLASS_ITEM = re.compile(f"({_CHAR})(?:-({_CHAR}))?", re.DOTALL)
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", **{char: char for char in '\\"[]-'}}
_BOUNDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class GbnfError(Exception):
    """A grammar is not valid GBNF, or is too large to use. The message says why."""


@dataclass(frozen=True)
class Chars:
    """One character that is within one of the inclusive `ranges`, or else within none of them."""

    ranges: tuple[tuple[int, int], ...]
    is_negated: bool = False


@dataclass(frozen=True)
class Token:
    """One token, given by its text or else by a list of `ids` such as `5,10-20`."""

    text: str
    ids: str | None
    is_negated: bool


@dataclass(frozen=True)
class Reference:
    """A use of another rule."""

    name: str


@dataclass(frozen=True)
class Repeat:
    """From `low` to `high` matches of `item`. None means no limit."""

    item: "Node"
    low: int
    high: int | None


@dataclass(frozen=True)
class Choice:
    """Any one of several sequences."""

    sequences: tuple[tuple["Node", ...], ...]


Node = str | Chars | Token | Reference | Repeat | Choice  # A string stands for itself.


def is_gbnf(source: str) -> bool:
    """Whether a grammar begins as GBNF does, and not as Lark does."""
    return bool(_RULE_START.match(source, _skip_space(source, 0)))


def parse_gbnf(source: str) -> dict[str, Choice]:
    """Return the rules that `root` uses, by name. Raises `GbnfError` if there are none to use."""
    rules = _Parser(source).parse_rules()
    used, names = {}, ["root"]
    while names:
        if (name := names.pop()) not in rules:
            raise GbnfError(f"the rule {name[:50]!r} is not defined")
        if name not in used:
            used[name] = rules[name]
            names += list_references(rules[name])
    return used


def walk(node: Node) -> Iterator[Node]:
    """Yield a node and all its parts, without following references."""
    nodes = [node]
    while nodes:
        yield (node := nodes.pop())
        if isinstance(node, Repeat):
            nodes.append(node.item)
        elif isinstance(node, Choice):
            nodes += (item for sequence in node.sequences for item in sequence)


def list_references(node: Node) -> list[str]:
    return [part.name for part in walk(node) if isinstance(part, Reference)]


def _skip_space(source: str, offset: int) -> int:
    match = _SPACE.match(source, offset)
    assert match
    return match.end()


class _Parser:
    """A recursive descent parser. Unlike llama.cpp's, it allows a line break anywhere in a rule."""

    def __init__(self, source: str) -> None:
        self._source, self._offset = source, _skip_space(source, 0)

    def parse_rules(self) -> dict[str, Choice]:
        rules = {}
        while self._offset < len(self._source):
            if not (start := self._take(_RULE_START)):
                self._fail("expected a string, a character class, a name or a new rule")
            rules[start[1]] = self._parse_choice(0)
        return rules

    def _parse_choice(self, depth: int) -> Choice:
        sequences = [self._parse_sequence(depth)]
        while self._take("[|]"):
            sequences.append(self._parse_sequence(depth))
        return Choice(tuple(sequences))

    def _parse_sequence(self, depth: int) -> tuple[Node, ...]:
        items = []
        while (item := self._parse_item(depth)) is not None:
            num_repetitions = 0
            while match := self._take(_REPETITION):
                low, high = _BOUNDS.get(match[0]) or _read_bounds(*match.groups())
                if high is not None and high < low:
                    self._fail(f"the repetition {match[0]} has its bounds in the wrong order")
                if (num_repetitions := num_repetitions + 1) > 2:
                    self._fail("too many repetition operators follow each other")
                item = Repeat(item, low, high)
            items.append(item)
        return tuple(items)

    def _parse_item(self, depth: int) -> Node | None:
        if match := self._take(_STRING):
            return "".join(map(self._read_char, re.findall(_CHAR, match[1], re.DOTALL)))
        if match := self._take(_CLASS):
            pairs = ((low, high or low) for low, high in _CLASS_ITEM.findall(match[2]))
            ranges = ((ord(self._read_char(a)), ord(self._read_char(b))) for a, b in pairs)
            return Chars(tuple(ranges), bool(match[1]))
        if match := self._take(_TOKEN):
            return Token(match[2], match[3], bool(match[1]))
        if match := self._take(r'["\[]'):
            self._fail(f"a {match[0]} is not closed")
        if self._take("[.]"):
            return Chars((), is_negated=True)
        if self._take("[(]"):
            if depth == _MAX_NESTING:
                self._fail(f"parentheses are nested more than {_MAX_NESTING} deep")
            group = self._parse_choice(depth + 1)
            return group if self._take("[)]") else self._fail("expected a closing parenthesis")
        if not _RULE_START.match(self._source, self._offset) and (match := self._take(_NAME)):
            return Reference(match[0])
        return None

    def _read_char(self, text: str) -> str:
        if len(text) == 1:
            return text
        if len(text) > 2 and (code_point := int(text[2:], 16)) <= 0x10FFFF:
            return chr(code_point)
        return _ESCAPES.get(text[1:]) or self._fail(f"the escape {text} is not valid")

    def _take(self, pattern: re.Pattern[str] | str) -> re.Match[str] | None:
        if match := re.compile(pattern).match(self._source, self._offset):
            self._offset = _skip_space(self._source, match.end())
        return match

    def _fail(self, problem: str) -> NoReturn:
        line = self._source.count("\n", 0, self._offset) + 1
        raise GbnfError(f"{problem}, near line {line}")


def _read_bounds(low: str, comma: str, high: str) -> tuple[int, int | None]:
    return int(low), int(high) if high else None if comma else int(low)

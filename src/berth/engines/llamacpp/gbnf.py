"""Checks a grammar in llama.cpp's GBNF before llama-server sees it.

Some builds answer without any constraint if they cannot load a grammar, and abort if it leads to a
place where no token fits. So a grammar that would do either is refused here, with the reason.
"""

import graphlib
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from berth.protocol.errors import shorten

MAX_REPETITIONS = 2000  # llama.cpp's limit on the rules that one repetition expands to
_MAX_SYMBOLS = 2**20  # in the whole grammar, once its repetitions are expanded
_MAX_DEPTH = 64
_CHAR = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[-trn\\\"\[\]]|[^\\\0]"
_SPACE = r"(?:\s|\#[^\r\n]*)"
_LEXEME = re.compile(
    rf"""(?P<space>{_SPACE}++) | (?P<head>[\w-]++{_SPACE}*+::=) | (?P<name>[\w-]+)
    | (?P<literal>"(?:(?!")(?:{_CHAR}))*+") | (?P<set>\[(?:(?!\])(?:{_CHAR}))*+\] | \.)
    | (?P<token>!?<(?:\[\d{{1,9}}\]|(?!\[)[^>\0]{{1,128}})>) | (?P<mark>[()|])
    | (?P<repeat>[*+?] | \{{\ *\d{{1,9}}\ *(?:,\ *(?:\d{{1,9}}\ *)?)?\}})""",
    re.VERBOSE | re.ASCII,
)
_RANGE = re.compile(rf"({_CHAR})(?:-({_CHAR}))?")
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_TERMINAL = ""  # stands for any character or token, among the names of rules
# The code points that a model can write: neither NUL nor a surrogate.
_WRITABLE = ((1, 0xD7FF), (0xE000, 0x10FFFF))


class GrammarError(ValueError):
    """A constraint cannot be given to llama.cpp. The message says why, as part of a sentence."""


class Grammar(NamedTuple):
    """A grammar that every build can load, provided that the model has its `tokens`."""

    source: str
    tokens: frozenset[str]  # such as `<think>` and `<[1000]>`


class _Lexeme(NamedTuple):
    kind: str
    text: str


def check_grammar(source: str) -> Grammar:
    """Raise GrammarError, or return the grammar with vLLM's looser syntax made llama.cpp's.

    That syntax allows `_` in a name, and a line break anywhere in a rule.
    """
    if "::=" not in source:
        raise GrammarError("it is not in GBNF, and llama.cpp does not read Lark's syntax")
    lexemes, source = _split(source)
    parser = _Parser(lexemes)
    parser.parse()
    _check_recursion(parser.rules)
    tokens = frozenset(text.removeprefix("!") for kind, text in lexemes if kind == "token")
    return Grammar(source, tokens)


def quote(text: str) -> str:
    """Write a text as a GBNF literal."""
    return '"' + re.sub(r'["\\\x00-\x1f]', lambda match: escape(ord(match[0])), text) + '"'


def escape(code_point: int) -> str:
    return f"\\x{code_point:02x}" if code_point < 256 else f"\\U{code_point:08x}"


def _split(source: str) -> tuple[list[_Lexeme], str]:
    """Return the lexemes, and the source in llama.cpp's syntax."""
    lexemes: list[_Lexeme] = []
    pieces, space, position = [], "", 0
    while position < len(source):
        if not (match := _LEXEME.match(source, position)):
            raise GrammarError(f"it has a syntax error at {shorten(source[position:], 30)!r}")
        kind, text, position = str(match.lastgroup), match[0], match.end()
        if kind == "space":
            space = text
            continue
        if kind in ("head", "name"):
            name = re.split(r"[\s#:]", text)[0]
            lexeme = _Lexeme(kind, name)
            text = name.replace("_", "-0-") + (" ::=" if kind == "head" else "")
        else:  # Only newer builds know the escape `\-`.
            lexeme = _Lexeme(kind, text)
            if kind != "token":
                text = re.sub(r"\\.", lambda found: found[0].replace("-", "x2d"), text)
        if kind == "head" and lexemes:  # A rule may not end with an empty alternative.
            space = ' ""\n' if lexemes[-1].kind == "head" or lexemes[-1].text == "|" else "\n"
        elif space.strip(" "):
            space = " " if lexemes else ""
        lexemes.append(lexeme)
        pieces += [space, text]
        space = ""
    return lexemes, "".join(pieces)


class _Parser:
    """Reduces a grammar to `rules`, in which each group and each repetition is a rule too."""

    def __init__(self, lexemes: list[_Lexeme]) -> None:
        self._pending = [_Lexeme("end", "the end"), *reversed(lexemes)]
        self.rules: dict[str, list[list[str]]] = {}
        self._names = {"root"}
        self._looped: list[str] = []  # whatever is repeated without a limit
        self._num_rules = self._num_symbols = 0  # as llama.cpp will have them

    def parse(self) -> None:
        while (lexeme := self._pending.pop()).kind == "head":
            self.rules[lexeme.text] = self._parse_alternatives(0)
        if lexeme.kind != "end":
            raise GrammarError(f"it has an unexpected {shorten(lexeme.text, 30)!r}")
        if undefined := self._names - self.rules.keys():
            raise GrammarError(f"it does not define the rule {shorten(min(undefined))!r}")
        if any([] in self.rules.get(name, ()) for name in self._looped):
            raise GrammarError("it repeats something that has an empty alternative")

    def _parse_alternatives(self, depth: int) -> list[list[str]]:
        alternatives: list[list[str]] = [[]]
        while self._pending[-1].kind not in ("head", "end") and self._pending[-1].text != ")":
            if self._pending[-1].text == "|":
                self._pending.pop()
                alternatives.append([])
            elif (item := self._parse_item(depth)) is not None:
                alternatives[-1].append(item)
        return alternatives

    def _parse_item(self, depth: int) -> str | None:
        """Parse a symbol and its repetitions. Return None for an empty literal."""
        (kind, text), num_rules_before = self._pending.pop(), self._num_rules
        item, num_symbols = _TERMINAL, len(text) if kind in ("literal", "set") else 1
        if text == "(":
            if depth == _MAX_DEPTH:
                raise GrammarError(f"it is nested more than {_MAX_DEPTH} deep")
            item = self._add_rule(self._parse_alternatives(depth + 1), 1)
            if self._pending.pop().text != ")":
                raise GrammarError("it has a '(' that is never closed")
        elif kind == "name":
            self._num_rules += text not in self._names and text not in self.rules
            self._names.add(item := text)
        elif kind == "repeat":
            raise GrammarError(f"it has nothing to repeat before {text!r}")
        elif text == '""':
            return None
        elif kind != "token" and text != ".":
            _check_writable(text)

        num_copies = max(1, self._num_rules - num_rules_before)
        while self._pending[-1].kind == "repeat":
            low, high = _read_repetition(self._pending.pop().text)
            count = high or low or 1
            num_copies, num_symbols = num_copies * count, num_symbols * count
            self._num_symbols += num_symbols
            if num_copies >= MAX_REPETITIONS or self._num_symbols > _MAX_SYMBOLS:
                raise GrammarError(f"its repetitions must expand to under {MAX_REPETITIONS} rules")
            if high is None:
                self._looped.append(item)
            alternatives = [[item]] * (high != 0) + [[]] * (low == 0)
            item = self._add_rule(alternatives, 1 if high is None else high - low)
        return item

    def _add_rule(self, alternatives: list[list[str]], num_rules: int) -> str:
        self._num_rules += num_rules
        self.rules[name := f"#{len(self.rules)}"] = alternatives
        return name


def _read_repetition(text: str) -> tuple[int, int | None]:
    if text in _OPERATORS:
        return _OPERATORS[text]
    first, *others = text[1:-1].split(",")
    last = others[0] if others else first
    low, high = int(first), int(last) if last.strip() else None
    if high is not None and high < low:
        raise GrammarError(f"it has the impossible repetition {text}")
    return low, high


def _read_char(text: str) -> int:
    if len(text) > 2:
        return int(text[2:], 16)
    return ord({"\\t": "\t", "\\r": "\r", "\\n": "\n"}.get(text, text[-1]))


def _overlaps_writable(ranges: Iterable[tuple[int, int]]) -> bool:
    return any(max(a, c) <= min(b, d) for a, b in ranges for c, d in _WRITABLE)


def _check_writable(text: str) -> None:
    """Raise GrammarError for a literal or a set of characters that no output can match."""
    if text.startswith('"'):
        code_points = map(_read_char, set(re.findall(_CHAR, text[1:-1])))
        is_writable = all(_overlaps_writable([(point, point)]) for point in code_points)
    else:
        pairs = _RANGE.findall(text[1:-1].removeprefix("^"))
        ranges = sorted((_read_char(low), _read_char(high or low)) for low, high in pairs)
        if ranges and text.startswith("[^"):
            gaps, start = [], 0
            for low, high in [*ranges, (0x110000, 0)]:
                gaps.append((start, low - 1))
                start = max(start, high + 1)
            ranges = gaps
        is_writable = _overlaps_writable(ranges)
    if not is_writable:
        raise GrammarError(f"no text that a model can write matches {shorten(text, 30)}")


def _check_recursion(rules: dict[str, list[list[str]]]) -> None:
    """Raise GrammarError if a rule can begin with itself."""
    nullable = _find_nullable(rules)
    firsts: dict[str, set[str]] = defaultdict(set)
    for name, alternatives in rules.items():
        for alternative in alternatives:
            for item in alternative:
                firsts[name].add(item)
                if item not in nullable:
                    break
    try:
        graphlib.TopologicalSorter(firsts).prepare()
    except graphlib.CycleError as error:
        raise GrammarError(f"its rule {shorten(max(error.args[1]))!r} is left-recursive") from None


def _find_nullable(rules: dict[str, list[list[str]]]) -> set[str]:
    """Return the rules that can match an empty text."""
    # Each item maps to the alternatives that have it, and their items that are still in doubt.
    users: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
    for name, alternatives in rules.items():
        for items in map(set, alternatives):
            for item in items:
                users[item].append((name, items))
    pending, nullable = [name for name in rules if [] in rules[name]], set()
    while pending:
        nullable.add(item := pending.pop())
        for name, items in users.pop(item, ()):
            items.remove(item)
            if not items:
                pending.append(name)
    return nullable

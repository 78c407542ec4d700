"""Writes a regular expression, a choice or a grammar as a Lark grammar for llguidance.

llguidance's lexer takes the longest match and never backtracks, whereas GBNF has no lexer at all.
With a terminal for each string, `[a-z]+ "ing"` could never end. A GBNF grammar therefore becomes
either one terminal, if it is regular, or else rules whose terminals are all one character long.
"""

import json
from collections.abc import Callable, Collection, Mapping
from graphlib import CycleError, TopologicalSorter

from llguidance import regex_to_lark

from berth.inference.text import gbnf
from berth.inference.text.gbnf import Chars, Choice, GbnfError, Node, Reference, Repeat, Token
from berth.protocol.structured_output import TextConstraint

_NOTHING = r"/[^\s\S]/"
_SCALAR_RANGES = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # UTF-8 has no surrogates.


def write_lark(
    constraint: TextConstraint, token_to_id: Callable[[str], int | None], eos_ids: Collection[int]
) -> str:
    """Return a grammar of the texts that satisfy a constraint. Raises `GbnfError` for bad GBNF."""
    if constraint.regex is not None:
        return f"start: /{regex_to_lark(constraint.regex, 'd') or '()'}/"
    if constraint.choice is not None:
        return "start: CHOICE\nCHOICE: " + " | ".join(map(_quote, constraint.choice))
    assert constraint.grammar is not None
    if not gbnf.is_gbnf(constraint.grammar):
        return constraint.grammar
    rules = gbnf.parse_gbnf(constraint.grammar)
    rules = {name: _remove_tail_recursion(name, rule) for name, rule in rules.items()}
    return _LarkWriter(rules, token_to_id, eos_ids).write_grammar()


def _quote(text: str) -> str:
    if any(0xD800 <= ord(char) < 0xE000 for char in text):
        return _NOTHING
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _remove_tail_recursion(name: str, rule: Choice) -> Choice:
    """Rewrite `a ::= x a | y` as `x* y`. Otherwise each repetition would slow the parser down."""

    def split(node: Node) -> tuple[Node | None, Node | None]:
        """Return what may come before a final use of the rule, and what may match without one."""
        if node == Reference(name):
            return "", None
        if isinstance(node, Repeat) and (node.low, node.high) == (0, 1):
            loop, rest = split(node.item)
            return loop, "" if rest is None else Repeat(rest, 0, 1)
        if not isinstance(node, Choice):
            return None, node
        loops, rests = [], []
        for sequence in node.sequences:
            loop, rest = split(sequence[-1] if sequence else "")
            loops += [] if loop is None else [(*sequence[:-1], loop)]
            rests += [] if rest is None else [(*sequence[:-1], rest)]
        return Choice(tuple(loops)) if loops else None, Choice(tuple(rests)) if rests else None

    loop, rest = split(rule)
    if loop is not None and rest is None:
        raise GbnfError(f"the rule {name[:50]!r} can never end")
    return rule if loop is None or rest is None else Choice(((Repeat(loop, 0, None), rest),))


def _is_regular(rules: Mapping[str, Choice]) -> bool:
    """Whether the rules have neither recursion nor tokens, which a terminal cannot hold."""
    try:
        TopologicalSorter({name: gbnf.list_references(r) for name, r in rules.items()}).prepare()
    except CycleError:
        return False
    return not any(isinstance(node, Token) for r in rules.values() for node in gbnf.walk(r))


class _LarkWriter:
    """Writes GBNF rules in Lark's syntax, where a name in capitals is part of a terminal."""

    def __init__(
        self,
        rules: Mapping[str, Choice],
        token_to_id: Callable[[str], int | None],
        eos_ids: Collection[int],
    ) -> None:
        self._rules, self._token_to_id, self._eos_ids = rules, token_to_id, eos_ids
        self._is_terminal = _is_regular(rules)
        prefix = "R" if self._is_terminal else "r"
        self._names = {name: f"{prefix}{index}" for index, name in enumerate(rules)}
        self._lines = [f"start: {self._names['root']}"]

    def write_grammar(self) -> str:
        rules = [f"{self._names[name]}: {self._write(rule)}" for name, rule in self._rules.items()]
        return "\n".join([*self._lines, *rules])

    def _write(self, node: Node) -> str:
        match node:
            case str() if self._is_terminal or len(node) < 2:
                return _quote(node)
            case str():
                return f"({' '.join(map(_quote, node))})"
            case Chars():
                return _write_chars(node)
            case Token():
                return self._write_token(node)
            case Reference(name):
                return self._names[name]
            case Repeat(item, low, high):
                bounds = f"{{{low},{'' if high is None else high}}}"
                return '""' if high == 0 else self._name_group(self._write(item) + bounds)
            case Choice(sequences):
                options = (" ".join(map(self._write, each)) or '""' for each in sequences)
                return self._name_group(" | ".join(options))

    def _name_group(self, text: str) -> str:
        """Give a group a rule of its own, since llguidance allows few levels of parentheses."""
        name = f"{'G' if self._is_terminal else 'g'}{len(self._lines)}"
        self._lines.append(f"{name}: {text}")
        return name

    def _write_token(self, token: Token) -> str:
        if (ids := token.ids or self._token_to_id(token.text)) is None:
            raise GbnfError(f"{token.text[:50]} is not a token of this model")
        if token.is_negated:  # An end token would stop the output before it is complete.
            return f"<[^{ids},{','.join(map(str, self._eos_ids))}]>"
        return f"<[{ids}]>"


def _write_chars(chars: Chars) -> str:
    clipped = ((max(a, c), min(b, d)) for a, b in chars.ranges for c, d in _SCALAR_RANGES)
    ranges = "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in clipped if low <= high)
    if not ranges:
        return "/(?s:.)/" if chars.is_negated else _NOTHING
    return f"/[{'^' if chars.is_negated else ''}{ranges}]/"

"""Writes regular expressions for the JSON text of a string or an integer.

A schema describes a string's characters, but a grammar matches their spelling, which may have
escapes such as `\\u00e9` and `\\/`. The expressions here have only sets, groups, alternatives and
repeats, so they mean the same in Rust's syntax, in GBNF and in a pattern for llama-server.
"""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from re import _parser as regex_parser  # type: ignore[attr-defined]
from typing import Any

_Ranges = tuple[tuple[int, int], ...]  # The first and last code point of each, in order.
_WriteCharacter = Callable[[_Ranges], str]  # Writes the expression for one of some characters.

_ANY: _Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
_UNESCAPED: _Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0x10FFFF))
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
_LINE_BREAKS: _Ranges = ((10, 10), (13, 13), (0x2028, 0x2029))
_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000"
# These are as in JavaScript, whose syntax JSON Schema uses.
_CATEGORIES: dict[str, _Ranges] = {
    "DIGIT": ((48, 57),),
    "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "SPACE": (*((ord(char), ord(char)) for char in _SPACES), (0x2000, 0x200A)),
}
# Languages disagree on whether these are spaces, so neither `\s` nor `\S` allows them.
_DISPUTED_SPACES: _Ranges = ((0x1C, 0x1F), (0x85, 0x85), (0xFEFF, 0xFEFF))
# Lookarounds, backreferences and word boundaries, where the backslash is not itself escaped.
_IRREGULAR = re.compile(r"(?<!\\)(?:\\\\)*+(?:\(\?<?[=!]|\\[1-9kbB])")
_NAMED_GROUP = re.compile(r"(?<!\\)\(\?<\w+>")
_UNICODE_PROPERTY = re.compile(r"\\[pP](?:\{[\w=^ -]+\}|[A-Z])|\\[ux]\{[0-9a-fA-F]+\}")
_ESCAPE_OR_SET = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?", re.DOTALL)
# Languages disagree on sets such as `[[:alpha:]]` and `[a-z&&b]`, and Python warns of them.
_AMBIGUOUS_SET = re.compile(r"^\[\[|(?<!\\)(?:--|&&|~~|\|\|)")
_BACKSLASH = r"[\x5c]"
_MAX_REPEATS = 2**30
_MAX_PATTERN_CHARS = 2**12
_MAX_EXPRESSION_CHARS = 2**15


class UnsupportedError(Exception):
    """This part of a schema has to be left to the grammar library's own compiler."""


def is_regular(pattern: object) -> bool:
    """Return False for a pattern that needs more than a regular grammar can express."""
    return not (isinstance(pattern, str) and _IRREGULAR.search(pattern))


def is_valid_pattern(pattern: str) -> bool:
    """Return whether a pattern's syntax is right, though it may use features that Python lacks."""
    try:
        _parse(_UNICODE_PROPERTY.sub("a", pattern))
    except UnsupportedError:
        return False
    return True


def write_any_text(min_length: int = 0, max_length: int | None = None) -> str:
    """Match the inside of any string whose number of characters is within the bounds."""
    return _write_character(_ANY) + write_repeat(min_length, max_length)


def write_text(text: str, *, escapes_ascii: bool = False) -> str:
    """Match the inside of one string. Only with `escapes_ascii` may `A` be `\\u0041`."""
    return "".join(_write_character(((ord(c), ord(c)),), escapes_ascii) for c in text)


@lru_cache(256)
def write_pattern(pattern: str, *, is_raw: bool = False) -> str:
    """Match the inside of each string that has a match of a pattern. Raises `UnsupportedError`.

    A raw string has no escapes.
    """
    if (parsed := _parse(pattern)).state.flags != re.UNICODE:
        raise UnsupportedError
    try:
        expression = _write_sequence(parsed, _write_raw if is_raw else _write_character, True, True)
    except RecursionError:
        raise UnsupportedError from None
    if len(expression) > _MAX_EXPRESSION_CHARS:
        raise UnsupportedError
    return expression


def _parse(pattern: str) -> Any:
    sets = (text for text in _ESCAPE_OR_SET.findall(pattern) if text.startswith("["))
    if len(pattern) > _MAX_PATTERN_CHARS or any(map(_AMBIGUOUS_SET.search, sets)):
        raise UnsupportedError
    try:
        return regex_parser.parse(_NAMED_GROUP.sub("(", pattern).replace("[^]", r"[\s\S]"))
    except (re.error, OverflowError, RecursionError, ValueError):
        raise UnsupportedError from None


def _write_sequence(
    nodes: Iterable[Any], spell: _WriteCharacter, open_start: bool, open_end: bool
) -> str:
    """Any text may come at an open end of the sequence, unless an anchor is there."""
    items = [(str(operator), value) for operator, value in nodes]
    if open_start and items and str(items[0][1]).startswith("AT_BEGINNING"):
        items, open_start = items[1:], False
    if open_end and items and str(items[-1][1]).startswith("AT_END"):
        items, open_end = items[:-1], False
    any_text, pieces = spell(_ANY) + write_repeat(0, None), []
    for index, (operator, value) in enumerate(items):
        start, end = open_start and index == 0, open_end and index == len(items) - 1
        if operator == "BRANCH":
            cases = (_write_sequence(case, spell, start, end) for case in value[1])
            pieces.append(f"({'|'.join(cases)})")
        elif operator == "SUBPATTERN" and not (value[1] or value[2]):
            pieces.append(_write_sequence(value[3], spell, start, end))
        else:
            atom = _write_atom(operator, value, spell)
            pieces += [any_text if start else "", atom, any_text if end else ""]
    return "".join(pieces) or (any_text if open_start or open_end else "")


def _write_atom(operator: str, value: Any, spell: _WriteCharacter) -> str:
    match operator:
        case "LITERAL":
            return spell(((value, value),))
        case "NOT_LITERAL":
            return spell(_invert([(value, value)]))
        case "ANY":
            return spell(_invert(_LINE_BREAKS))
        case "IN":
            return spell(_read_set(value))
        case "MAX_REPEAT" | "MIN_REPEAT":  # Laziness does not change which texts match.
            low, high, nodes = value
            repeat = write_repeat(low, None if high == regex_parser.MAXREPEAT else high)
            return f"({_write_sequence(nodes, spell, False, False)}){repeat}"
    raise UnsupportedError


@lru_cache(4096)
def _write_character(ranges: _Ranges, escapes_ascii: bool = False) -> str:
    """Match one of some characters, whether it is written as itself or as an escape."""
    if not (ranges := _intersect(ranges, _ANY)):
        raise UnsupportedError
    spellings = []
    if unescaped := _intersect(ranges, _UNESCAPED):
        spellings.append(_write_class(unescaped))
    held = (char for char in _SHORT_ESCAPES if any(a <= ord(char) <= b for a, b in ranges))
    if letters := tuple((ord(_SHORT_ESCAPES[c]), ord(_SHORT_ESCAPES[c])) for c in held):
        spellings.append(_BACKSLASH + _write_class(letters))
    if escapes_ascii or ranges[0][0] < 0x20 or ranges[-1][1] > 0x7E:
        spellings += [each for low, high in ranges for each in _list_escapes(low, high)]
    return spellings[0] if unescaped and len(spellings) == 1 else f"({'|'.join(spellings)})"


def _write_raw(ranges: _Ranges) -> str:
    """Match one of some characters, written as itself."""
    if not (ranges := _intersect(ranges, _ANY)):
        raise UnsupportedError
    return _write_class(ranges)


def write_repeat(low: int, high: int | None) -> str:
    """Return the suffix that repeats an item. None is no limit."""
    if low > _MAX_REPEATS:
        raise UnsupportedError
    return f"{{{low},{'' if high is None or high > _MAX_REPEATS else high}}}"


def write_integers(low: int | None, high: int | None) -> str:
    """Match the integers from `low` to `high`, exactly. None is no limit."""
    cases = []
    if low is None or low < 0:
        smallest = 1 if high is None else max(1, -high)
        cases.append(f"[-]({_write_naturals(smallest, None if low is None else -low)})")
    if high is None or high >= 0:
        cases.append(_write_naturals(max(0, low or 0), high))
    return "|".join(cases)


def _write_naturals(low: int, high: int | None) -> str:
    shortest, longest = len(str(low)), None if high is None else len(str(high))
    if high is not None and shortest == longest:
        return _write_digits(low, high, shortest, 10)
    cases = [_write_digits(low, 10**shortest - 1, shortest, 10)]
    if longest is None or longest > shortest + 1:
        cases.append(f"[1-9][0-9]{write_repeat(shortest, longest and longest - 2)}")
    if high is not None and longest:
        cases.append(_write_digits(10 ** (longest - 1), high, longest, 10))
    return "|".join(cases)


def _write_digits(low: int, high: int, width: int, base: int) -> str:
    """Match the numbers from `low` to `high`, written with `width` digits."""
    if not width:
        return ""
    unit = base ** (width - 1)
    if (low, high) == (0, unit * base - 1):
        return f"{'[0-9]' if base == 10 else '[0-9a-fA-F]'}{{{width}}}"
    rests: dict[tuple[int, int], str] = {}  # The first digits that each range of the rest follows.
    for digit in range(low // unit, high // unit + 1):
        rest = max(low - digit * unit, 0), min(high - digit * unit, unit - 1)
        rests[rest] = rests.get(rest, "") + (f"{digit:x}{digit:X}" if digit > 9 else str(digit))
    cases = [f"[{first}]{_write_digits(*rest, width - 1, base)}" for rest, first in rests.items()]
    return cases[0] if len(cases) == 1 else f"({'|'.join(cases)})"


def _list_escapes(low: int, high: int) -> list[str]:
    """Match the `\\u` escapes of a range of code points. Beyond U+FFFF each is a pair."""

    def write(first: int, last: int) -> str:
        return f"{_BACKSLASH}[u]{_write_digits(first, last, 4, 16)}"

    escapes = [write(low, min(high, 0xFFFF))] if low <= 0xFFFF else []
    low, high = max(low - 0x10000, 0), high - 0x10000
    while low <= high:
        # Take all the whole blocks that share a range of second halves, or else a part of one.
        is_whole = low % 1024 == 0 and high - low >= 1023
        last = (high + 1) // 1024 * 1024 - 1 if is_whole else min(high, low | 1023)
        first_half = write(0xD800 + low // 1024, 0xD800 + last // 1024)
        escapes.append(first_half + write(0xDC00 + low % 1024, 0xDC00 + last % 1024))
        low = last + 1
    return escapes


def _write_class(ranges: _Ranges) -> str:
    def write(code: int) -> str:
        if code < 128:
            return chr(code) if chr(code).isalnum() else rf"\x{code:02x}"
        return rf"\U{code:08x}"

    return f"[{''.join(write(a) if a == b else f'{write(a)}-{write(b)}' for a, b in ranges)}]"


def _read_set(items: list[Any]) -> _Ranges:
    """Return the code points of a parsed character class."""
    is_negated = str(items[0][0]) == "NEGATE"
    ranges: list[tuple[int, int]] = []
    categories = {str(value) for kind, value in items if str(kind) == "CATEGORY"}
    for kind, value in items[is_negated:]:
        if str(kind) != "CATEGORY":
            ranges.append(value if str(kind) == "RANGE" else (value, value))
            continue
        name, is_inverse = str(value).rpartition("_")[2], "_NOT_" in str(value)
        members = _CATEGORIES[name]
        if name == "SPACE" and is_inverse != is_negated and len(categories) == 1:
            members += _DISPUTED_SPACES
        ranges += _invert(members) if is_inverse else members
    return _invert(ranges) if is_negated else _invert(_invert(ranges))


def _invert(ranges: Iterable[tuple[int, int]]) -> _Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (0x110000, 0x110000)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


def _intersect(ranges: _Ranges, others: _Ranges) -> _Ranges:
    return _invert(_invert(ranges) + _invert(others))

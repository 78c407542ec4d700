"""Turns the fixed text of an output format into regular expressions.

A format is defined by its *markup*: the text that a model writes around its reasoning, its calls
and their arguments, exactly as the chat template has it. `$name`, `$key`, `$id` and `$type` stand
for a function's name, an argument's name, a call's id and a JSON type other than a string. Models
vary their spacing, so white space is optional between any two parts. The expressions are valid
both in Python and in llguidance, which keeps a format's parser and its grammar in agreement.
"""

import re
from collections.abc import Iterable

# The bound keeps a parser's work linear in a long run of white space.
ANY_SPACE = r"[ \t\r\n]{0,64}"
_ID = "[A-Za-z0-9_-]{1,40}"
_TYPE = "(?:integer|number|boolean|null|array|object)"
# A part is a tag or its start, a quoted string, a punctuation mark of JSON, or a word.
_PART = re.compile(r'<[^<>]*>|<[^<>\s]+|\[/?[A-Z_]+\]|"[^"]*"|[^\s<>"{}\[\],:]+|\S')
_PLACEHOLDER = re.compile(r"\$(name|key|id|type)")
_SPECIAL_CHAR = re.compile(r"[\\.+*?()|\[\]{}^$/\x00-\x1f]")


def escape(text: str) -> str:
    """Return an expression that matches exactly this text."""
    return _SPECIAL_CHAR.sub(lambda match: rf"\x{ord(match[0]):02x}", text)


def split_parts(markup: str) -> list[str]:
    """Return the pieces between which white space is optional."""
    return _PART.findall(markup)


def to_pattern(markup: str, space: str = ANY_SPACE, **placeholders: str) -> str:
    """Return an expression for markup, without white space at its ends.

    `space` is the expression for a gap, and `placeholders` has those for `name` and `key`.
    """
    patterns = {"id": _ID, "type": _TYPE, **placeholders}
    parts = (enumerate(_PLACEHOLDER.split(part)) for part in split_parts(markup))
    return space.join("".join(patterns[s] if i % 2 else escape(s) for i, s in p) for p in parts)


def any_of(patterns: Iterable[str]) -> str:
    """Return an expression that matches what any of the given ones does."""
    return f"(?:{'|'.join(dict.fromkeys(patterns))})"


def fill(markup: str, **values: str) -> str:
    """Return the markup with text in place of its placeholders."""
    return _PLACEHOLDER.sub(lambda match: values[match[1]], markup)

"""Plain text for a terminal or a log."""

import re
import shlex
from collections.abc import Sequence

# Control characters, line separators, and those that reorder text or cannot be encoded.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def sanitize_line(text: str) -> str:
    """One line, in which nothing that came from a file or a name can steer the terminal."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def sanitize_text(text: str) -> str:
    """The same, but lines and tabs stay."""
    return re.sub(r"[^\n\t]+", lambda match: sanitize_line(match[0]), text)


def shell_quote(word: str) -> str:
    """Quoted so that a shell reads it back as it is, on one line."""
    if not _UNSAFE.search(word):
        return shlex.quote(word)
    data = word.encode(errors="surrogateescape")
    escaped = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in data)
    return f"$'{''.join(escaped)}'"


def format_table(rows: Sequence[Sequence[str]], right_aligned: Sequence[int] = ()) -> list[str]:
    """`right` lists the columns of numbers."""
    cells = [[sanitize_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if column in right_aligned else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]

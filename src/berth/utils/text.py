"""Making text safe to show in a terminal or a log, and laying it out."""

import re
import shlex
from collections.abc import Sequence

# Control characters, line separators, bidirectional overrides, and surrogates.
_UNSAFE_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def sanitize_line(text: str) -> str:
    """Escape newlines and control characters, so that untrusted text cannot drive the terminal."""
    return _UNSAFE_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def sanitize_text(text: str) -> str:
    """Like `sanitize_line`, but keep newlines and tabs."""
    return re.sub(r"[^\n\t]+", lambda match: sanitize_line(match[0]), text)


def shell_quote(word: str) -> str:
    """Like `shlex.quote`, but escape control characters, so that the result is one safe line."""
    if not _UNSAFE_CHARACTER.search(word):
        return shlex.quote(word)
    data = word.encode(errors="surrogateescape")
    escaped = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in data)
    return f"$'{''.join(escaped)}'"


def format_table(rows: Sequence[Sequence[str]], right_aligned: Sequence[int] = ()) -> list[str]:
    """Return a sanitized line for each row. `right_aligned` lists the indexes of columns."""
    cells = [[sanitize_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if column in right_aligned else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]

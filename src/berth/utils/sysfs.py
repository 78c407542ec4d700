"""Reading /sys and /proc, where any file may be missing or unreadable."""

from pathlib import Path


def read_text(path: Path) -> str:
    """Return a file's content without surrounding white space, or "" if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_int(path: Path) -> int | None:
    """Return the decimal or `0x` hexadecimal number in a file, or None if there is none."""
    try:
        return int(read_text(path), 0)
    except ValueError:
        return None


def read_table(path: Path) -> dict[str, int]:
    """Read the lines of a file that consist of a name and a number."""
    rows = (line.split() for line in read_text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdigit()}


def list_numbered(folder: Path, prefix: str = "") -> dict[int, Path]:
    """Return a folder's entries `prefix0`, `prefix1` and so on, in order, by their numbers."""
    entries = {path.name.removeprefix(prefix): path for path in folder.glob(f"{prefix}[0-9]*")}
    return dict(sorted((int(name), path) for name, path in entries.items() if name.isdigit()))

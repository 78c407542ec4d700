"""Writes each measured row into the results file, from which `make docs` makes the docs' tables."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from berth.hardware.cpu import probe_cpu

PUBLISHED = Path(__file__).with_name("results.toml")


def describe_cpu() -> str:
    """Adds the family and model numbers, since a virtual machine often has a generic name."""
    name, path = probe_cpu().name, Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    if "cpu family" not in fields:
        return name
    return f"{name}, family {fields['cpu family']}, model {fields['model']}"


@dataclass(frozen=True)
class Table:
    """One table of a results file. A row's first cell identifies it.

    Attributes:
        conditions: The machine, the threads and the peers' versions. All rows of a table share
            them, so the first row that is measured under other conditions removes the rest.
    """

    path: Path
    name: str
    columns: Sequence[str]
    conditions: dict[str, object]
    command: str = "make bench"

    def has_row(self, *first_cells: str) -> bool:
        rows = self._get_comparable_rows(self._read())
        return any(tuple(row[: len(first_cells)]) == first_cells for row in rows)

    def write_row(self, cells: Sequence[str]) -> None:
        """Adds the row, or replaces the one that has its title."""
        document = self._read()
        tables = document.setdefault("tables", tomlkit.table(is_super_table=True))
        rows = {row[0]: row for row in self._get_comparable_rows(document)}
        if not rows and tables.get(self.name, {}).get("rows"):
            notice = f"The table {self.name} was measured under other conditions, and is replaced."
            print(notice, file=sys.stderr)
        rows[cells[0]] = list(cells)
        array = tomlkit.array().multiline(True)
        array.extend(rows.values())
        tables[self.name] = self._heading | {"rows": array}
        partial = self.path.with_suffix(".partial")
        partial.write_text(tomlkit.dumps(document))
        partial.replace(self.path)

    @property
    def _heading(self) -> dict[str, object]:
        return self.conditions | {"commands": [self.command], "columns": list(self.columns)}

    def _read(self) -> tomlkit.TOMLDocument:
        return tomlkit.parse(self.path.read_text() if self.path.exists() else "")

    def _get_comparable_rows(self, document: tomlkit.TOMLDocument) -> list[list[str]]:
        table = document.unwrap().get("tables", {}).get(self.name, {})
        rows = table.pop("rows", [])
        return rows if table == self._heading else []

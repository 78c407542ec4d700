"""Installs `fake_engine_program.py` under an engine's name, and reads what it has recorded."""

import json
import sys
from pathlib import Path


class FakeEngine:
    """`version`, `devices` and `help` are the output of --version, --list-devices and --help."""

    def __init__(self, folder, name, *, faults="none", version="0.19.0+cpu", devices="", help=""):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.program = folder, folder / name
        source = Path(__file__).with_name("fake_engine_program.py").read_text()
        self.program.write_text(f"#!{sys.executable} -S\n{source}")
        self.program.chmod(0o755)
        files = {"faults": faults, "version": version, "list-devices": devices, "help": help}
        for file, text in (files | {"orphans": ""}).items():
            (folder / file).write_text(text)

    def read_records(self, name):
        path = self.folder / name
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def signal(self, name):
        """Create a file that the program is waiting for."""
        (self.folder / name).touch()

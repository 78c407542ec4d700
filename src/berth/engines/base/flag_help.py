"""Reads an engine's options from the output of its `--help`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from berth.engines.base.install import EngineInstall
from berth.errors import BerthError
from berth.hardware.probes.host import run_command

_SPELLING = r"--?[A-Za-z][\w.-]*"
# An option's first line, and then the more deeply indented lines that continue its description.
_OPTION_ENTRY = re.compile(rf"(?m)^ {{0,2}}({_SPELLING}.*)((?:\n {{3,}}.*)*)")
_MIN_OPTIONS = 8  # Help with fewer options is a wrapper script's, and not the engine's.
_HELP_TIMEOUT_SECONDS = 120  # An engine may import PyTorch before it answers.


@dataclass(frozen=True)
class EngineOption:
    """One command-line option of an engine."""

    spellings: tuple[str, ...]  # Short and long forms, and their negations.
    removal_note: str | None = None  # Set if the help lists the option only to say that it is gone.
    num_values: int | None = None  # None if the help does not show how many values it takes.


def run_help(install: EngineInstall, environ: Mapping[str, str], *arguments: str) -> str:
    """Return what the engine prints for the arguments, or an empty string if it fails."""
    try:
        command = [install.program, *arguments]
        return run_command(command, {**environ, **install.env}, _HELP_TIMEOUT_SECONDS)
    except BerthError:
        return ""


def parse_help(text: str, *, shows_values: bool = False) -> list[EngineOption]:
    """Return the options in a help text, or none if there are too few to be an engine's.

    `shows_values` says that the help has a placeholder, such as `N`, for each value of an option.
    """
    options = []
    for first_line, continuation in _OPTION_ENTRY.findall(text):
        # Two spaces end the usage, such as `-c, --ctx-size N`, and begin the description.
        usage = re.split(r"(?<!,) {2,}(?! )", re.sub(", +", ", ", first_line))[0]
        spellings = tuple(re.findall(rf"(?:^|, )({_SPELLING})", usage))
        description = " ".join((first_line + continuation).split())
        removal_note = None
        if removal := re.search(r"has been removed(?:\. (.*?))?(?: \(env: |$)", description):
            removal_note = "it has been removed" + (f"; {removal[1]}" if removal[1] else "")
        placeholders = usage.rpartition(", -")[2].split()[1:]
        num_values = 2 if placeholders == ["START", "END"] else min(1, len(placeholders))
        options.append(EngineOption(spellings, removal_note, num_values if shows_values else None))
    return options if len(options) >= _MIN_OPTIONS else []

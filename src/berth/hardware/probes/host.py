"""The interface of a probe, and a way to run a program that may hang inside a driver."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from berth.errors import BerthError
from berth.hardware.inventory import Cpu, Device


@dataclass(frozen=True)
class Host:
    """The machine that a probe examines. `root` is the root of its file system."""

    root: Path
    environ: Mapping[str, str]
    cpu: Cpu
    timeout_seconds: float


ProbeResult = Device | str | None
"""A device, which replaces any earlier one with its id; a warning; or None, to show progress."""
Probe = Callable[[Host], Iterator[ProbeResult]]
"""Yields devices in the order in which their backend numbers them under the inherited mask."""


def run_command(command: Sequence[str], environ: Mapping[str, str], seconds: float) -> str:
    """Return a program's combined output, or kill its process group after `seconds`.

    On failure, raise BerthError with a clause that the caller puts after the program's name.
    """
    try:
        process = subprocess.Popen(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise BerthError(f"could not be run ({error.strerror})") from error
    try:
        output = process.communicate(timeout=seconds)[0].decode(errors="replace")
    except subprocess.TimeoutExpired as error:
        raise BerthError(f"gave no answer in {seconds:g} s") from error
    finally:
        if process.returncode is None:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(1)  # A process that is stuck in a driver cannot be killed.
    if process.returncode:
        last_line = output.strip().rpartition("\n")[2][:200]
        raise BerthError(f"ended with status {process.returncode} ({last_line or 'no output'})")
    return output

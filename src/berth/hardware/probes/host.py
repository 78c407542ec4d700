"""What a probe is given, and what it gives back."""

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
    root: Path  # of the file system
    environ: Mapping[str, str]
    cpu: Cpu
    patience_seconds: float


# A device replaces an earlier one with its id, text is a warning, and None is a sign of life.
Finding = Device | str | None
# Devices come in the order in which their own back end numbers them under the inherited mask.
Probe = Callable[[Host], Iterator[Finding]]


def run_command(command: Sequence[str], environ: Mapping[str, str], seconds: float) -> str:
    """Both streams. Raises BerthError, whose message follows the program's name."""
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
                process.wait(1)  # one that is stuck in a driver cannot die
    if process.returncode:
        last_line = output.strip().rpartition("\n")[2][:200]
        raise BerthError(f"ended with status {process.returncode} ({last_line or 'no output'})")
    return output

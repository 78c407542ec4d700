"""Explains why an engine process ended, from its exit status and its log."""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# Patterns that any engine may log, and the cause that each suggests. The first match wins.
COMMON_CAUSES = {
    r"out of memory|OutOfMemory|OutOfDeviceMemory|failed to allocate|bad_alloc|MemoryError": (
        "the engine ran out of memory. Lower --context or --concurrency, or free some memory"
    ),
    r"error while loading shared libraries|cannot open shared object": (
        "a library that this build needs is missing. Install it, or give another --engine-path"
    ),
    r"invalid argument|unrecognized arguments|error while handling argument|invalid choice": (
        "the engine refused one of its flags"
    ),
    r"No space left on device": "a disk is full",
    r"no kernel image|invalid device function|driver version is insufficient": (
        "this build of the engine does not support the GPU or its driver"
    ),
}
_PORT_IN_USE = re.compile(
    r"(?i)address already in use|couldn't bind|EADDRINUSE|Port \d+ on .* in use"
)
_SIGNAL_CAUSES = {
    128 + signal.SIGKILL: "the system killed the engine for lack of memory",
    128 + signal.SIGILL: "this build of the engine uses instructions that the CPU lacks",
}


@dataclass(frozen=True)
class FailureDiagnosis:
    """What an engine's exit suggests, and whether starting it again could help."""

    cause: str | None  # A clause that follows "Likely cause:", with the fix if one is known.
    is_port_conflict: bool = False  # Another port may work.
    is_bad_input: bool = False  # The model's files are at fault, so a restart would fail too.


def describe_exit(status: int) -> str:
    """Describe a shell-style exit status, in words that follow the replica's name."""
    if status == 128 + signal.SIGKILL:
        return "was killed"
    if status - 128 in signal.valid_signals():
        return f"was ended by a signal ({signal.strsignal(status - 128)})"
    return f"exited with status {status}"


def diagnose_exit(
    status: int, log: Sequence[str], causes: Mapping[str, str], bad_input_status: int | None
) -> FailureDiagnosis:
    """Find the first of `causes` in the log, or else fall back on the port and the signal."""
    text = "\n".join(log)
    is_port_conflict = bool(_PORT_IN_USE.search(text))
    cause = next((causes[pattern] for pattern in causes if re.search(pattern, text, re.I)), None)
    if not cause and is_port_conflict:
        cause = "other programs keep taking the engine's port"
    is_bad_input = status == bad_input_status and not is_port_conflict
    return FailureDiagnosis(cause or _SIGNAL_CAUSES.get(status), is_port_conflict, is_bad_input)

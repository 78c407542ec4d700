"""The cores and memory that this process may use."""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil

from berth.hardware import cgroups


@dataclass(frozen=True)
class Cpu:
    cores: int
    free_bytes: int


def probe_cpu(root: Path = Path("/")) -> Cpu:
    cores = _physical_cores(root)
    if (quota := cgroups.cpu_quota(root)) is not None:
        # Rounded down: threads that overrun a quota are all stopped until the next period.
        cores = min(cores, max(1, int(quota)))
    free_bytes = psutil.virtual_memory().available
    if (headroom := cgroups.memory_headroom_bytes(root)) is not None:
        free_bytes = min(free_bytes, headroom)
    return Cpu(cores, free_bytes)


def _physical_cores(root: Path) -> int:
    """Cores in the affinity mask. Two hardware threads of one core share its vector units."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    allowed = os.sched_getaffinity(0)
    folder = root / "sys/devices/system/cpu"
    try:
        return len(
            {(folder / f"cpu{n}/topology/thread_siblings_list").read_text() for n in allowed}
        )
    except OSError:
        return len(allowed)

"""Probing the GPU of an Apple silicon Mac, which may use a fraction of the unified memory."""

import platform
from collections.abc import Iterator

from berth.hardware.inventory import Device
from berth.hardware.probes.host import Host, ProbeResult, run_command
from berth.utils.units import GIB, MIB


def probe(host: Host) -> Iterator[ProbeResult]:
    """Yield the GPU, with the wired memory limit if one is set, or else macOS's default."""
    if platform.system() != "Darwin":
        return
    keys = ["machdep.cpu.brand_string", "iogpu.wired_limit_mb"]
    lines = run_command(["sysctl", "-i", *keys], host.environ, host.timeout_seconds).splitlines()
    values = {key: value for key, _, value in (line.partition(": ") for line in lines)}
    chip, limit_mib = (values.get(key, "") for key in keys)
    if chip.startswith("Apple"):
        total = host.cpu.memory_bytes
        default_bytes = total * 3 // 4 if total > 32 * GIB else total * 2 // 3
        memory_bytes = int(limit_mib or 0) * MIB or default_bytes
        free_bytes = min(memory_bytes, host.cpu.free_bytes)
        yield Device("metal:0", chip, memory_bytes, free_bytes, integrated=True, shared_memory=True)

"""The cores and memory that this process may use."""

import os
import platform
import re
from pathlib import Path

import psutil

from berth.hardware import cgroups, sysfs
from berth.hardware.inventory import Cpu, NumaNode
from berth.utils.units import parse_ranges

# Those that decide an engine's speed, as /proc/cpuinfo spells them.
_INSTRUCTION_SETS = (
    *("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16"),
    *("asimd", "asimddp", "i8mm", "sve", "sve2"),
)


def probe_cpu(root: Path = Path("/")) -> Cpu:
    cpus = _one_thread_of_each_core(root)
    cores = len(cpus) or psutil.cpu_count(logical=False) or 1
    if (quota := cgroups.cpu_quota(root)) is not None:
        # Rounded down: threads that overrun a quota are all stopped until the next period.
        cores = min(cores, max(1, int(quota)))

    host = _meminfo(root / "proc/meminfo")
    if "MemAvailable" in host:
        limits = [(host["MemTotal"], host["MemAvailable"])]
    else:
        limits = [(psutil.virtual_memory().total, psutil.virtual_memory().available)]
    limits += cgroups.memory_limits(root)
    nodes = _allowed_nodes(root)
    if 0 < len(nodes) < len(sysfs.list_numbered(root / "sys/devices/system/node", "node")):
        limits.append((sum(n.memory_bytes for n in nodes), sum(n.free_bytes for n in nodes)))
    memory_bytes, free_bytes = map(min, zip(*limits, strict=True))

    usable = [
        NumaNode(node.id, own, node.memory_bytes, node.free_bytes)
        for node in nodes
        if node.memory_bytes and (own := tuple(sorted(cpus.intersection(node.cpus))))
    ]
    if len(usable) < 2 or sum(len(node.cpus) for node in usable) < len(cpus):
        usable = [NumaNode(0, tuple(sorted(cpus)), memory_bytes, free_bytes)] if cpus else []

    about = _fields(root / "proc/cpuinfo")
    flags = about.get("flags", about.get("Features", "")).split()
    return Cpu(
        cores,
        memory_bytes,
        free_bytes,
        about.get("model name") or platform.machine() or "CPU",
        tuple(name for name in _INSTRUCTION_SETS if name in flags),
        tuple(usable),
    )


def _one_thread_of_each_core(root: Path) -> set[int]:
    """Two hardware threads of one core share its vector units. Empty where there is no mask."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    folder = root / "sys/devices/system/cpu"
    by_core = {
        sysfs.read_text(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu: cpu
        for cpu in sorted(allowed, reverse=True)
    }
    return set(by_core.values())


def _allowed_nodes(root: Path) -> list[NumaNode]:
    allowed = parse_ranges(_fields(root / "proc/self/status").get("Mems_allowed_list", ""))
    nodes = []
    for index, folder in sysfs.list_numbered(root / "sys/devices/system/node", "node").items():
        if index in allowed or not allowed:
            memory = _meminfo(folder / "meminfo")
            free = sum(memory.get(key, 0) for key in ("MemFree", "Active(file)", "Inactive(file)"))
            cpus = tuple(parse_ranges(sysfs.read_text(folder / "cpulist")))
            nodes.append(NumaNode(index, cpus, memory.get("MemTotal", 0), free))
    return nodes


def _meminfo(path: Path) -> dict[str, int]:
    return {
        key: int(kib) * 1024 for key, kib in re.findall(r"(\S+): +(\d+) kB", sysfs.read_text(path))
    }


def _fields(path: Path) -> dict[str, str]:
    lines = (line.partition(":") for line in sysfs.read_text(path).splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}

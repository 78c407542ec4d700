"""Probing the CPU cores and host memory that this process may use."""

import platform
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from berth.hardware.inventory import Cpu, NumaNode
from berth.utils.cpu_topology import count_apple_efficiency_cores, read_cores
from berth.utils.sysfs import list_numbered, read_int, read_table, read_text
from berth.utils.units import parse_ranges

# These are the extensions that affect an engine's speed, as /proc/cpuinfo spells them.
_INSTRUCTION_SETS = (
    *("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16"),
    *("asimd", "asimddp", "i8mm", "sve", "sve2"),
)


def probe_cpu(root: Path = Path("/")) -> Cpu:
    """Describe the CPU, within the affinity mask, the cgroup limits and the NUMA binding."""
    topology = read_cores(root)
    cpus = {core.cpus[0] for core in topology if not core.is_slow}
    num_slow = len(topology) - len(cpus)
    if platform.system() == "Darwin":
        num_slow = count_apple_efficiency_cores()
    cores = len(cpus) or max(1, (psutil.cpu_count(logical=False) or 1) - num_slow)
    if (quota := _read_cpu_quota(root)) is not None:
        # Round down: when threads overrun a quota, all of them stop until the next period.
        cores = min(cores, max(1, int(quota)))

    # Each limit is a pair of total and free bytes.
    meminfo = _read_meminfo(root / "proc/meminfo")
    if "MemAvailable" in meminfo:
        limits = [(meminfo["MemTotal"], meminfo["MemAvailable"])]
    else:
        limits = [(psutil.virtual_memory().total, psutil.virtual_memory().available)]
    limits += _read_memory_limits(root)
    node_folders = list_numbered(root / "sys/devices/system/node", "node")
    allowed = parse_ranges(_read_fields(root / "proc/self/status").get("Mems_allowed_list", ""))
    nodes = [_read_node(n, path) for n, path in node_folders.items() if n in allowed or not allowed]
    if 0 < len(nodes) < len(node_folders):
        limits.append((sum(n.memory_bytes for n in nodes), sum(n.free_bytes for n in nodes)))
    memory_bytes, free_bytes = map(min, zip(*limits, strict=True))

    usable = [
        NumaNode(node.id, node_cpus, node.memory_bytes, node.free_bytes)
        for node in nodes
        if node.memory_bytes and (node_cpus := tuple(sorted(cpus.intersection(node.cpus))))
    ]
    if len(usable) < 2 or sum(len(node.cpus) for node in usable) < len(cpus):
        usable = [NumaNode(0, tuple(sorted(cpus)), memory_bytes, free_bytes)] if cpus else []

    cpuinfo = _read_fields(root / "proc/cpuinfo")
    name = cpuinfo.get("model name") or platform.machine() or "CPU"
    flags = cpuinfo.get("flags", cpuinfo.get("Features", "")).split()
    instruction_sets = tuple(flag for flag in _INSTRUCTION_SETS if flag in flags)
    return Cpu(
        cores, memory_bytes, free_bytes, name, instruction_sets, tuple(usable), num_slow or None
    )


def _read_node(node_id: int, folder: Path) -> NumaNode:
    meminfo = _read_meminfo(folder / "meminfo")
    free_bytes = sum(meminfo.get(key, 0) for key in ("MemFree", "Active(file)", "Inactive(file)"))
    cpus = tuple(parse_ranges(read_text(folder / "cpulist")))
    return NumaNode(node_id, cpus, meminfo.get("MemTotal", 0), free_bytes)


def _read_meminfo(path: Path) -> dict[str, int]:
    """Return the sizes in a meminfo file, in bytes."""
    rows = re.findall(r"(\S+): +(\d+) kB", read_text(path))
    return {key: int(kib) * 1024 for key, kib in rows}


def _read_fields(path: Path) -> dict[str, str]:
    lines = (line.partition(":") for line in read_text(path).splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def _read_cpu_quota(root: Path) -> float | None:
    """Return the tightest cgroup CPU quota in cores, or None."""
    quotas = []
    for group in _list_cgroups(root, "cpu"):
        v1_files = (group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        words = read_text(group / "cpu.max").split() or list(map(read_text, v1_files))
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def _read_memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yield each cgroup memory limit, and what can still be allocated under it, in bytes."""
    for group in _list_cgroups(root, "memory"):
        if limit := read_int(group / "memory.max") or read_int(group / "memory.limit_in_bytes"):
            usage = read_int(group / "memory.current") or read_int(group / "memory.usage_in_bytes")
            # The usage includes the page cache, which the kernel gives back on demand.
            stat, cache_keys = read_table(group / "memory.stat"), ("inactive_file", "active_file")
            cache_bytes = sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in cache_keys)
            yield limit, max(0, limit - (usage or 0) + cache_bytes)


def _list_cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup (v1 or v2) and its ancestors. A container may have only one."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        group = PurePosixPath(path.lstrip("/"))
        yield from (mount / folder for folder in (group, *group.parents))

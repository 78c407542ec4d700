"""The physical cores that this process may use, with their speeds, caches and NUMA nodes."""

import os
import subprocess
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from berth.utils.sysfs import list_numbered, read_int, read_text
from berth.utils.units import parse_ranges


@dataclass(frozen=True, order=True)
class Core:
    """One physical core. Cores sort by NUMA node and cache, with the slow ones last.

    Attributes:
        is_slow: Whether a thread here would delay the others by more than it adds. Every operation
            ends with its slowest task.
        l3_cache: The lowest CPU that shares its L3 cache, or -1 if Linux shows no such cache.
        cpus: Its hardware threads that are in the affinity mask. They share the vector units.
    """

    is_slow: bool
    node: int
    l3_cache: int
    cpus: tuple[int, ...]


def read_cores(root: Path = Path("/")) -> list[Core]:
    """List the cores in the affinity mask, which reflects any cpuset. Only Linux has one."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    folder = root / "sys/devices/system/cpu"
    siblings: defaultdict[str, list[int]] = defaultdict(list)
    for cpu in sorted(allowed):
        key = read_text(folder / f"cpu{cpu}/topology/thread_siblings_list")
        siblings[key or f"cpu{cpu}"].append(cpu)
    node_of = {cpu: node for node, cpus in read_node_cpus(root).items() for cpu in cpus}
    cores = [
        Core(False, node_of.get(cpus[0], 0), _read_l3_cache(folder / f"cpu{cpus[0]}"), tuple(cpus))
        for cpus in siblings.values()
    ]
    slow = _find_slow_cores(root, cores)
    return sorted(replace(core, is_slow=core in slow) for core in cores)


def read_node_cpus(root: Path = Path("/")) -> dict[int, list[int]]:
    """Map each of the machine's NUMA nodes that has CPUs to all of them, whatever the mask."""
    folders = list_numbered(root / "sys/devices/system/node", "node")
    nodes = {node: parse_ranges(read_text(path / "cpulist")) for node, path in folders.items()}
    return {node: cpus for node, cpus in nodes.items() if cpus}


def count_apple_efficiency_cores() -> int:
    """Count the cores that macOS names as efficiency cores. A Mac with Intel's CPU has none."""
    try:
        output = subprocess.check_output(["/usr/sbin/sysctl", "hw"], text=True, timeout=5)
    except (OSError, subprocess.SubprocessError):
        return 0
    values = {key: text for key, _, text in (line.partition(": ") for line in output.splitlines())}
    levels = [key.removesuffix(".name") for key, text in values.items() if text == "Efficiency"]
    return sum(int(values.get(f"{level}.physicalcpu", 0)) for level in levels)


def _read_l3_cache(cpu_folder: Path) -> int:
    for cache in list_numbered(cpu_folder / "cache", "index").values():
        if read_int(cache / "level") == 3:
            return min(parse_ranges(read_text(cache / "shared_cpu_list")), default=-1)
    return -1


def _find_slow_cores(root: Path, cores: list[Core]) -> set[Core]:
    """Find Arm's little cores, and those of Intel's efficiency cores that have no L3 cache.

    Intel's other efficiency cores and Arm's middle cores have over half of a fast core's speed, and
    work stealing gives them their share.
    """
    folder = root / "sys/devices/system/cpu"
    capacities = {core: read_int(folder / f"cpu{core.cpus[0]}/cpu_capacity") or 0 for core in cores}
    if atoms := set(parse_ranges(read_text(root / "sys/devices/cpu_atom/cpus"))):
        has_l3 = any(core.l3_cache >= 0 for core in cores)
        return {core for core in cores if has_l3 and core.l3_cache < 0 and core.cpus[0] in atoms}
    fastest = max(capacities.values(), default=0)
    slow = {core for core in cores if 0 < 2 * capacities[core] < fastest}
    # Where the little cores are most of the machine's capacity, it is faster to wait for them.
    is_minority = 2 * sum(capacities[core] for core in slow) < sum(capacities.values())
    return slow if is_minority else set()

"""The files that Linux shows under /sys for some real CPUs, numbered as Linux numbers them."""

from berth.utils.units import format_ranges


def _describe(cores, l3_caches, nodes=None, capacities=None, atoms=None):
    """Each of the first three lists has the CPUs of one core, cache or node in each item."""
    files, everything = {}, [cpu for core in cores for cpu in core]
    for core in cores:
        for cpu in core:
            folder = f"sys/devices/system/cpu/cpu{cpu}"
            files[f"{folder}/topology/thread_siblings_list"] = format_ranges(core)
            caches = [(1, core), (1, core), (2, core), *((3, c) for c in l3_caches if cpu in c)]
            for index, (level, cpus) in enumerate(caches):
                if level > 1:
                    files[f"{folder}/cache/index{index}/level"] = level
                    files[f"{folder}/cache/index{index}/shared_cpu_list"] = format_ranges(cpus)
            if capacities:
                files[f"{folder}/cpu_capacity"] = capacities[cpu]
    for node, cpus in enumerate(nodes or [everything]):
        memory = f"Node {node} MemTotal:  67108864 kB\nNode {node} MemFree:   60000000 kB\n"
        files[f"sys/devices/system/node/node{node}/cpulist"] = format_ranges(cpus)
        files[f"sys/devices/system/node/node{node}/meminfo"] = memory
    if atoms:
        files["sys/devices/cpu_atom/cpus"] = format_ranges(atoms)
    return set(everything), files


def _pairs(first, end):
    return [[cpu, cpu + 1] for cpu in range(first, end, 2)]


def _singles(first, end):
    return [[cpu] for cpu in range(first, end)]


def _with_siblings(first, count, offset):
    return [*range(first, first + count), *range(first + offset, first + offset + count)]


_SOCKETS = [[*range(0, 32, 2)], [*range(1, 32, 2)]]  # Dell's firmware alternates between them.

# Each value is the set of all CPUs, and the files.
MACHINES = {
    "Ryzen 9 5900X": _describe(
        [[n, n + 12] for n in range(12)], [_with_siblings(0, 6, 12), _with_siblings(6, 6, 12)]
    ),
    "Core i9-13900K": _describe(_pairs(0, 16) + _singles(16, 32), [range(32)], atoms=range(16, 32)),
    "Core Ultra 7 155H": _describe(
        [[0, 5], [1, 2], [3, 4], *_pairs(6, 12), *_singles(12, 22)],
        [range(20)],
        atoms=range(12, 22),
    ),
    "RK3588": _describe(_singles(0, 8), [range(8)], capacities=[414] * 4 + [1024] * 4),
    "Helio G85": _describe(_singles(0, 8), [], capacities=[480] * 6 + [1024] * 2),
    "GB10": _describe(
        _singles(0, 20),
        [range(10), range(10, 20)],
        capacities=[718] * 5 + [997] * 5 + [731] * 5 + [1017] * 4 + [1024],
    ),
    "2 x Xeon Silver 4110": _describe([[n, n + 16] for n in range(16)], _SOCKETS, _SOCKETS),
    "2 x EPYC 9654": _describe(
        [[n, n + 192] for n in range(192)],
        [_with_siblings(first, 8, 192) for first in range(0, 192, 8)],
        [_with_siblings(0, 96, 192), _with_siblings(96, 96, 192)],
    ),
}

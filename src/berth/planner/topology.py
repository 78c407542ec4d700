"""Which cards go together: those on the fastest links first."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from berth.engines.base.memory import DeviceBudget
from berth.hardware.inventory import Device

LEVELS = {
    "fabric": "NVLink or xGMI",
    "switch": "one PCIe switch",
    "root_port": "one PCIe root port",
    "host_bridge": "one PCIe host bridge",
    "numa_node": "one NUMA node",
}


def linked(rooms: Sequence[DeviceBudget], size: int) -> Iterator[tuple[DeviceBudget, ...]]:
    """As many groups as the rooms make, with no room in two."""
    left = list(rooms)
    for level in [*LEVELS, None] if size > 1 else [None]:
        clusters: dict[str | None, list[DeviceBudget]] = defaultdict(list)
        for room in left:
            clusters[getattr(room.device.links, level) if level else ""].append(room)
        left = clusters.pop(None, [])
        for members in clusters.values():
            whole = len(members) // size * size
            for start in range(0, whole, size):
                yield tuple(members[start : start + size])
            left += members[whole:]


def best_link(devices: Sequence[Device]) -> str | None:
    for level, words in LEVELS.items():
        labels = {getattr(device.links, level) for device in devices}
        if len(labels) == 1 and None not in labels:
            return words
    return None

"""Which GPUs can work together: those of one kind, and those on the fastest links."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from berth.engines.base import DeviceBudget
from berth.hardware.inventory import Device
from berth.utils.units import GIB

# The fields of `Links`, from the fastest link to the slowest, and their names in a plan.
_LINK_LEVELS = {
    "fabric": "NVLink or xGMI",
    "switch": "one PCIe switch",
    "root_port": "one PCIe root port",
    "host_bridge": "one PCIe host bridge",
    "numa_node": "one NUMA node",
}
_DESKTOP_BYTES = 2.5 * GIB  # a GPU that only draws a desktop does not count as busy
_BUSY_FRACTION = 0.15
_MIN_SIZE_RATIO = 0.9  # ECC takes some memory, and does not make a GPU another kind


def is_busy(device: Device) -> bool:
    """Whether other programs use a significant part of a discrete GPU's memory."""
    used_bytes = device.memory_bytes - device.free_bytes
    limit_bytes = max(_DESKTOP_BYTES, _BUSY_FRACTION * device.memory_bytes)
    return used_bytes > limit_bytes and not device.shared_memory


def classify_gpus(gpus: Sequence[Device]) -> dict[str, int]:
    """Maps each GPU's id to a number for its kind. Larger GPUs get lower numbers.

    GPUs are of one kind if they are the same product with about the same amount of memory.
    """
    latest_kind: dict[tuple[object, ...], tuple[int, int]] = {}  # product -> kind, memory bytes
    kinds = {}
    for index, gpu in enumerate(sorted(gpus, key=lambda gpu: -gpu.memory_bytes)):
        product = (gpu.backend, gpu.name, gpu.architecture, gpu.is_slice)
        key = (*product, gpu.integrated, gpu.shared_memory)
        if key not in latest_kind or gpu.memory_bytes < _MIN_SIZE_RATIO * latest_kind[key][1]:
            latest_kind[key] = index, gpu.memory_bytes
        kinds[gpu.id] = latest_kind[key][0]
    return kinds


def group_by_link(budgets: Sequence[DeviceBudget], size: int) -> Iterator[list[DeviceBudget]]:
    """Yields as many disjoint groups of `size` GPUs as possible, on the fastest links first."""
    remaining = list(budgets)
    for level in [*_LINK_LEVELS, None] if size > 1 else [None]:
        by_link: dict[str | None, list[DeviceBudget]] = defaultdict(list)
        for budget in remaining:
            by_link[getattr(budget.device.links, level) if level else "any"].append(budget)
        remaining = by_link.pop(None, [])
        for members in by_link.values():
            grouped = len(members) // size * size
            for start in range(0, grouped, size):
                yield members[start : start + size]
            remaining += members[grouped:]


def describe_shared_link(devices: Sequence[Device]) -> str | None:
    """Names the fastest link that all of the devices share, if one is known."""
    for level, description in _LINK_LEVELS.items():
        labels = {getattr(device.links, level) for device in devices}
        if len(labels) == 1 and None not in labels:
            return description
    return None

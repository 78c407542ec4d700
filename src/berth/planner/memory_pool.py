"""The memory that is still free, as replicas are placed."""

from collections import Counter
from dataclasses import dataclass

from berth.engines.base.memory import CapacityRequest, DeviceBudget, MemoryEstimate
from berth.hardware.inventory import Cpu, Device, Inventory
from berth.planner.plan import DeviceBackend
from berth.utils.units import GIB

WHOLE_CPU = "cpu"
_HOST_RESERVE_BYTES = 2 * GIB  # for the system and the gateway, up to a tenth of what is free


@dataclass(frozen=True)
class Seat:
    """A replica's place."""

    route: DeviceBackend
    rooms: tuple[DeviceBudget, ...]  # as they were offered
    demand: CapacityRequest
    fit: MemoryEstimate

    @property
    def devices(self) -> tuple[Device, ...]:
        return tuple(room.device for room in self.rooms)

    @property
    def on_cpu(self) -> bool:
        return self.route.backend == "cpu"

    @property
    def host_bytes(self) -> int:
        """All that it takes from the host."""
        pairs = zip(self.devices, self.fit.device_memory, strict=True)
        return self.fit.host_bytes + sum(s.total_bytes for d, s in pairs if d.shared_memory)


def cpu_as_device(cpu: Cpu) -> Device:
    return Device(WHOLE_CPU, cpu.name, cpu.memory_bytes, cpu.free_bytes, shared_memory=True)


def cpu_nodes(cpu: Cpu) -> dict[Device, tuple[int, ...]]:
    """Each NUMA node as a device, with its cores. None under a quota, which pins nothing."""
    if len(cpu.nodes) < 2 or cpu.cores < sum(len(node.cpus) for node in cpu.nodes):
        return {}
    return {
        Device(f"cpu:{n.id}", cpu.name, n.memory_bytes, n.free_bytes, shared_memory=True): n.cpus
        for n in cpu.nodes
    }


def host_bytes_for(needed_bytes: int) -> int:
    """What must be free for a pool to have so much, after its reserve."""
    return needed_bytes + min(_HOST_RESERVE_BYTES, needed_bytes // 9 + 1)


class Pool:
    def __init__(self, inventory: Inventory) -> None:
        free_bytes = inventory.cpu.free_bytes
        self.host_bytes = free_bytes - min(_HOST_RESERVE_BYTES, free_bytes // 10)
        self._nodes = [node.id for node in cpu_nodes(inventory.cpu)]
        self._taken: Counter[str] = Counter()
        self._tenants: Counter[str] = Counter()

    def room(self, device: Device) -> DeviceBudget:
        free_bytes = device.free_bytes - self._taken[device.id]
        if device.id in self._nodes:
            free_bytes -= self._taken[WHOLE_CPU] // len(self._nodes)
        if device.shared_memory:
            free_bytes = min(free_bytes, self.host_bytes)
        return DeviceBudget(device, max(0, free_bytes))

    def is_empty(self, device: Device) -> bool:
        if device.backend != "cpu":
            return not self._tenants[device.id]
        parts = self._nodes if device.id == WHOLE_CPU else [device.id]
        return not any(self._tenants[part] for part in (WHOLE_CPU, *parts))

    def take(self, seat: Seat, sign: int = 1) -> None:
        self.host_bytes -= sign * seat.host_bytes
        for device, share in zip(seat.devices, seat.fit.device_memory, strict=True):
            self._taken[device.id] += sign * share.total_bytes
            self._tenants[device.id] += sign

    def release(self, seat: Seat) -> None:
        self.take(seat, -1)

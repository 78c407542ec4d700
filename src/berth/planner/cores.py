"""Divides the CPU's cores among the replicas."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from berth.hardware.inventory import Cpu
from berth.planner.memory_pool import WHOLE_CPU, Seat, cpu_nodes
from berth.utils.units import pluralize

MOST_FEEDING_THREADS = 8  # for a replica that computes on a GPU


@dataclass(frozen=True)
class Cores:
    threads: int
    cpus: tuple[int, ...] = ()


def share_cores(
    cpu: Cpu, seats: Sequence[tuple[Seat, int | None]]
) -> tuple[list[Cores], list[str]]:
    """Each seat comes with the threads asked for, if any. Returns their cores, and warnings."""
    each = max(1, cpu.cores // len(seats))
    cores = [
        Cores(asked or (each if seat.fit.computes_on_host else min(each, MOST_FEEDING_THREADS)))
        for seat, asked in seats
    ]
    nodes = {device.id: cpus for device, cpus in cpu_nodes(cpu).items()}
    tenants: dict[str, list[int]] = defaultdict(list)
    for index, (seat, _) in enumerate(seats):
        if seat.on_cpu:
            tenants[seat.devices[0].id].append(index)
    if WHOLE_CPU in tenants:  # it runs everywhere, so no node belongs to anyone
        tenants = {WHOLE_CPU: sorted(index for part in tenants.values() for index in part)}

    warnings = []
    for device_id, indices in tenants.items():
        cpus = nodes.get(device_id, ())
        available = len(cpus) or cpu.cores
        asked = [seats[index][1] for index in indices]
        spare, sharers = available - sum(filter(None, asked)), asked.count(None)
        threads = [count or max(1, spare // sharers) for count in asked]
        crowded, start = sum(threads) > available, 0
        for index, count in zip(indices, threads, strict=True):
            cores[index] = Cores(count, cpus if crowded else cpus[start : start + count])
            start += count
        if crowded:
            usable = pluralize(available, "usable core")
            warnings.append(f"{sum(threads)} threads on {usable} will be slower than fewer.")
    return cores, warnings

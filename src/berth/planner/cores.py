"""Divides the CPU's cores among the replicas."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from berth.hardware.inventory import Cpu
from berth.planner.memory_pool import CPU_ID, ReplicaPlacement, numa_nodes_as_devices
from berth.planner.plan import Message
from berth.utils.units import pluralize

MAX_GPU_REPLICA_THREADS = 8  # such a replica needs the CPU only to keep its GPUs busy


@dataclass(frozen=True)
class CoreAssignment:
    """A replica's thread count, and the cores that it is pinned to, if any."""

    threads: int
    cpus: tuple[int, ...] = ()


def assign_cores(
    cpu: Cpu, replicas: Sequence[tuple[ReplicaPlacement, int | None]]
) -> tuple[list[CoreAssignment], list[Message]]:
    """Takes each replica with its --threads, and returns an assignment for each, and warnings."""
    even_share = max(1, cpu.cores // len(replicas))
    assignments = []
    on_cpu: dict[str, list[int]] = defaultdict(list)  # device id -> indices into `replicas`
    for index, (replica, requested) in enumerate(replicas):
        limit = even_share if replica.estimate.computes_on_host else MAX_GPU_REPLICA_THREADS
        assignments.append(CoreAssignment(requested or min(even_share, limit)))
        if replica.on_cpu:
            on_cpu[replica.devices[0].id].append(index)
    if CPU_ID in on_cpu:  # one replica runs on every NUMA node, so none can have a node to itself
        on_cpu = {CPU_ID: sorted(index for indices in on_cpu.values() for index in indices)}

    node_cpus = {device.id: cpus for device, cpus in numa_nodes_as_devices(cpu).items()}
    warnings = []
    for device_id, indices in on_cpu.items():
        cpus = node_cpus.get(device_id, ())
        cores = len(cpus) or cpu.cores
        requests = [replicas[index][1] for index in indices]
        spare_cores = cores - sum(filter(None, requests))
        threads = [count or max(1, spare_cores // requests.count(None)) for count in requests]
        oversubscribed, start = sum(threads) > cores, 0
        for index, count in zip(indices, threads, strict=True):
            own_cpus = cpus if oversubscribed else cpus[start : start + count]
            assignments[index] = CoreAssignment(count, own_cpus)
            start += count
        if oversubscribed:
            text = (
                f"The plan runs {sum(threads)} threads on {pluralize(cores, 'usable core')}. "
                "It would be faster with fewer --threads or --replicas."
            )
            warnings.append(Message("too_many_threads", text))
    return assignments, warnings


def explain_threads(
    cpu: Cpu, replica: ReplicaPlacement, requested: int | None
) -> Iterator[Message]:
    """Explains the thread count of a model that runs on the CPU, unless --threads gave it."""
    if requested or not replica.on_cpu:
        return
    if cpu.cores < sum(len(node.cpus) for node in cpu.nodes):
        text = (
            f"The CPU quota allows {pluralize(cpu.cores, 'thread')} in all. More would use it up "
            "early in each period, and all of them would then be paused."
        )
        yield Message("threads_within_quota", text)
    else:
        text = "Each physical core runs one thread, because hyper-threads share its vector units."
        yield Message("thread_per_core", text)
    if cpu.slow_cores:
        text = (
            f"The plan leaves out {pluralize(cpu.slow_cores, 'efficiency core')}, because every "
            "operation waits for its slowest thread. A larger --threads overrides this."
        )
        yield Message("slow_cores_unused", text)

"""A cluster's nodes, and the inventories that the planner derives from them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from berth.engines.base import EngineInstall
from berth.hardware.inventory import Inventory, Links
from berth.planner.inputs import ModelRequest
from berth.utils.units import GIB

_MEMORY_STEP_BYTES = 4 * GIB  # nodes are of one kind if their free memory is equal to within this


@dataclass(frozen=True, eq=False)
class Node:
    """A node of a Ray cluster. Its inventory has only what Ray can assign there."""

    id: str
    name: str
    inventory: Inventory
    builds: tuple[EngineInstall, ...]
    resources: Mapping[str, float]  # as Ray counts them
    accelerator_type: str | None = None
    is_head: bool = False

    def to_json(self) -> dict[str, Any]:
        hardware = self.inventory.to_json()
        hardware.pop("version", None)  # only a hardware file has one
        return {
            "id": self.id,
            "name": self.name,
            "head": self.is_head,
            "accelerator_type": self.accelerator_type,
            "resources": dict(self.resources),
            **hardware,
        }


NodeGroup = tuple[Node, ...]  # interchangeable nodes; the first is planned on behalf of all


def group_nodes(nodes: Sequence[Node], requests: Sequence[ModelRequest]) -> list[NodeGroup]:
    """Groups the nodes that have the same hardware, engines and requested custom resources.

    Each group starts with the worker that has the least free memory, and ends with the head node.
    """
    resources = sorted({name for r in requests for name in r.config.ray_options.resources})
    groups: dict[object, list[Node]] = defaultdict(list)
    for node in nodes:
        cpu, devices = node.inventory.cpu, node.inventory.devices
        key = (
            (cpu.cores, node.resources.get("CPU", 0), round(cpu.free_bytes / _MEMORY_STEP_BYTES)),
            (node.accelerator_type, *((d.backend, d.name, d.memory_bytes) for d in devices)),
            tuple((install.engine, install.backends, install.version) for install in node.builds),
            tuple(name in node.resources for name in resources),
        )
        groups[key].append(node)
    return [
        tuple(sorted(group, key=lambda node: (node.is_head, node.inventory.cpu.free_bytes)))
        for group in groups.values()
    ]


def merge_inventories(nodes: NodeGroup) -> Inventory:
    """Presents the GPUs of several nodes as one machine, whose slowest link is the network."""
    gpus = [(node, device) for node in nodes for device in node.inventory.devices]
    devices = tuple(
        replace(device, id=f"{device.backend}:{index}", links=Links(numa_node=node.id))
        for index, (node, device) in enumerate(gpus)
    )
    return replace(nodes[0].inventory, devices=devices)


def limit_inventory(inventory: Inventory, threads: int, memory_bytes: int) -> Inventory:
    """Limits a node to one replica's part of the host. Ray names no cores, so none is pinned."""
    free_bytes = min(inventory.cpu.free_bytes, memory_bytes)
    cpu = replace(inventory.cpu, cores=threads, free_bytes=free_bytes, nodes=())
    return replace(inventory, cpu=cpu, warnings=())

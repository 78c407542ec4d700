"""Counts how many replicas a cluster holds, and their threads. Ray later picks the actual nodes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from berth.hardware.inventory import Device
from berth.planner.cluster.nodes import Node
from berth.planner.cluster.options import ModelNodeOptions, NodeOption
from berth.planner.cores import MAX_GPU_REPLICA_THREADS
from berth.planner.memory_pool import add_host_reserve
from berth.utils.units import ceil_div

_MIN_CORE_USAGE = 0.75  # the fraction of the cores that counts as filling the cluster


@dataclass(frozen=True)
class ReplicaSlot:
    """The part of the cluster that is counted for one replica."""

    option: NodeOption
    threads: int
    memory_bytes: int  # host memory, on each of its nodes
    gpus: dict[Node, tuple[Device, ...]]  # for each of its nodes; a CPU replica's tuple is empty


@dataclass
class Packing:
    """The slots that each model has so far, and the resources that they use on each node."""

    slots: dict[ModelNodeOptions, list[ReplicaSlot]] = field(
        default_factory=lambda: defaultdict(list)
    )
    used: Counter[tuple[Node, str]] = field(default_factory=Counter)  # by Ray's resource names
    unplaced: ModelNodeOptions | None = None  # the first model that did not get its minimum

    def copy(self) -> "Packing":
        slots = defaultdict(list, {model: list(slots) for model, slots in self.slots.items()})
        return replace(self, slots=slots, used=self.used.copy())

    def initial_slots(self, model: ModelNodeOptions) -> list[ReplicaSlot]:
        """The slots whose replicas start at once. Any others are room for autoscaling."""
        return self.slots[model][: model.min_replicas] if model.max_replicas else self.slots[model]


def pack(models: Sequence[ModelNodeOptions]) -> Packing:
    """Packs the GPU models, largest first, and then the CPU models on the cores that are left."""
    on_cpus = [model for model in models if not model.options[0].gpu_count]
    on_gpus = [model for model in models if model.options[0].gpu_count]
    on_gpus.sort(key=lambda model: -model.options[0].gpu_count)
    packing = _Packer(Packing(), shares_cores=bool(on_cpus)).pack(on_gpus)
    return packing if packing.unplaced or not on_cpus else _pack_on_cpus(on_cpus, packing)


def _pack_on_cpus(models: Sequence[ModelNodeOptions], initial: Packing) -> Packing:
    """Gives every CPU replica the same number of threads, so that Ray can put any of them anywhere.

    The number is the largest that leaves room for every replica and, if a model has no maximum,
    leaves few cores idle.
    """
    nodes = {node for model in models for option in model.options for node in option.nodes}
    free_cores = [max(0, node.inventory.cpu.cores - initial.used[node, "CPU"]) for node in nodes]
    should_fill = any(model.max_replicas is None for model in models)
    best, best_score = None, -1
    # The last attempt goes by Ray's count of CPUs, which includes hyperthreads.
    for threads in [*range(max(free_cores), 0, -1), None]:
        packer = _Packer(initial.copy(), threads or 1, physical_cores_only=threads is not None)
        if (packing := packer.pack(models)).unplaced:
            continue
        is_complete = all(len(packing.slots[m]) >= (m.max_replicas or 0) for m in models)
        used_cores = sum(slot.threads for model in models for slot in packing.slots[model])
        if is_complete and (not should_fill or used_cores >= _MIN_CORE_USAGE * sum(free_cores)):
            return packing
        # If no size reaches max_replicas, the largest size wins, because the cluster may grow.
        if (score := used_cores if is_complete else 0) > best_score:
            best, best_score = packing, score
    return best or packing


@dataclass
class _Packer:
    """Adds slots to a packing, each on the first nodes that have room.

    Attributes:
        cpu_threads: The threads of each CPU replica that has no --threads.
        physical_cores_only: Whether to leave out the hyperthreads in Ray's count of CPUs.
        shares_cores: Whether GPU replicas leave half of the cores to the CPU models.
        full_nodes: How many of an option's first nodes are full. Skipping them keeps the packing
            time linear in the number of nodes.
    """

    packing: Packing
    cpu_threads: int = 1
    physical_cores_only: bool = False
    shares_cores: bool = False
    full_nodes: Counter[NodeOption] = field(default_factory=Counter)

    def pack(self, models: Sequence[ModelNodeOptions]) -> Packing:
        """Gives each model its minimum, then up to its maximum, then shares out what is left."""
        slots = self.packing.slots
        for model in models:
            if not all(self._add_slot(model) for _ in range(model.min_replicas)):
                return replace(self.packing, unplaced=model)
        for has_maximum in (True, False):
            growing = [model for model in models if bool(model.max_replicas) == has_maximum]
            while growing:
                model = min(growing, key=self._count_devices)
                if len(slots[model]) == model.max_replicas or not self._add_slot(model):
                    growing.remove(model)
        return self.packing

    def _count_devices(self, model: ModelNodeOptions) -> int:
        slots = self.packing.slots[model]
        return len(slots) * (slots[0].option.gpu_count or 1)

    def _add_slot(self, model: ModelNodeOptions) -> bool:
        options, slots = model.options, self.packing.slots[model]
        if model.request.config.max_replicas and options[0].gpu_count:
            # Each option becomes a Ray deployment that scales by its own load, so an empty one
            # would stay empty. An autoscaled model therefore keeps to a single option.
            largest = max(options, key=lambda o: len(o.nodes) * o.gpus_per_node // o.gpu_count)
            options = (slots[0].option,) if slots else (largest, *options)
        for option in options:
            if slot := self._reserve(model, option):
                slots.append(slot)
                return True
        return False

    def _reserve(self, model: ModelNodeOptions, option: NodeOption) -> ReplicaSlot | None:
        """Sizes one replica's part of a node, and reserves it on the first nodes that have room."""
        config, sample, used = model.request.config, option.nodes[0], self.packing.used
        ray_cpus = int(sample.resources.get("CPU", 0))
        if gpus := ceil_div(option.gpu_count, option.node_count):  # on each node
            cores = sample.inventory.cpu.cores * gpus // option.gpus_per_node
            cores = min(cores // 2 if self.shares_cores else cores, MAX_GPU_REPLICA_THREADS)
            threads = config.threads or max(1, cores) * option.node_count
            cpus = min(ceil_div(threads, option.node_count), ray_cpus)
            fraction = gpus / option.gpus_per_node
        else:
            cpus = threads = config.threads or self.cpu_threads
            fraction = cpus / max(ray_cpus, 1)
        min_bytes = add_host_reserve(option.replica.host_bytes)
        needs = {"CPU": cpus, "GPU": gpus, **config.ray_options.resources, "memory": min_bytes}
        nodes = self._find_nodes(option, needs)
        if len(nodes) < option.node_count:
            return None

        devices, gpus_left = {}, option.gpu_count
        for node in nodes:
            start = used[node, "GPU"]
            devices[node] = node.inventory.devices[start : start + min(gpus, gpus_left)]
            gpus_left -= gpus
            used.update({(node, name): amount for name, amount in needs.items()})
        memory_bytes = max(min_bytes, int(min(fraction, 1) * sample.inventory.cpu.free_bytes))
        return ReplicaSlot(option, threads, memory_bytes, devices)

    def _find_nodes(self, option: NodeOption, needs: dict[str, float]) -> list[Node]:
        """Returns up to `option.node_count` nodes that still have the resources in `needs`."""

        def has_room(node: Node) -> bool:
            cpu, used = node.inventory.cpu, self.packing.used
            total = {**node.resources, "GPU": option.gpus_per_node, "memory": cpu.free_bytes}
            if self.physical_cores_only:
                total["CPU"] = min(total.get("CPU", 0), cpu.cores)
            return all(used[node, name] + n <= total.get(name, 0) for name, n in needs.items())

        nodes, full = option.nodes, self.full_nodes
        while full[option] < len(nodes) and not has_room(nodes[full[option]]):
            full[option] += 1
        return list(islice(filter(has_room, nodes[full[option] :]), option.node_count))

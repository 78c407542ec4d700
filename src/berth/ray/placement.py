"""From what a cluster's nodes report to a plan, and from that plan to one replica's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.precedence import ConfigSource, Priority, Setting
from berth.config.ray_options import ACCELERATOR_PREFIX
from berth.config.serve_config import ServeConfig
from berth.controller.prepare import PreparedPlan, machine_for, place_with, resolve_checkpoint
from berth.errors import InputError
from berth.hardware.catalog import make_declared_devices
from berth.hardware.inventory import Device, Inventory
from berth.planner.cluster.nodes import Node
from berth.planner.cluster.planning import limit_inventory, make_cluster_plan
from berth.planner.inputs import EngineInstall, ModelRequest
from berth.planner.plan import Plan, ReplicaPlan
from berth.planner.planning import make_plan
from berth.utils.units import pluralize

_RAY_BACKENDS = ("cuda", "rocm", "xpu", "metal")  # Ray manages one make of GPU on a node
_CHOICES = ("device", "exclude_device", "spread", "min_replicas", "max_replicas")


@dataclass(frozen=True)
class NodeReport:
    """What a node says of itself."""

    inventory: Inventory
    builds: tuple[EngineInstall, ...]
    sources: Mapping[str, Checkpoint | str]  # by model name; or why it cannot be opened there


@dataclass(frozen=True)
class RayNode:
    """A node, as Ray lists it."""

    id: str
    name: str
    resources: Mapping[str, float]
    is_head: bool

    @property
    def accelerator_type(self) -> str | None:
        types = (name for name in self.resources if name.startswith(ACCELERATOR_PREFIX))
        return next((name.removeprefix(ACCELERATOR_PREFIX) for name in types), None)


def build_node(member: RayNode, findings: NodeReport) -> Node:
    """Ray hands out whole cards and picks which, so each counts as free and as the smallest."""
    inventory, resources, label = findings.inventory, member.resources, member.accelerator_type
    count, cards = int(resources.get("GPU", 0)), _managed(inventory.devices)
    warnings = [f"{member.name}: {warning}" for warning in inventory.warnings]
    if len(cards) < count:
        cards = make_declared_devices(label, [str(number) for number in range(count)])
        warnings.append(
            f"{member.name} declares {pluralize(count, 'GPU')} that Berth cannot find, and each is "
            f"taken to be {cards[0].name} with {cards[0].memory_bytes / 2**30:.0f} GiB."
        )
    least = min(cards, key=lambda card: card.memory_bytes, default=None)
    devices = [
        replace(
            card,
            name=least.name,
            memory_bytes=least.memory_bytes,
            free_bytes=least.memory_bytes,
            other_names=(*card.other_names, *filter(None, [label])),
        )
        for card in cards[:count]
        if least
    ]
    cpu = inventory.cpu
    cpu = replace(
        cpu,
        cores=max(1, min(cpu.cores, int(resources.get("CPU", 0)))),
        free_bytes=min(cpu.memory_bytes, int(resources.get("memory", cpu.free_bytes))),
        nodes=(),
    )
    inventory = Inventory(cpu, tuple(devices), warnings=tuple(warnings))
    return Node(
        member.id, member.name, inventory, findings.builds, resources, label, member.is_head
    )


def _managed(devices: Sequence[Device]) -> list[Device]:
    by_backend = ([d for d in devices if d.backend == backend] for backend in _RAY_BACKENDS)
    cards = next(filter(None, by_backend), [])
    return [card for card in cards if not card.integrated] or cards


def place_on_cluster(
    order: ServeConfig, reports: Sequence[tuple[RayNode, NodeReport]]
) -> PreparedPlan:
    nodes = [build_node(member, findings) for member, findings in reports]
    working = [(m, f) for m, f in reports if m.resources.get("CPU") or m.resources.get("GPU")]
    sources = []
    for recipe in order.recipes:
        name = recipe.names[0]
        found = [(member, findings.sources[name]) for member, findings in working or reports]
        if lacking := [(member, why) for member, why in found if isinstance(why, str)]:
            more = f" and {len(lacking) - 1} more" if lacking[1:] else ""
            raise InputError(
                f"Node {lacking[0][0].name}{more} cannot open {name}: {lacking[0][1]}\n"
                "Each node needs the model: at the same path, in its cache, or from the hub."
            )
        sources += [source for _, source in found[:1] if isinstance(source, Checkpoint)]
    builds = [build for node in nodes for build in node.builds]

    def plan(wanted: Sequence[ModelRequest]) -> Plan:
        if order.server.max_loaded or any(
            r.config.on_demand or r.config.idle_seconds for r in wanted
        ):
            raise InputError(
                "On Ray, models do not take turns. In place of --on-demand, --idle-seconds or "
                "--max-loaded, give --min-replicas 0 and --max-replicas."
            )
        return make_cluster_plan(wanted, nodes)

    return place_with(order, sources, builds, plan)


def config_for_replica(order: ServeConfig, index: int, planned: ReplicaPlan) -> ServeConfig:
    """The order for one replica of one model, with all that the cluster's plan has settled."""
    assert planned.placement_group
    pins = {
        "engine": planned.device_backend.install.engine,
        "device": ("cpu",) if planned.device_backend.backend == "cpu" else ("gpu",),
        "backend": planned.device_backend.backend,
        "replicas": 1,
        "concurrency": planned.placement_group.contexts,
        "tensor_parallel": planned.parallel.tensor,
        "pipeline_parallel": planned.parallel.pipeline,
        "context": planned.context,
        "threads": planned.threads,
    }
    recipe = order.recipes[index]
    layers = [
        replace(layer, settings={k: s for k, s in layer.settings.items() if k not in _CHOICES})
        for layer in recipe.config_sources
    ]
    pinned = ConfigSource(
        Priority.COMMAND_LINE, {k: Setting(v, "the plan") for k, v in pins.items()}
    )
    return replace(order, recipes=(replace(recipe, config_sources=(*layers, pinned)),))


def place_replica(order: ServeConfig, planned: ReplicaPlan, gpu_ids: Sequence[str]) -> PreparedPlan:
    """On the node that Ray chose, under the masks that it set. `order` is a `replica_order`."""
    assert planned.placement_group
    sources = [resolve_checkpoint(order.recipes[0])]
    inventory, builds = machine_for(order, sources, lenient=True)
    cards = _managed(inventory.devices) if gpu_ids else []
    if planned.spans_nodes:  # its workers get their cards from Ray themselves
        cards = [
            replace(device, id=f"{device.backend}:{rank}")
            for rank, device in enumerate(planned.devices)
        ]
    elif len(cards) != len(gpu_ids):
        cards = [
            replace(device, id=f"{device.backend}:{_number(given, rank)}", mask_entry=given)
            for rank, (device, given) in enumerate(zip(planned.devices, gpu_ids, strict=True))
        ]
    inventory = replace(inventory, devices=tuple(cards), hidden=())
    inventory = limit_inventory(inventory, planned.threads, planned.placement_group.memory_bytes)
    claim = planned.placement_group

    def plan(wanted: Sequence[ModelRequest]) -> Plan:
        own = make_plan(wanted, inventory, builds)
        replicas = tuple(
            replace(replica, placement_group=claim) for replica in own.models[0].replicas
        )
        return replace(own, models=(replace(own.models[0], replicas=replicas),))

    return place_with(order, sources, builds, plan, is_here=True)


def _number(gpu_id: str, rank: int) -> int:
    """Ray's id is a UUID where its own mask was made of those."""
    return int(gpu_id) if gpu_id.isdecimal() else rank

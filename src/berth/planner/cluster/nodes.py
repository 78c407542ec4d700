"""The ways in which one replica of a model could sit on a cluster's nodes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from berth.errors import InputError
from berth.hardware.inventory import Inventory, Links
from berth.planner.allocation import seat_least
from berth.planner.candidates import Job
from berth.planner.explain.refusal import refusal
from berth.planner.inputs import EngineInstall, Machine, ModelRequest
from berth.planner.memory_pool import Seat
from berth.utils.units import GIB, ceil_div, pluralize

_MOST_NODES = 16  # under one replica
_MOST_REFUSALS = 3


@dataclass(frozen=True, eq=False)
class Node:
    """With only what Ray could hand out there."""

    id: str
    name: str
    inventory: Inventory
    builds: tuple[EngineInstall, ...]
    resources: Mapping[str, float]  # as Ray counts them
    accelerator_type: str | None = None
    is_head: bool = False

    def to_json(self) -> dict[str, Any]:
        about = {"id": self.id, "name": self.name, "head": self.is_head}
        kind = {"accelerator_type": self.accelerator_type, "resources": dict(self.resources)}
        return about | kind | self.inventory.to_json()


@dataclass(frozen=True, eq=False)
class Offer:
    nodes: tuple[Node, ...]  # that are alike
    job: Job
    seat: Seat
    span: int = 1  # nodes under one replica

    @property
    def gpus(self) -> int:
        return 0 if self.seat.on_cpu else len(self.seat.devices)


@dataclass(frozen=True)
class Offers:
    offers: tuple[Offer, ...]  # the best first; all on GPUs or all on CPUs
    passed_over: Mapping[Node, str]  # why it cannot run there
    warnings: tuple[str, ...]


def like_nodes(nodes: Sequence[Node], requests: Sequence[ModelRequest]) -> list[tuple[Node, ...]]:
    """In each group the one with the least memory comes first, and stands for the rest."""
    wanted = sorted({name for request in requests for name in request.config.ray_options.resources})
    kinds: dict[object, list[Node]] = defaultdict(list)
    for node in nodes:
        cpu, devices = node.inventory.cpu, node.inventory.devices
        key = (
            (cpu.cores, node.resources.get("CPU", 0), round(cpu.free_bytes / GIB / 4)),
            (node.accelerator_type, *((d.backend, d.name, d.memory_bytes) for d in devices)),
            tuple((build.engine, build.backends, build.version) for build in node.builds),
            tuple(name in node.resources for name in wanted),
        )
        kinds[key].append(node)
    return [
        tuple(sorted(kind, key=lambda n: (n.is_head, n.inventory.cpu.free_bytes)))
        for kind in kinds.values()
    ]


def names(nodes: Sequence[Node]) -> str:
    return nodes[0].name + (
        f" and {pluralize(len(nodes) - 1, 'node')} like it" if nodes[1:] else ""
    )


def joined(nodes: Sequence[Node]) -> Inventory:
    """Like nodes as one machine, whose slowest link is the network."""
    cards = [(node, device) for node in nodes for device in node.inventory.devices]
    devices = tuple(
        replace(device, id=f"{device.backend}:{number}", links=Links(numa_node=node.id))
        for number, (node, device) in enumerate(cards)
    )
    return replace(nodes[0].inventory, devices=devices)


def find_offers(request: ModelRequest, kinds: Sequence[tuple[Node, ...]]) -> Offers:
    """`request` is for one replica. Raises InputError if no node can run it."""
    jobs: dict[tuple[Node, ...], Job] = {}
    why_not: dict[tuple[Node, ...], str] = {}
    for kind in kinds:
        try:
            jobs[kind] = _job(request, kind[0])
        except InputError as error:
            why_not[kind] = str(error)
    # As on one machine, a CPU stands in only where no accelerator can be used.
    on_gpus = {kind: job for kind, job in jobs.items() if job.kinds}
    for job in on_gpus.values():
        job.tiers = [tier for tier in job.tiers if tier[0].backend != "cpu"]
    offers = []
    for kind, job in (on_gpus or jobs).items():
        if not (seating := seat_least([job], kind[0].inventory)).unseated:
            offers.append(Offer(kind, job, seating.bookings[0].seats[0]))
    if not offers:
        offers = [offer for kind, job in on_gpus.items() for offer in _across(request, kind, job)]
    if not offers:
        raise _refusal(request, on_gpus or jobs, why_not, kinds)

    # A model has one engine and one context, wherever a request lands.
    best = max(offers, key=lambda offer: (offer.job.engine == "vllm", offer.seat.demand.context))
    context = best.seat.demand.context
    offers = [
        o for o in offers if (o.job.engine, o.seat.demand.context) == (best.job.engine, context)
    ]
    offers.sort(
        key=lambda o: (o.span, o.gpus, len(o.nodes[0].inventory.devices), o.nodes[0].is_head)
    )
    passed_over = {
        node: why_not.get(kind, f"It cannot hold {context:,} tokens on the same engine.")
        for kind in kinds
        if all(offer.nodes is not kind for offer in offers)
        for node in kind
    }
    warnings = [warning for job in (on_gpus or jobs).values() for warning in job.warnings]
    return Offers(tuple(offers), passed_over, tuple(warnings))


def _job(request: ModelRequest, node: Node) -> Job:
    if lacking := [
        name for name in request.config.ray_options.resources if name not in node.resources
    ]:
        raise InputError(f"It does not have the resource {lacking[0]!r}.")
    job = Job(request, node.inventory, node.builds)
    if 0 < len(job.kinds) < len(node.inventory.devices):
        raise InputError(
            "On a cluster Ray picks the GPUs within a node, so --device and --exclude-device can "
            "name only kinds of card. To keep a card from Ray, start that node under "
            "CUDA_VISIBLE_DEVICES."
        )
    return job


def _across(request: ModelRequest, kind: tuple[Node, ...], job: Job) -> Iterator[Offer]:
    """On the fewest nodes. The network is slow, so a stage on each is tried first."""
    runtime, each = job.runtime, len(kind[0].inventory.devices)
    if job.engine != "vllm" or runtime.ray_options.single_node:
        return
    for span in range(2, min(len(kind), _MOST_NODES) + 1):
        inventory = joined(kind[:span])
        is_free = not runtime.tensor_parallel and not runtime.pipeline_parallel
        staged = replace(runtime, tensor_parallel=each, pipeline_parallel=span)
        for attempt in [staged, runtime] if is_free else [runtime]:
            try:
                wide = Job(replace(request, config=attempt), inventory, kind[0].builds)
            except InputError:  # the model does not divide that way
                continue
            if not (seating := seat_least([wide], inventory)).unseated:
                seat = seating.bookings[0].seats[0]
                yield Offer(kind, wide, seat, ceil_div(len(seat.devices), each))
                return


def _refusal(
    request: ModelRequest,
    jobs: Mapping[tuple[Node, ...], Job],
    why_not: Mapping[tuple[Node, ...], str],
    kinds: Sequence[tuple[Node, ...]],
) -> InputError:
    lines = [f"{request.name} fits no node of this cluster."]
    by_promise = sorted(kinds, key=lambda k: (k not in jobs, -len(k[0].inventory.devices)))
    said = set()
    for kind in by_promise[:_MOST_REFUSALS]:
        node, why = kind[0], why_not.get(kind, "")
        if kind in jobs:
            seating = seat_least([jobs[kind]], node.inventory)
            why = str(refusal(seating, [request], node.inventory, node.builds))
        if why and why not in said:
            said.add(why)
            lines.append(f"On {names(kind)}: {why}")
    return InputError("\n".join(lines))


def limit_inventory(inventory: Inventory, threads: int, memory_bytes: int) -> Inventory:
    """A node as one replica may use it. Ray names no cores, so none is pinned."""
    free_bytes = min(inventory.cpu.free_bytes, memory_bytes)
    cpu = replace(inventory.cpu, cores=threads, free_bytes=free_bytes, nodes=())
    return replace(inventory, cpu=cpu, warnings=())


def node_as_machine(node: Node, adapters: Mapping[Any, Any]) -> Machine:
    return Machine(node.inventory, node.builds, adapters)

"""The planner on a cluster: each kind of node is planned as a machine, and its replicas counted."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from berth.config.ray_options import ACCELERATOR_PREFIX
from berth.errors import InputError
from berth.hardware.inventory import Device
from berth.planner.cluster.nodes import (
    Node,
    Offer,
    find_offers,
    joined,
    like_nodes,
    limit_inventory,
    names,
)
from berth.planner.cluster.packing import Packing, Spot, Want, pack
from berth.planner.explain.reasons import as_asked
from berth.planner.inputs import ModelRequest
from berth.planner.memory_pool import host_bytes_for
from berth.planner.plan import ModelPlan, PlacementGroupSpec, Plan, ReplicaPlan
from berth.planner.planning import make_plan
from berth.utils.units import ceil_div, pluralize

__all__ = ["limit_inventory", "make_cluster_plan"]

_HINT = 0.001  # of a node's accelerator type, as Ray itself asks for one


def make_cluster_plan(
    requests: Sequence[ModelRequest], nodes: Sequence[Node], adapters: object = None
) -> Plan:
    """Raises InputError if they do not all fit."""
    usable = [node for node in nodes if node.resources.get("CPU", 0) >= 1 or node.inventory.devices]
    if not usable:
        raise InputError("The cluster has no free CPU or GPU. Add a node, or stop what holds them.")
    kinds = like_nodes(usable, requests)
    contexts = [ceil_div(r.config.concurrency or 1, r.config.replicas or 2**30) for r in requests]
    while True:
        wants = [
            Want(request, find_offers(_for_one(request, count), kinds))
            for request, count in zip(requests, contexts, strict=True)
        ]
        packing = pack(wants)
        if packing.unplaced:
            raise _too_small(packing, usable)
        # Fewer replicas than --concurrency counted on must each hold more.
        needed = [
            ceil_div(want.request.config.concurrency or 1, len(_started(want, packing)))
            for want in wants
        ]
        if all(more <= count for more, count in zip(needed, contexts, strict=True)):
            break
        contexts = list(map(max, needed, contexts))

    models, warnings = [], [warning for node in nodes for warning in node.inventory.warnings]
    for want, count in zip(wants, contexts, strict=True):
        model, cautions = _model(want, count, packing, usable)
        models.append(model)
        warnings += [*want.found.warnings, *cautions]
    head = next((node for node in nodes if node.is_head), nodes[0])
    unused = dict(_unused(wants, packing, usable))
    return Plan(head.inventory, tuple(models), unused, tuple(dict.fromkeys(warnings)))


def _for_one(request: ModelRequest, contexts: int) -> ModelRequest:
    runtime = replace(request.config, replicas=1, min_replicas=None, max_replicas=None)
    return replace(request, config=replace(runtime, concurrency=contexts if contexts > 1 else None))


def _started(want: Want, packing: Packing) -> list[Spot]:
    """Without those that are only room to grow into."""
    return packing.spots[want][: want.least if want.most else None]


def _model(
    want: Want, contexts: int, packing: Packing, nodes: Sequence[Node]
) -> tuple[ModelPlan, list[str]]:
    spots, runtime = _started(want, packing), want.request.config
    firsts = {spot.offer: spot for spot in reversed(spots)}
    plans = {offer: _plan_one(want, contexts, spot) for offer, spot in firsts.items()}
    # On CPUs one deployment serves every kind of node, so the tightest kind's claim is used.
    tightest = max(firsts.values(), key=lambda spot: (_memory_binds(spot), -spot.memory_bytes))
    claims = {
        offer: _claim(want, contexts, spot if offer.gpus else tightest, nodes)
        for offer, spot in firsts.items()
    }
    replicas = [
        _on(spot, plans[spot.offer].models[0].replicas[0], claims[spot.offer]) for spot in spots
    ]
    first = plans[spots[0].offer].models[0]
    reasons = [reason for reason in first.reasons if reason != as_asked(1)]
    reasons += _reasons(want, packing, replicas)
    warnings = [warning for plan in plans.values() for warning in plan.warnings]
    scaling = None
    if most := runtime.max_replicas:
        scaling = 1 if runtime.min_replicas is None else runtime.min_replicas, most
        if (room := len(packing.spots[want])) < most:
            warnings.append(
                f"The cluster holds {room} of {first.name}'s {most} replicas at most, until it "
                "gains nodes."
            )
    model = replace(first, replicas=tuple(replicas), reasons=tuple(reasons), alternatives=())
    return replace(model, replica_bounds=scaling), warnings


def _plan_one(want: Want, contexts: int, spot: Spot) -> Plan:
    offer, node = spot.offer, spot.offer.nodes[0]
    inventory = joined(offer.nodes[: offer.span]) if offer.span > 1 else node.inventory
    inventory = replace(inventory, devices=offer.seat.devices if offer.gpus else ())
    request, demand = _for_one(want.request, contexts), offer.seat.demand
    runtime = replace(request.config, threads=spot.threads, excluded=(), devices=())
    if offer.span > 1:
        split = demand.parallel
        runtime = replace(runtime, tensor_parallel=split.tensor, pipeline_parallel=split.pipeline)
    if demand.context < request.shape.context:
        runtime = replace(runtime, context=demand.context)
    inventory = limit_inventory(inventory, spot.threads, spot.memory_bytes)
    return make_plan([replace(request, config=runtime)], inventory, node.builds)


def _memory_binds(spot: Spot) -> bool:
    """Where counting CPUs or GPUs alone would let Ray put too many on one node."""
    return spot.memory_bytes == host_bytes_for(spot.offer.seat.host_bytes)


def _claim(want: Want, contexts: int, spot: Spot, nodes: Sequence[Node]) -> PlacementGroupSpec:
    offer, node = spot.offer, spot.offer.nodes[0]
    label = node.accelerator_type if offer.gpus else None
    hint = {f"{ACCELERATOR_PREFIX}{label}": _HINT} if label else {}
    cpus = min(ceil_div(spot.threads, offer.span), int(node.resources.get("CPU", 0)))
    first: dict[str, float] = {"CPU": cpus} if cpus else {}
    if offer.gpus:
        first |= {"GPU": 1 if offer.span > 1 else offer.gpus, **hint}
    if _memory_binds(spot):
        first["memory"] = spot.memory_bytes
    # vLLM's Ray executor refuses a bundle of several GPUs.
    rest = [{"GPU": 1.0, **hint}] * (offer.gpus - 1) if offer.span > 1 else []
    bundles = ({**first, **want.request.config.ray_options.resources}, *rest)

    def could_be_chosen(other: Node) -> bool:
        has_type = label in (None, other.accelerator_type)
        return not offer.gpus or (has_type and bool(other.inventory.devices))

    suited = {n for o in want.found.offers if _same_shape(o, offer) for n in o.nodes}
    shunned = tuple(n.id for n in nodes if n not in suited and could_be_chosen(n))
    return PlacementGroupSpec(bundles, shunned, spot.memory_bytes, contexts)


def _same_shape(one: Offer, other: Offer) -> bool:
    return (one.seat.demand.parallel, one.seat.route.backend, one.span) == (
        other.seat.demand.parallel,
        other.seat.route.backend,
        other.span,
    )


def _on(spot: Spot, replica: ReplicaPlan, claim: PlacementGroupSpec) -> ReplicaPlan:
    """As if Ray chose the nodes and cards that were counted."""
    devices: list[Device] = [
        replace(device, node=node.name)
        for node, cards in spot.cards
        for device in cards or replica.devices
    ]
    return replace(replica, devices=tuple(devices), placement_group=claim)


def _reasons(want: Want, packing: Packing, replicas: Sequence[ReplicaPlan]) -> Iterator[str]:
    runtime, spot = want.request.config, packing.spots[want][0]
    if runtime.max_replicas:
        room = len(packing.spots[want])
        yield f"Ray adds and removes replicas with the load. There is room for {room}."
    elif runtime.replicas:
        yield as_asked(runtime.replicas)
    else:
        yield f"It has {pluralize(len(replicas), 'replica')}, as many as fit."
    if spot.offer.span > 1:
        yield (
            f"No one node holds it, so a replica spans {spot.offer.span}, under vLLM's Ray "
            "executor, which takes a bundle for each GPU."
        )
    if not spot.offer.gpus and not runtime.threads:
        yield (
            f"Each replica has {pluralize(spot.threads, 'thread')}. One size lets Ray move any of "
            "them to any node; --threads sets another."
        )
    yield "Ray chooses the nodes and GPUs, and each replica is sized again where it lands."


def _unused(
    wants: Sequence[Want], packing: Packing, nodes: Sequence[Node]
) -> Iterator[tuple[str, str]]:
    started = [spot for want in wants for spot in _started(want, packing)]
    used = {(node, d.id) for spot in started for node, cards in spot.cards for d in cards}
    busy = {node for spot in started for node, _ in spot.cards}
    for node in nodes:
        whys = [want.found.passed_over.get(node) for want in wants]
        why = "no more replicas were asked for, or fit"
        if all(whys):
            why = "no model here runs on it"
        if node not in busy and not node.inventory.devices:
            yield f"{node.name}/cpu", why
        for device in node.inventory.devices:
            if (node, device.id) not in used:
                yield f"{node.name}/{device.id}", why


def _too_small(packing: Packing, nodes: Sequence[Node]) -> InputError:
    want = packing.unplaced
    assert want
    offer, placed = want.found.offers[0], len(packing.spots[want])
    each = pluralize(want.request.config.threads or 1, "CPU")
    each = pluralize(offer.gpus, "GPU") + f" and {each}" if offer.gpus else each
    cpus = int(sum(node.resources.get("CPU", 0) for node in nodes))
    gpus = sum(len(node.inventory.devices) for node in nodes)
    others = any(spots for other, spots in packing.spots.items() if other is not want)
    lines = [
        f"The cluster is too small: it has room for {placed} of {want.request.name}'s "
        f"{pluralize(want.least, 'replica')}{' beside the other models' * others}. Each takes at "
        f"least {each} on one node, and {pluralize(len(nodes), 'node')} can give "
        f"{pluralize(cpus, 'CPU')} and {pluralize(gpus, 'GPU')}. Add a node, or ask for fewer "
        "replicas or threads."
    ]
    if passed_over := list(want.found.passed_over)[:1]:
        lines.append(f"Not on {names(passed_over)}: {want.found.passed_over[passed_over[0]]}")
    return InputError("\n".join(lines))

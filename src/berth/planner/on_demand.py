"""Models that take turns: each is planned in the room that the others leave at the time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from berth.errors import InputError
from berth.hardware.inventory import Inventory
from berth.planner.allocation import seat_off_the_cpu_if_possible
from berth.planner.candidates import Job
from berth.planner.inputs import EngineInstall, Machine, ModelRequest
from berth.planner.memory_pool import WHOLE_CPU, Pool, host_bytes_for
from berth.planner.plan import ModelPlan, Plan
from berth.planner.planning import make_plan
from berth.utils.units import format_size, pluralize


def plan_with_swapping(
    requests: Sequence[ModelRequest],
    inventory: Inventory,
    builds: Sequence[EngineInstall],
    max_loaded: int | None,
) -> Plan:
    """Those that load on demand are shown as they would be beside the pinned ones alone."""
    pinned = {request.name for request in requests if request.config.pinned}
    steady = [r for r in requests if r.name in pinned or not r.config.on_demand]
    if max_loaded and len(pinned) + (len(pinned) < len(requests)) > max_loaded:
        raise InputError(
            f"--max-loaded {max_loaded} is too few, with {pluralize(len(pinned), 'model')} pinned."
        )
    warnings = []
    if max_loaded and len(steady) > max_loaded:
        steady = [request for request in steady if request.name in pinned]
    elif _may_give_way(steady) and not fits(steady, inventory, builds):
        steady = [request for request in steady if request.name in pinned]
        warnings.append(
            "These models do not all fit at once, so they take turns: each loads at its first "
            "request. `pinned: true` keeps one loaded."
        )
    if len(steady) == len(requests):
        return make_plan(requests, inventory, builds)

    plans = [make_plan(list(map(with_headroom, steady)), inventory, builds)] if steady else []
    models = {model.name: model for plan in plans for model in plan.models}
    room = subtract_plans(inventory, [models[name] for name in pinned])
    for request in requests:
        if request.name not in models:
            plans.append(plan_on_demand(request, room, builds, pinned=bool(pinned)))
            models[request.name] = _waiting(plans[-1].models[0])
    unused = {d: why for d, why in plans[0].unused.items() if all(d in p.unused for p in plans)}
    warnings += [warning for plan in plans for warning in plan.warnings]
    in_order = tuple(models[request.name] for request in requests)
    return Plan(inventory, in_order, unused, tuple(dict.fromkeys(warnings)))


def plan_on_demand(
    request: ModelRequest,
    room: Machine | Inventory,
    builds: Sequence[EngineInstall] = (),
    *,
    pinned: bool = False,
    beside_pinned: bool = False,
) -> Plan:
    try:
        return make_plan([with_headroom(request)], room, builds)
    except InputError as error:
        if pinned or beside_pinned:
            raise InputError(
                f"{error}\nThat is in the room that the pinned models leave."
            ) from None
        raise


def _may_give_way(requests: Sequence[ModelRequest]) -> bool:
    unpinned = [request for request in requests if not request.config.pinned]
    return len(requests) > 1 and bool(unpinned) and all(r.config.from_model_list for r in unpinned)


def fits(
    requests: Sequence[ModelRequest], inventory: Inventory, builds: Sequence[EngineInstall]
) -> bool:
    """Much quicker than a refusal, which looks for remedies."""
    jobs = [Job(request, inventory, builds) for request in requests]
    return not seat_off_the_cpu_if_possible(jobs, inventory).unseated


def with_headroom(request: ModelRequest) -> ModelRequest:
    return replace(request, config=replace(request.config, leave_headroom=True))


def _waiting(model: ModelPlan) -> ModelPlan:
    taken = sum(share.total_bytes for replica in model.replicas for share in replica.device_memory)
    reason = f"It loads on demand, wherever there is room for its {format_size(taken)} then."
    return replace(model, on_demand=True, reasons=(reason, *model.reasons))


def subtract_plans(inventory: Inventory, models: Sequence[ModelPlan]) -> Inventory:
    """What is left when these have taken all that their plans give them."""
    taken: Counter[str] = Counter()
    host_bytes = 0
    for replica in (replica for model in models for replica in model.replicas):
        host_bytes += replica.host_bytes
        for device, share in zip(replica.devices, replica.device_memory, strict=True):
            taken[device.id] += share.total_bytes
            host_bytes += share.total_bytes * device.shared_memory
    if not models:
        return inventory
    cpu = inventory.cpu
    nodes = []
    for node in cpu.nodes:
        used_bytes = taken[f"cpu:{node.id}"] + taken[WHOLE_CPU] // len(cpu.nodes)
        nodes.append(replace(node, free_bytes=max(0, node.free_bytes - used_bytes)))
    free_bytes = host_bytes_for(max(0, Pool(inventory).host_bytes - host_bytes))
    devices = (replace(d, free_bytes=max(0, d.free_bytes - taken[d.id])) for d in inventory.devices)
    return replace(
        inventory, cpu=replace(cpu, free_bytes=free_bytes, nodes=(*nodes,)), devices=(*devices,)
    )


def is_as_good(model: ModelPlan, wanted: ModelPlan) -> bool:
    """So that a model is not squeezed in with a shorter context, or onto a slower device."""

    def kinds(plan: ModelPlan) -> set[tuple[str, bool]]:
        return {(d.backend, d.integrated) for replica in plan.replicas for d in replica.devices}

    def widest(plan: ModelPlan) -> int:
        return max(replica.parallel.size for replica in plan.replicas)

    return (
        model.engine == wanted.engine
        and model.context >= wanted.context
        and kinds(model) <= kinds(wanted)
        and widest(model) <= widest(wanted)
    )

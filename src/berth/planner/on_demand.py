"""Plans models that are swapped in and out, each in the memory that the others leave."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from berth.errors import InputError
from berth.hardware.inventory import Inventory
from berth.planner.engine_choice import choose_engine_again
from berth.planner.inputs import Machine, ModelRequest
from berth.planner.memory_pool import CPU_ID, add_host_reserve, subtract_host_reserve
from berth.planner.plan import Message, ModelPlan, Plan
from berth.planner.planning import fits, make_plan
from berth.utils.units import format_size, pluralize

_SWAPPING_WARNING = Message(
    "models_swapped",
    "These models do not all fit at once, so they are swapped in and out: each one loads when a "
    "request needs it. Set `pinned: true` to keep a model loaded.",
)


def plan_with_swapping(
    requests: Sequence[ModelRequest], machine: Machine, max_loaded: int | None
) -> Plan:
    """Plans the models that load at the start together, and each other model on its own.

    A model that loads on demand is shown as it would run beside only the pinned models.
    """
    pinned = [request for request in requests if request.config.pinned]
    if max_loaded and min(len(pinned) + 1, len(requests)) > max_loaded:
        raise InputError(
            f"--max-loaded {max_loaded} is too low to serve every model with "
            f"{pluralize(len(pinned), 'model')} pinned. Raise it, or pin fewer models.",
            code="max_loaded_too_low",
        )
    resident = [r for r in requests if r.config.pinned or not r.config.on_demand]
    warnings: list[str] = []
    if max_loaded and len(resident) > max_loaded:
        resident = pinned
    elif _may_be_swapped(resident) and not fits(resident, machine):
        resident = pinned
        warnings.append(_SWAPPING_WARNING)
    if len(resident) == len(requests):
        return make_plan(requests, machine)

    plans = [make_plan([with_headroom(r) for r in resident], machine)] if resident else []
    models = {model.name: model for plan in plans for model in plan.models}
    inventory = subtract_plans(machine.inventory, [models[request.name] for request in pinned])
    remainder = replace(machine, inventory=inventory)
    for request in requests:
        if request.name not in models:
            request = choose_engine_again(request, remainder)
            plans.append(plan_on_demand(request, remainder, beside_pinned=bool(pinned)))
            models[request.name] = _mark_on_demand(plans[-1].models[0])
    unused = {d: why for d, why in plans[0].unused.items() if all(d in p.unused for p in plans)}
    warnings += [warning for plan in plans for warning in plan.warnings]
    ordered = tuple(models[request.name] for request in requests)
    return Plan(machine.inventory, ordered, unused, tuple(dict.fromkeys(warnings)))


def plan_on_demand(request: ModelRequest, machine: Machine, *, beside_pinned: bool) -> Plan:
    """Plans one model so that it leaves headroom. `machine` has only the memory that it may use."""
    try:
        return make_plan([with_headroom(request)], machine)
    except InputError as error:
        if beside_pinned:
            error.args = (f"{error}\nOnly the memory that the pinned models leave was counted.",)
        raise


def with_headroom(request: ModelRequest) -> ModelRequest:
    """Returns a request that takes little more than it needs, so that other models can load."""
    return request.with_config(leave_headroom=True)


def subtract_plans(inventory: Inventory, models: Sequence[ModelPlan]) -> Inventory:
    """Returns the inventory as it is once the models have taken all their planned memory."""
    if not models:
        return inventory
    used: Counter[str] = Counter()  # bytes, by device id
    cpu, host_bytes = inventory.cpu, subtract_host_reserve(inventory.cpu.free_bytes)
    for replica in (replica for model in models for replica in model.replicas):
        host_bytes -= replica.host_bytes
        for device, usage in zip(replica.devices, replica.device_memory, strict=True):
            used[device.id] += usage.total_bytes
            if device.shared_memory:
                host_bytes -= usage.total_bytes
    nodes = []
    for node in cpu.nodes:
        node_bytes = used[f"cpu:{node.id}"] + used[CPU_ID] // len(cpu.nodes)
        nodes.append(replace(node, free_bytes=max(0, node.free_bytes - node_bytes)))
    cpu = replace(cpu, free_bytes=add_host_reserve(max(0, host_bytes)), nodes=tuple(nodes))
    gpus = (replace(d, free_bytes=max(0, d.free_bytes - used[d.id])) for d in inventory.devices)
    return replace(inventory, cpu=cpu, devices=tuple(gpus))


def is_as_good(plan: ModelPlan, wanted: ModelPlan) -> bool:
    """Whether `plan` keeps the engine, context, device types and replica size of `wanted`.

    It stops a model from being squeezed in with a shorter context, or onto a slower device.
    """

    def device_types(model: ModelPlan) -> set[tuple[str, bool]]:
        return {(d.backend, d.integrated) for replica in model.replicas for d in replica.devices}

    def replica_size(model: ModelPlan) -> int:
        return max(replica.parallel.size for replica in model.replicas)

    return (
        plan.engine == wanted.engine
        and plan.context >= wanted.context
        and device_types(plan) <= device_types(wanted)
        and replica_size(plan) <= replica_size(wanted)
    )


def _may_be_swapped(requests: Sequence[ModelRequest]) -> bool:
    """A file may list more models than fit. Models named on the command line must all fit."""
    unpinned = [request for request in requests if not request.config.pinned]
    return len(requests) > 1 and bool(unpinned) and all(r.config.from_model_list for r in unpinned)


def _mark_on_demand(model: ModelPlan) -> ModelPlan:
    size = format_size(sum(u.total_bytes for r in model.replicas for u in r.device_memory))
    text = f"The model loads on demand, on whichever devices have {size} free at that time."
    return replace(model, on_demand=True, reasons=(Message("on_demand", text), *model.reasons))

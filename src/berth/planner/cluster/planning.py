"""Plans for a cluster: plans one replica on each kind of node, then counts how many copies fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from berth.config.ray_options import ACCELERATOR_PREFIX
from berth.engines.base import EngineAdapter, PlacementGroupSpec
from berth.errors import InputError
from berth.planner.cluster.nodes import Node, group_nodes, limit_inventory
from berth.planner.cluster.options import ModelNodeOptions, find_options
from berth.planner.cluster.packing import Packing, ReplicaSlot, pack
from berth.planner.cluster.reasons import explain_replicas, explain_too_small, explain_unused_nodes
from berth.planner.inputs import ModelRequest
from berth.planner.memory_pool import add_host_reserve
from berth.planner.plan import DoesNotFitError, Message, ModelPlan, Plan
from berth.planner.planning import make_plan
from berth.utils.units import ceil_div

_ACCELERATOR_AMOUNT = 0.001  # Ray's convention for requiring an accelerator type


def make_cluster_plan(
    requests: Sequence[ModelRequest], nodes: Sequence[Node], adapters: Mapping[str, EngineAdapter]
) -> Plan:
    """Plans models that are all loaded at once. Raises DoesNotFitError if they do not fit."""
    if any(request.config.on_demand or request.config.idle_seconds for request in requests):
        raise InputError(
            "On Ray, models are not swapped in and out. In place of --on-demand or --idle-seconds, "
            "give --min-replicas 0 and --max-replicas.",
            code="conflicting_options",
        )
    usable = [node for node in nodes if node.resources.get("CPU", 0) >= 1 or node.inventory.devices]
    if not usable:
        raise DoesNotFitError(
            "The cluster has no free CPU or GPU. Add a node, or stop the jobs that hold them.",
            code="cluster_too_small",
        )
    groups = group_nodes(usable, requests)
    # The full contexts that each replica of a model must hold. This starts from the most replicas
    # possible, and rises whenever fewer replicas turn out to fit.
    contexts = [_contexts_per_replica(r, r.config.replicas) for r in requests]
    while True:
        pairs = zip(requests, contexts, strict=True)
        models = [find_options(request, count, groups, adapters) for request, count in pairs]
        packing = pack(models)
        if packing.unplaced:
            raise explain_too_small(packing, usable)
        needed = [_contexts_per_replica(m.request, len(packing.initial_slots(m))) for m in models]
        if (raised := list(map(max, needed, contexts))) == contexts:
            break
        contexts = raised

    plans, warnings = [], [warning for node in nodes for warning in node.inventory.warnings]
    for model in models:
        plan, model_warnings = _plan_model(model, packing, usable)
        plans.append(plan)
        warnings += [*model.warnings, *model_warnings]
    head = next((node for node in nodes if node.is_head), nodes[0])
    unused = explain_unused_nodes(models, packing, usable)
    return Plan(head.inventory, tuple(plans), unused, tuple(dict.fromkeys(warnings)))


def _contexts_per_replica(request: ModelRequest, replicas: int | None) -> int:
    return ceil_div(request.config.concurrency or 1, replicas) if replicas else 1


def _plan_model(
    model: ModelNodeOptions, packing: Packing, nodes: Sequence[Node]
) -> tuple[ModelPlan, list[str]]:
    """Turns a model's slots into its plan and its warnings."""
    slots, config = packing.initial_slots(model), model.request.config
    samples = {slot.option: slot for slot in reversed(slots)}  # the first slot of each option
    # On CPUs, one deployment serves every kind of node, so it asks for what the tightest allows.
    tightest = max(samples.values(), key=lambda slot: (_is_memory_bound(slot), -slot.memory_bytes))
    plans, templates = {}, {}
    for option, slot in samples.items():
        plans[option] = _plan_slot(slot)
        group = _make_placement_group(model, slot if option.gpu_count else tightest, nodes)
        templates[option] = replace(plans[option].models[0].replicas[0], placement_group=group)

    # The plan shows each replica on the nodes and GPUs that were counted, but Ray may pick others.
    replicas = []
    for slot in slots:
        template = templates[slot.option]
        devices = [
            replace(device, node=node.name)
            for node, gpus in slot.gpus.items()
            for device in gpus or template.devices
        ]
        replicas.append(replace(template, devices=tuple(devices)))

    first = plans[slots[0].option].models[0]
    reasons = [reason for reason in first.reasons if reason.code != "replicas_requested"]
    reasons += explain_replicas(model, packing)
    plan = replace(first, replicas=tuple(replicas), reasons=tuple(reasons), alternatives=())
    warnings = [warning for each in plans.values() for warning in each.warnings]
    if config.max_replicas:
        minimum = 1 if config.min_replicas is None else config.min_replicas
        plan = replace(plan, replica_bounds=(minimum, config.max_replicas))
        if (count := len(packing.slots[model])) < config.max_replicas:
            text = (
                f"Model {plan.name!r} may scale to {config.max_replicas} replicas, but the cluster "
                f"has room for only {count} until it gains nodes."
            )
            warnings.append(Message("max_replicas_unreachable", text))
    return plan, warnings


def _plan_slot(slot: ReplicaSlot) -> Plan:
    """Plans one replica in full, on a machine that has only the slot's resources."""
    option, model, parallel = slot.option, slot.option.model, slot.option.replica.capacity.parallel
    request = model.request.with_config(threads=slot.threads, devices=(), excluded=())
    if option.node_count > 1:
        tensor, pipeline = parallel.tensor, parallel.pipeline
        request = request.with_config(tensor_parallel=tensor, pipeline_parallel=pipeline)
    if option.context < model.shape.context:
        request = request.with_config(context=option.context)
    inventory = limit_inventory(model.machine.inventory, slot.threads, slot.memory_bytes)
    inventory = replace(inventory, devices=option.replica.devices if option.gpu_count else ())
    return make_plan([request], replace(model.machine, inventory=inventory))


def _is_memory_bound(slot: ReplicaSlot) -> bool:
    """Whether Ray would put too many replicas on a node if it counted only CPUs and GPUs."""
    return slot.memory_bytes == add_host_reserve(slot.option.replica.host_bytes)


def _make_placement_group(
    model: ModelNodeOptions, slot: ReplicaSlot, nodes: Sequence[Node]
) -> PlacementGroupSpec:
    """Writes the bundles that one replica asks Ray for, and the nodes that Ray must avoid."""
    option, node = slot.option, slot.option.nodes[0]
    gpu_type = node.accelerator_type if option.gpu_count else None
    type_resource = {f"{ACCELERATOR_PREFIX}{gpu_type}": _ACCELERATOR_AMOUNT} if gpu_type else {}
    cpus = min(ceil_div(slot.threads, option.node_count), int(node.resources.get("CPU", 0)))
    first: dict[str, float] = {"CPU": cpus} if cpus else {}
    others = []
    if option.node_count > 1:  # an engine's Ray executor needs a separate bundle for each GPU
        first |= {"GPU": 1, **type_resource}
        others = [{"GPU": 1.0, **type_resource}] * (option.gpu_count - 1)
    elif option.gpu_count:
        first |= {"GPU": option.gpu_count, **type_resource}
    if _is_memory_bound(slot):
        first["memory"] = slot.memory_bytes
    first |= model.request.config.ray_options.resources

    def matches_bundles(other: Node) -> bool:
        has_gpus = bool(other.inventory.devices) and gpu_type in (None, other.accelerator_type)
        return has_gpus or not option.gpu_count

    suitable = {n for each in model.options if each.kind == option.kind for n in each.nodes}
    excluded = tuple(n.id for n in nodes if n not in suitable and matches_bundles(n))
    contexts = option.model.config.concurrency or 1
    return PlacementGroupSpec((first, *others), excluded, slot.memory_bytes, contexts)

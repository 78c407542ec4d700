"""Plans a set of models that are all loaded at once on one machine."""

from collections.abc import Sequence

from berth.engines.base import ReplicaPlan
from berth.planner.allocation import add_replicas, allocate_minimum, grow_caches
from berth.planner.candidates import ModelCandidates
from berth.planner.cores import CoreAssignment, assign_cores
from berth.planner.explain.alternatives import find_alternatives
from berth.planner.explain.reasons import explain_choices, explain_unused_devices, list_warnings
from berth.planner.explain.refusal import explain_refusal
from berth.planner.inputs import Machine, ModelRequest
from berth.planner.memory_pool import ReplicaPlacement
from berth.planner.plan import ModelPlan, Plan


def make_plan(requests: Sequence[ModelRequest], machine: Machine) -> Plan:
    """Plans models with distinct names. Raises DoesNotFitError, with remedies, if they do not fit.

    The plan's replicas have no commands yet: `controller.prepare.build_commands` adds them.
    """
    inventory = machine.inventory
    allocation = allocate_minimum([ModelCandidates(r, machine) for r in requests])
    if allocation.unplaced:
        raise explain_refusal(allocation, requests)
    add_replicas(allocation)
    grow_caches(allocation)

    by_name = {placement.model.name: placement for placement in allocation.placements}
    placements = [by_name[request.name] for request in requests]
    device_order = {device.id: index for index, device in enumerate(inventory.devices)}
    for placement in placements:
        placement.replicas.sort(key=lambda replica: device_order.get(replica.devices[0].id, 0))
    replicas = [(r, each.model.config.threads) for each in placements for r in each.replicas]
    assignments, core_warnings = assign_cores(inventory.cpu, replicas)
    cores, spare_host_bytes = iter(assignments), allocation.pool.host_bytes // len(replicas)

    models = tuple(
        ModelPlan(
            name=each.model.name,
            engine=each.model.engine.name,
            engine_title=each.model.engine.title,
            context=each.layout.context,
            replicas=tuple(_plan_replica(r, next(cores), spare_host_bytes) for r in each.replicas),
            reasons=tuple(
                dict.fromkeys(
                    explain_choices(each, inventory.cpu, is_only_model=len(requests) == 1)
                )
            ),
            alternatives=find_alternatives(each, allocation.pool),
        )
        for each in placements
    )
    model_warnings = [warning for placement in placements for warning in list_warnings(placement)]
    warnings = tuple(dict.fromkeys([*model_warnings, *inventory.warnings, *core_warnings]))
    return Plan(inventory, models, explain_unused_devices(inventory, placements), warnings)


def fits(requests: Sequence[ModelRequest], machine: Machine) -> bool:
    """Whether the models fit. It is much faster than a failed `make_plan`, which seeks remedies."""
    return not allocate_minimum([ModelCandidates(each, machine) for each in requests]).unplaced


def _plan_replica(
    replica: ReplicaPlacement, cores: CoreAssignment, spare_host_bytes: int
) -> ReplicaPlan:
    estimate = replica.estimate
    return ReplicaPlan(
        device_backend=replica.backend,
        devices=replica.devices,
        parallel=replica.capacity.parallel,
        context=replica.capacity.context,
        threads=cores.threads,
        cpus=cores.cpus,
        device_memory=estimate.device_memory,
        host_bytes=estimate.host_bytes,
        spare_host_bytes=spare_host_bytes,
        kv_tokens=estimate.kv_tokens,
        full_contexts=estimate.full_contexts,
        max_num_seqs=estimate.max_num_seqs,
        flags=estimate.flags,
        tuning_env=estimate.tuning_env,
        cache_pools=estimate.cache_pools,
    )

"""Writes the error for a model that does not fit: what it lacks, and what would make it fit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from berth.engines.base import CapacityRequest, DeviceBackend, DeviceBudget
from berth.planner.allocation import Allocation, allocate_longest_contexts
from berth.planner.candidates import MIN_CONTEXT, ModelCandidates
from berth.planner.explain.remedies import RemedySearch
from berth.planner.inputs import ModelRequest
from berth.planner.layouts import count_contexts, find_layouts
from berth.planner.memory_pool import MemoryPool, ReplicaPlacement
from berth.planner.plan import DoesNotFitError, Message, join_names
from berth.planner.topology import is_busy
from berth.utils.units import format_size, pluralize

_MAX_EXCLUDED_SHOWN = 4


def explain_refusal(allocation: Allocation, requests: Sequence[ModelRequest]) -> DoesNotFitError:
    """Builds the error for an allocation that has an unplaced model."""
    model = allocation.unplaced
    assert model
    others = [repr(placement.model.name) for placement in allocation.placements]
    remedies = list(RemedySearch(model, requests).find_remedies())
    if others and not model.config.pinned and not allocate_longest_contexts([model]).unplaced:
        remedies.append(Message("on_demand", "Use --on-demand to swap the models in and out."))
    remedies = remedies or [Message("smaller_model", "Use a smaller model.")]

    beside = f" beside {join_names(others, limit=3)}" if others else ""
    shortage = _explain_shortage(model, allocation.pool)
    lines = [f"Model {model.name!r} does not fit{beside}. {shortage}"]
    lines.append("To make it fit, do one of these:" if len(remedies) > 1 else "To make it fit:")
    lines += [f"  - {remedy}" for remedy in remedies]
    for device_id, why in list(model.excluded.items())[:_MAX_EXCLUDED_SHOWN]:
        lines.append(f"{device_id} was not considered, because {why}.")
    error = DoesNotFitError("\n".join([*lines, *model.warnings]), code=shortage.code)
    error.remedies = remedies
    return error


def _explain_shortage(model: ModelCandidates, pool: MemoryPool) -> Message:
    """Says what is lacking even at the shortest context that the settings allow."""
    context = model.context_up_to(MIN_CONTEXT)
    replicas, concurrency = model.config.replicas, model.config.concurrency or 1
    layouts = [list(layout.place_replicas(pool)) for layout in find_layouts(model, pool, context)]
    if not layouts:
        return _explain_memory_shortage(model, pool, context)
    lead = f"With a context length of {context:,} tokens,"
    if (count := max(map(len, layouts))) < (replicas or 1):
        text = f"{lead} there is room for only {count} of the {replicas} replicas."
        return Message("too_many_replicas", text)
    contexts = max(
        sum(count_contexts(model, each, concurrency, pool.host_bytes) for each in layout[:replicas])
        for layout in layouts
        if len(layout) >= (replicas or 1)
    )
    text = f"{lead} the best layout holds only {contexts} of the {concurrency} contexts requested."
    return Message("concurrency_too_high", text)


def _explain_memory_shortage(model: ModelCandidates, pool: MemoryPool, context: int) -> Message:
    """Describes the closest attempt to place a single replica."""
    attempts = _list_best_attempts(model, pool, context)
    if not (best := min(attempts, key=lambda each: each.estimate.shortfall_bytes, default=None)):
        parallel = model.parallel_configs[0]
        count = sum(device.backend != "cpu" for device in model.tiers[-1])
        text = f"{parallel} needs {parallel.size} GPUs of one kind, and {count} can be used here."
        return Message("too_few_gpus", text)
    estimate, config = best.estimate, model.config
    if best.fits and best.on_cpu and config.replicas:  # but not in its part of a shared CPU
        text = f"There is room for fewer than {config.replicas} replicas on the CPU."
        return Message("too_many_replicas", text)
    if best.fits:
        needed, free = format_size(estimate.host_bytes), format_size(pool.host_bytes)
        text = f"It also needs {needed} of host memory, and only {free} is free."
        return Message("insufficient_host_memory", text)

    if config.kv_tokens and estimate.kv_tokens < context:
        text = f"--kv-tokens {config.kv_tokens} cannot hold one context of {context:,} tokens."
        return Message("insufficient_memory", text)

    where = join_names([device.id for device in best.devices])
    if len(best.devices) > 1:
        where += f" ({best.capacity.parallel})"
    free = format_size(sum(budget.free_bytes for budget in best.budgets))
    usages = estimate.device_memory
    just = "" if model.fixed_context or config.kv_tokens else "just "
    text = (
        f"It needs {format_size(estimate.shortfall_bytes)} more on {where}, where {free} is free. "
        f"The weights take {format_size(sum(usage.weights_bytes for usage in usages))}, "
        f"overhead takes {format_size(sum(usage.overhead_bytes for usage in usages))}, "
        f"and a KV cache of {just}{config.kv_tokens or context:,} tokens takes "
        f"{format_size(sum(usage.kv_bytes for usage in usages))}."
    )
    if states := [pool for pool in estimate.cache_pools if pool.unit == "states"]:
        slots = pluralize(sum(pool.capacity for pool in states), "recurrent state")
        text += f" Of that, {format_size(sum(pool.size_bytes for pool in states))} is for {slots}."
    if model.engine.capabilities.uniform_memory_share and any(map(is_busy, best.devices[1:])):
        text += " The engine takes the same fraction of each GPU, so the busiest sets the limit."
    return Message("insufficient_memory", text)


def _list_best_attempts(
    model: ModelCandidates, pool: MemoryPool, context: int
) -> Iterator[ReplicaPlacement]:
    """Tries each backend and parallel config on the devices with the most free memory."""
    groups: dict[tuple[DeviceBackend, object], list[DeviceBudget]] = defaultdict(list)
    for device in dict.fromkeys(device for tier in model.tiers for device in tier):
        for backend in model.backends[device.id]:
            groups[backend, model.gpu_kinds.get(device.id)].append(pool.budget(device))
            groups[backend, "mixed"].append(pool.budget(device))
    for (backend, kind), budgets in groups.items():
        budgets.sort(key=lambda budget: -budget.free_bytes)
        can_split = backend.backend != "cpu" and not any(b.device.is_slice for b in budgets)
        max_size = len(budgets) if can_split else 1
        for parallel in model.parallel_configs:
            if parallel.size <= max_size and (kind != "mixed" or parallel.tensor == 1):
                capacity = CapacityRequest(parallel, context)
                yield model.place(backend, budgets[: parallel.size], capacity)

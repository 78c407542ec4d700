"""Divides one machine among its models, in three passes.

`allocate_minimum` gives each model the least that meets its settings, `add_replicas` fills the
devices that are still empty, and `grow_caches` gives the remaining memory to KV caches.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from berth.engines.base import DeviceBudget, find_largest
from berth.planner.candidates import MIN_CONTEXT, ModelCandidates
from berth.planner.layouts import (
    Layout,
    count_contexts,
    divide_evenly,
    find_layouts,
    resize_cache,
    take_fewest_replicas,
)
from berth.planner.memory_pool import MemoryPool, ReplicaPlacement
from berth.utils.units import ceil_div


@dataclass(eq=False)
class ModelPlacement:
    """One model's replicas, and the layout that they came from."""

    layout: Layout
    replicas: list[ReplicaPlacement]

    @property
    def model(self) -> ModelCandidates:
        return self.layout.model

    @property
    def device_count(self) -> int:
        return sum(len(replica.budgets) for replica in self.replicas)


@dataclass(frozen=True)
class Allocation:
    """The models that have been placed, and the memory that they leave."""

    pool: MemoryPool
    placements: list[ModelPlacement]
    unplaced: ModelCandidates | None = None  # the first model that did not fit beside the others


def allocate_minimum(models: Sequence[ModelCandidates]) -> Allocation:
    """Places the fewest replicas of each model, with the longest contexts that fit.

    A model that may use both GPUs and the CPU stays on the GPUs, even if its context would be
    longer on the CPU.
    """
    on_gpus = [model.without_cpu() if model.has_gpus else model for model in models]
    allocation = allocate_longest_contexts(on_gpus)
    if allocation.unplaced and [m.tiers for m in on_gpus] != [m.tiers for m in models]:
        return allocate_longest_contexts(models)
    return allocation


def allocate_longest_contexts(models: Sequence[ModelCandidates]) -> Allocation:
    """Shortens all the contexts that are not fixed until the models fit, then regrows each."""
    longest = max(model.shape.context for model in models)
    allocation = allocate(models, longest)
    if not allocation.unplaced:
        return allocation
    limit = find_longest_context(longest, lambda n: not allocate(models, n).unplaced)
    allocation = allocate(models, limit or MIN_CONTEXT)
    if allocation.unplaced or len(models) == 1:
        return allocation
    placements = [_lengthen_context(each, allocation.pool) for each in allocation.placements]
    return replace(allocation, placements=placements)


def allocate(models: Sequence[ModelCandidates], max_context: int) -> Allocation:
    """Places the fewest replicas of each model. `max_context` limits any unfixed context."""
    # Models with the fewest usable devices go first, and among those the largest.
    models = sorted(models, key=lambda model: (len(model.backends), -_weights_bytes(model)))

    def attempt(fewest_devices: bool) -> Allocation:
        pool, placements = MemoryPool(models[0].machine.inventory), list[ModelPlacement]()
        for model in models:
            placement = _place_model(model, pool, model.context_up_to(max_context), fewest_devices)
            if not placement:
                return Allocation(pool, placements, unplaced=model)
            pool.reserve(*placement.replicas)
            placements.append(placement)
        return Allocation(pool, placements)

    best = attempt(fewest_devices=False)
    if not best.unplaced or not best.placements:
        return best
    # An earlier model's best layout may have taken the GPUs that a later model needs.
    compact = attempt(fewest_devices=True)
    return best if compact.unplaced else compact


def find_longest_context(limit: int, fits: Callable[[int], bool]) -> int | None:
    """Returns `limit` if it fits, or else the longest multiple of `MIN_CONTEXT` that does."""
    max_steps = ceil_div(limit, MIN_CONTEXT)
    steps = find_largest(1, max_steps, lambda count: fits(min(limit, count * MIN_CONTEXT)))
    return min(limit, steps * MIN_CONTEXT) if steps else None


def _weights_bytes(model: ModelCandidates) -> float:
    bits = model.shape.quantization.bits if model.shape.quantization else 16
    return model.shape.stored_bytes or model.shape.num_params * bits / 8


def _place_model(
    model: ModelCandidates, pool: MemoryPool, context: int, fewest_devices: bool = False
) -> ModelPlacement | None:
    """Finds the first layout that meets the model's settings. It reserves nothing in the pool."""
    for layout in find_layouts(model, pool, context, fewest_devices=fewest_devices):
        if replicas := take_fewest_replicas(layout, pool):
            return ModelPlacement(layout, replicas)
    return None


def _lengthen_context(placement: ModelPlacement, pool: MemoryPool) -> ModelPlacement:
    """Places a model again with the longest context that fits beside the others."""
    model, context = placement.model, placement.layout.context
    if model.fixed_context or context == model.shape.context:
        return placement
    pool.release(*placement.replicas)
    limit = model.shape.context
    longest = find_longest_context(limit, lambda length: bool(_place_model(model, pool, length)))
    if longest and longest > context:
        placement = _place_model(model, pool, longest) or placement
    pool.reserve(*placement.replicas)
    return placement


def add_replicas(allocation: Allocation) -> None:
    """Adds replicas on the empty devices, starting with the models that have the fewest devices."""
    pool = allocation.pool
    growing = [each for each in allocation.placements if not each.model.config.replicas]
    growing = [each for each in growing if not each.model.config.leave_headroom]
    while growing:
        empty = {d.id for placement in growing for d in placement.layout.tier if pool.is_empty(d)}
        fair_count = (len(empty) + sum(each.device_count for each in growing)) // len(growing)
        growing.sort(key=lambda placement: placement.device_count)
        finished = set()
        for placement in growing:
            count = initial_count = placement.device_count
            if count >= fair_count and placement is not growing[0]:
                continue
            for replica in replace(placement.layout, shares_devices=False).place_replicas(pool):
                if count > initial_count and count + len(replica.budgets) > fair_count:
                    break
                pool.reserve(replica)
                placement.replicas.append(replica)
                count += len(replica.budgets)
            if count == initial_count:
                finished.add(placement)
        growing = [placement for placement in growing if placement not in finished]


def grow_caches(allocation: Allocation) -> None:
    """Divides the memory that each device has left among the KV caches of its replicas.

    A model that must leave headroom gets only what --concurrency asks for. Without that option,
    its cache grows by at most the size of its weights.
    """
    pool, placements = allocation.pool, allocation.placements
    devices = [d for each in placements for r in each.replicas for d in r.devices]
    # These count the replicas that have yet to take their part of each device, and of the host.
    waiting = Counter(device.id for device in devices)
    waiting_on_host = sum(device.shared_memory for device in devices)

    def raise_budgets(replica: ReplicaPlacement, limit_to_weights: bool) -> ReplicaPlacement:
        budgets = []
        for device, usage in zip(replica.devices, replica.estimate.device_memory, strict=True):
            extra_bytes = pool.budget(device).free_bytes // waiting[device.id]
            if device.shared_memory:
                extra_bytes = min(extra_bytes, pool.host_bytes // waiting_on_host)
            if limit_to_weights:
                extra_bytes = min(extra_bytes, usage.weights_bytes)
            budgets.append(DeviceBudget(device, usage.total_bytes + extra_bytes))
        return replace(replica, budgets=tuple(budgets))

    # An engine with a fixed cache takes only what it needs, so it goes first and leaves the rest.
    for placement in sorted(placements, key=lambda p: p.model.engine.capabilities.elastic_kv_cache):
        model, concurrency = placement.model, placement.model.config.concurrency or 1
        leave_headroom = model.config.leave_headroom
        raised = [raise_budgets(r, leave_headroom and concurrency == 1) for r in placement.replicas]
        limits = [count_contexts(model, r, concurrency, _host_budget_bytes(r)) for r in raised]
        fill = concurrency == 1 or not leave_headroom
        for index, contexts in enumerate(divide_evenly(concurrency, limits)):
            current = placement.replicas[index]
            grown = resize_cache(model, raised[index], contexts, fill=fill)
            if grown.fits:
                pool.release(current)
                pool.reserve(grown)
                placement.replicas[index] = grown
            waiting.subtract(device.id for device in current.devices)
            waiting_on_host -= sum(device.shared_memory for device in current.devices)


def _host_budget_bytes(replica: ReplicaPlacement) -> int:
    shared_bytes = sum(b.free_bytes for b in replica.budgets if b.device.shared_memory)
    return replica.estimate.host_bytes + shared_bytes

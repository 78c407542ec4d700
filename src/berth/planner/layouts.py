"""The ways in which one model's replicas could be laid out on the memory that is free.

A layout gives each replica a KV cache for one full context. The functions after `find_layouts`
then enlarge the caches to meet --concurrency.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from berth.engines.base import (
    CapacityRequest,
    DeviceBackend,
    DeviceBudget,
    ParallelConfig,
    find_largest,
)
from berth.planner.candidates import SHORT_CONTEXT, ModelCandidates, Tier
from berth.planner.memory_pool import MemoryPool, ReplicaPlacement
from berth.planner.topology import group_by_link
from berth.utils.units import ceil_div


@dataclass(frozen=True)
class Layout:
    """A rule for placing replicas: on each kind of GPU, use the first parallel config that fits."""

    model: ModelCandidates
    tier: Tier
    parallel_configs: Sequence[ParallelConfig]
    context: int
    shares_devices: bool  # whether it may use devices that other models are on

    def place_replicas(self, pool: MemoryPool) -> Iterator[ReplicaPlacement]:
        """Yields replicas that fit all at once, each with a KV cache for one context.

        It reserves nothing in the pool.
        """
        budgets = [pool.budget(d) for d in self.tier if self.shares_devices or pool.is_empty(d)]
        place = self._place_on_cpus if self.tier[0].backend == "cpu" else self._place_on_gpus
        host_bytes = pool.host_bytes
        for replica in place(budgets):
            if replica.host_bytes <= host_bytes:
                host_bytes -= replica.host_bytes
                yield replica

    def _try_place(
        self, backend: DeviceBackend, budgets: Sequence[DeviceBudget], parallel: ParallelConfig
    ) -> ReplicaPlacement | None:
        model = self.model
        # If the context is shortened anyway, a few more tokens do not justify pipeline stages.
        shortened = not model.fixed_context and SHORT_CONTEXT < self.context < model.shape.context
        one_kind = len({model.gpu_kinds.get(budget.device.id) for budget in budgets}) == 1
        if shortened and one_kind and parallel in model.redundant_configs:
            return None
        replica = model.place(backend, budgets, CapacityRequest(parallel, self.context))
        return replica if replica.fits else None

    def _place_on_cpus(self, budgets: Sequence[DeviceBudget]) -> Iterator[ReplicaPlacement]:
        """Places one replica on each NUMA node, or several in rounds if --replicas needs more."""
        if ParallelConfig() not in self.parallel_configs:
            return
        rounds = ceil_div(self.model.config.replicas or 1, len(budgets) or 1)
        for _ in range(rounds):
            for budget in budgets:
                part = replace(budget, free_bytes=budget.free_bytes // rounds)
                backend = self.model.backends[budget.device.id][0]
                if replica := self._try_place(backend, [part], ParallelConfig()):
                    yield replica

    def _place_on_gpus(self, budgets: Sequence[DeviceBudget]) -> Iterator[ReplicaPlacement]:
        """Tries each parallel config on GPUs of one kind, and then pipelines over mixed GPUs."""
        model, kinds = self.model, self.model.gpu_kinds
        prefers_layer_split = model.engine.capabilities.prefers_layer_split
        configs = self.parallel_configs
        steps = [] if model.config.spread else [(self._place_on_one_kind, p) for p in configs]
        steps += [(self._place_on_mixed_gpus, p) for p in configs if p.tensor == 1]
        if prefers_layer_split:
            steps.sort(key=lambda step: step[1].size)

        free = {budget.device.id: budget for budget in budgets}
        for place, parallel in steps:
            if len(free) < parallel.size:
                continue
            used_kinds = set()
            for replica in place(list(free.values()), parallel):
                for device in replica.devices:
                    del free[device.id]
                    used_kinds.add(kinds[device.id])
                yield replica
            # Leftover GPUs of a kind do not get a slower config, unless --replicas needs them.
            if used_kinds and not prefers_layer_split and not model.config.replicas:
                free = {key: budget for key, budget in free.items() if kinds[key] not in used_kinds}

    def _place_on_one_kind(
        self, budgets: Sequence[DeviceBudget], parallel: ParallelConfig
    ) -> Iterator[ReplicaPlacement]:
        """Places replicas whose GPUs are all of one kind, starting with the largest kind."""
        model, size = self.model, parallel.size
        groups: dict[tuple[int, DeviceBackend], list[DeviceBudget]] = defaultdict(list)
        for budget in budgets:
            device = budget.device
            if size == 1 or not device.is_slice:
                groups[model.gpu_kinds[device.id], model.backends[device.id][0]].append(budget)
        for (_, backend), members in sorted(groups.items(), key=lambda item: item[0][0]):
            if len(members) < size:
                continue
            # Leave out each GPU that is too full, because no group with it would fit.
            samples = {(b.device.memory_bytes, b.free_bytes): b for b in members}
            fits = {k: self._try_place(backend, [b] * size, parallel) for k, b in samples.items()}
            usable = [b for b in members if fits[b.device.memory_bytes, b.free_bytes]]
            # Tensor-parallel groups are formed first, because links matter most within them.
            group_size = parallel.tensor if parallel.tensor > 1 else size
            ordered = list(chain.from_iterable(group_by_link(usable, group_size)))
            for start in range(0, len(ordered) - size + 1, size):
                if replica := self._try_place(backend, ordered[start : start + size], parallel):
                    yield replica

    def _place_on_mixed_gpus(
        self, budgets: Sequence[DeviceBudget], parallel: ParallelConfig
    ) -> Iterator[ReplicaPlacement]:
        """Places pipelines on any GPUs that one backend reaches, by most free memory first."""
        backends, size = self.model.backends, parallel.size
        position = {budget.device.id: index for index, budget in enumerate(budgets)}
        ranked = sorted(budgets, key=lambda budget: -budget.free_bytes)
        free = {b.device.id: b for b in ranked if size == 1 or not b.device.is_slice}
        for backend in dict.fromkeys(chain.from_iterable(backends[key] for key in free)):
            usable = [key for key in free if backend in backends[key]]
            for start in range(0, len(usable) - size + 1, size):
                ids = sorted(usable[start : start + size], key=position.__getitem__)
                if not (replica := self._try_place(backend, [free[key] for key in ids], parallel)):
                    break
                for key in ids:
                    del free[key]
                yield replica


def find_layouts(
    model: ModelCandidates, pool: MemoryPool, context: int, *, fewest_devices: bool = False
) -> Iterator[Layout]:
    """Yields the layouts that can place at least one replica.

    The best comes first or, with `fewest_devices`, the one with the smallest replicas.
    """
    configs = model.parallel_configs
    if fewest_devices:
        configs = sorted(configs, key=lambda parallel: parallel.size)
    for tier in model.tiers:
        for shares_devices in [False] if all(map(pool.is_empty, tier)) else [False, True]:
            layout = Layout(model, tier, configs, context, shares_devices)
            while first := next(layout.place_replicas(pool), None):
                yield layout
                later_configs = configs[configs.index(first.capacity.parallel) + 1 :]
                layout = replace(layout, parallel_configs=later_configs)


def resize_cache(
    model: ModelCandidates, replica: ReplicaPlacement, contexts: int, *, fill: bool = False
) -> ReplicaPlacement:
    """Estimates the replica again with a KV cache for `contexts`. The result may not fit.

    With `fill`, the cache may also grow into the rest of the replica's budgets.
    """
    capacity = replace(replica.capacity, contexts=contexts, fill=fill)
    return model.place(replica.backend, replica.budgets, capacity)


def count_contexts(
    model: ModelCandidates, replica: ReplicaPlacement, limit: int, host_bytes: int
) -> int:
    """How many full contexts, up to `limit`, fit in the replica's budgets and `host_bytes`."""

    def fits(contexts: int) -> bool:
        resized = resize_cache(model, replica, contexts)
        return resized.fits and resized.host_bytes <= host_bytes

    return find_largest(replica.capacity.contexts, limit, fits) or replica.capacity.contexts


def divide_evenly(total: int, limits: Sequence[int]) -> list[int]:
    """Divides `total` as evenly as the limits allow, with at least 1 for each."""
    counts = [0] * len(limits)
    for done, index in enumerate(sorted(range(len(limits)), key=limits.__getitem__)):
        counts[index] = max(1, min(limits[index], ceil_div(total, len(limits) - done)))
        total -= counts[index]
    return counts


def take_fewest_replicas(layout: Layout, pool: MemoryPool) -> list[ReplicaPlacement] | None:
    """Takes just enough replicas for --replicas and --concurrency, or None if there are too few."""
    model, host_bytes = layout.model, pool.host_bytes
    count, concurrency = model.config.replicas, model.config.concurrency or 1
    replicas: list[ReplicaPlacement] = []
    limits: list[int] = []
    total_contexts = 0
    for replica in islice(layout.place_replicas(pool), count):
        fair_bytes = host_bytes // (count - len(replicas)) if count else host_bytes
        contexts = count_contexts(model, replica, concurrency, max(fair_bytes, replica.host_bytes))
        host_bytes -= resize_cache(model, replica, contexts).host_bytes
        total_contexts += contexts
        replicas.append(replica)
        limits.append(contexts)
        if total_contexts >= concurrency and len(replicas) >= (count or 1) and host_bytes >= 0:
            shares = zip(replicas, divide_evenly(concurrency, limits), strict=True)
            return [resize_cache(model, each, share) for each, share in shares]
    return None

"""Sizes the KV caches of replicas, counted in full contexts, to meet --concurrency."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from berth.engines.base import find_largest
from berth.planner.candidates import ModelCandidates
from berth.planner.memory_pool import ReplicaPlacement
from berth.utils.units import ceil_div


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


def take_fewest_replicas(
    model: ModelCandidates, available: Iterable[ReplicaPlacement], host_bytes: int
) -> list[ReplicaPlacement] | None:
    """Takes just enough replicas for --replicas and --concurrency, or None if there are too few."""
    count, concurrency = model.config.replicas, model.config.concurrency or 1
    replicas: list[ReplicaPlacement] = []
    limits: list[int] = []
    total_contexts = 0
    for replica in islice(available, count):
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

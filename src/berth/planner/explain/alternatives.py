"""Finds other layouts that fit, and says what each would gain over the chosen one."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from berth.engines.base import ParallelConfig
from berth.planner.allocation import ModelPlacement, find_longest_context
from berth.planner.layouts import Layout, count_contexts
from berth.planner.memory_pool import MemoryPool, ReplicaPlacement
from berth.planner.plan import Alternative
from berth.utils.units import pluralize

_MAX_ALTERNATIVES = 3
_MAX_CONTEXTS = 1024  # counted in one replica


def find_alternatives(placement: ModelPlacement, pool: MemoryPool) -> tuple[Alternative, ...]:
    """Looks on the model's own GPUs and on unused ones, for layouts that meet its settings."""
    config = placement.model.config
    if placement.replicas[0].on_cpu or config.replicas:
        return ()
    own_ids = {device.id for replica in placement.replicas for device in replica.devices}
    tier = tuple(d for d in placement.layout.tier if d.id in own_ids or pool.is_empty(d))
    pool.release(*placement.replicas)
    chosen = replace(placement.layout, tier=tier, shares_devices=True)
    found = _find_better_layouts(chosen, placement.replicas, pool)
    suitable = (other for other in found if other.full_contexts >= (config.concurrency or 1))
    alternatives = tuple(islice(suitable, _MAX_ALTERNATIVES))
    pool.reserve(*placement.replicas)
    return alternatives


def _find_better_layouts(
    chosen: Layout, current: Sequence[ReplicaPlacement], pool: MemoryPool
) -> Iterator[Alternative]:
    """Yields layouts with ever more replicas, and then layouts with ever more KV cache."""
    model, count = chosen.model, len(current)
    in_use = {replica.capacity.parallel for replica in current}
    smallest_size = min(parallel.size for parallel in in_use)
    others = [parallel for parallel in model.parallel_configs if parallel not in in_use]

    def place(parallel: ParallelConfig, context: int) -> list[ReplicaPlacement]:
        layout = replace(chosen, parallel_configs=[parallel], context=context)
        return list(layout.place_replicas(pool))

    def has_more_replicas(parallel: ParallelConfig, context: int) -> bool:
        return len(place(parallel, context)) > best_count

    def total_contexts(replicas: Iterable[ReplicaPlacement]) -> int:
        return sum(count_contexts(model, each, _MAX_CONTEXTS, pool.host_bytes) for each in replicas)

    # Smaller replicas, perhaps with a shorter context, give more of them.
    best_count = count
    for parallel in sorted(others, key=lambda parallel: (-parallel.size, parallel.pipeline)):
        if parallel.size >= smallest_size or parallel.size * (best_count + 1) > len(chosen.tier):
            continue
        if context := find_longest_context(chosen.context, partial(has_more_replicas, parallel)):
            replicas = place(parallel, context)
            best_count = len(replicas)
            gain = f"{pluralize(best_count - count, 'more replica')} for higher throughput"
            yield _describe(chosen, replicas, total_contexts(replicas), gain)

    # Larger replicas hold fewer copies of the weights, which leaves more memory for the KV cache.
    best_contexts = total_contexts(islice(chosen.place_replicas(pool), count))
    for parallel in others:
        is_efficient = parallel.pipeline == 1 or model.engine.capabilities.prefers_layer_split
        if is_efficient and smallest_size <= parallel.size <= len(chosen.tier):
            replicas = place(parallel, chosen.context)
            if (contexts := total_contexts(replicas)) > best_contexts:
                best_contexts, gain = contexts, "more concurrent requests"
                if parallel.tensor > 1:
                    gain += " and lower latency"
                yield _describe(chosen, replicas, contexts, gain)


def _describe(
    chosen: Layout, replicas: Sequence[ReplicaPlacement], contexts: int, gain: str
) -> Alternative:
    """Writes an alternative, with the options that make the planner choose it."""
    capabilities = chosen.model.engine.capabilities
    parallel, context = replicas[0].capacity.parallel, replicas[0].capacity.context
    options = [f"--tensor-parallel {parallel.tensor}"] if capabilities.tensor_parallel else []
    if parallel.pipeline > 1 or not options or context < chosen.context:
        options.append(f"--pipeline-parallel {parallel.pipeline}")
    if context < chosen.context:
        options.append(f"--context {context}")
    if not capabilities.elastic_kv_cache and contexts > len(replicas):
        options.append(f"--concurrency {contexts}")
    counts = Counter(replica.capacity.parallel for replica in replicas)
    layout = " + ".join(f"{count} x {each}" for each, count in counts.items())
    return Alternative(layout, context, contexts, gain, " ".join(options))

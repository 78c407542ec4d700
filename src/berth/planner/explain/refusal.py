"""When nothing fits: by how much, and what would."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from berth.engines.base.memory import CapacityRequest, DeviceBudget, MemoryEstimate
from berth.errors import InputError
from berth.hardware.inventory import Inventory
from berth.planner.allocation import Seating, seat_least
from berth.planner.candidates import SHORTEST_CONTEXT, Job, is_busy, named
from berth.planner.explain.remedies import Trials
from berth.planner.inputs import EngineInstall, ModelRequest
from berth.planner.layouts import capacity, layouts
from berth.planner.plan import DeviceBackend, ParallelConfig
from berth.utils.units import format_size


def refusal(
    seating: Seating,
    requests: Sequence[ModelRequest],
    inventory: Inventory,
    builds: Sequence[EngineInstall],
) -> InputError:
    job = seating.unseated
    assert job
    beside = ", ".join(booking.job.name for booking in seating.bookings[:3])
    beside += " and the others" * (len(seating.bookings) > 3)
    lines = [f"{job.name} does not fit{beside and f' beside {beside}'}. {_gap(job, seating)}"]
    remedies = list(Trials(job, requests, inventory, builds).remedies())
    if seating.bookings and not job.runtime.pinned and not seat_least([job], inventory).unseated:
        remedies.append("--on-demand, with which the models take turns")
    lines.append("Any of these would fit:" if remedies[1:] else "This would fit:")
    lines += [f"  - {remedy}" for remedy in remedies or ["a smaller model"]]
    passed_over = [f"{device}: {why}" for device, why in list(job.left_out.items())[:4]]
    lines += [f"Not considered: {'; '.join(passed_over)}."] if passed_over else []
    return InputError("\n".join([*lines, *job.warnings]))


def _gap(job: Job, seating: Seating) -> str:
    pool, runtime, context = seating.pool, job.runtime, job.context_under(SHORTEST_CONTEXT)
    offers = [list(layout.seats(job, pool)) for layout in layouts(job, pool, context)]
    if offers:
        at = f"with a context of {context:,} tokens"
        if (most := max(map(len, offers))) < (runtime.replicas or 1):
            return f"There is room for {most} of the {runtime.replicas} replicas, {at}."
        wanted = runtime.concurrency or 1
        held = max(
            sum(capacity(job, seat, wanted, pool.host_bytes) for seat in seats[: runtime.replicas])
            for seats in offers
            if len(seats) >= (runtime.replicas or 1)
        )
        return f"The best layout holds {held} of the {wanted} contexts, {at}."

    attempts = [
        (job.fit(route, rooms, CapacityRequest(split, context)), rooms, split)
        for route, rooms, split in _roomiest_groups(job, seating)
    ]
    if not attempts:
        count = sum(device.backend != "cpu" for device in job.tiers[-1])
        return f"{job.splits[0]} takes {job.splits[0].size} like GPUs; {count} can be used here."
    fit, rooms, split = min(attempts, key=lambda attempt: attempt[0].shortfall_bytes)
    if not fit.shortfall_bytes:
        needed, free = format_size(fit.host_bytes), format_size(pool.host_bytes)
        return f"It also keeps {needed} in the host's memory, of which {free} is free."
    where = named([room.device for room in rooms]) + (f" ({split})" if split.size > 1 else "")
    gap = f"On {where} it is {format_size(fit.shortfall_bytes)} short: {_needs(fit, rooms, job, context)}."
    if job.engine == "vllm" and any(is_busy(room.device) for room in rooms[1:]):
        gap += " vLLM takes the same share of each card, so the busiest sets the limit."
    return gap


def _needs(fit: MemoryEstimate, rooms: Sequence[DeviceBudget], job: Job, context: int) -> str:
    weights, overhead, cache = (
        format_size(sum(getattr(share, part) for share in fit.device_memory))
        for part in ("weights_bytes", "overhead_bytes", "kv_bytes")
    )
    tokens = job.runtime.kv_tokens or context
    cached = f"a cache of {'' if job.fixed_context or job.runtime.kv_tokens else 'even '}{tokens:,}"
    free = format_size(sum(room.free_bytes for room in rooms))
    return (
        f"weights take {weights}, overhead {overhead} and {cached} tokens {cache}, with {free} free"
    )


def _roomiest_groups(
    job: Job, seating: Seating
) -> Iterator[tuple[DeviceBackend, list[DeviceBudget], ParallelConfig]]:
    sets: dict[tuple[DeviceBackend, object], list[DeviceBudget]] = defaultdict(list)
    for device in dict.fromkeys(device for tier in job.tiers for device in tier):
        for route in job.routes[device.id]:
            sets[route, job.kinds.get(device.id)].append(seating.pool.room(device))
            sets[route, "any"].append(seating.pool.room(device))
    for (route, kind), rooms in sets.items():
        rooms.sort(key=lambda room: -room.free_bytes)
        single = route.backend == "cpu" or any(room.device.is_slice for room in rooms)
        for split in job.splits:
            if split.size <= (1 if single else len(rooms)) and (kind != "any" or split.tensor == 1):
                yield route, rooms[: split.size], split

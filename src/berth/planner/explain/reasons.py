"""A sentence for each choice, and for each device that goes unused."""

from collections import Counter
from collections.abc import Iterator, Sequence

from berth.engines.base.memory import CapacityRequest, DeviceBudget
from berth.hardware.inventory import Device, Inventory
from berth.planner.allocation import Booking
from berth.planner.candidates import SHORT_CONTEXT, Job, is_busy, named
from berth.planner.memory_pool import WHOLE_CPU, Seat
from berth.planner.plan import ParallelConfig
from berth.planner.topology import best_link
from berth.utils.units import format_size, pluralize


def choices(booking: Booking, alone: bool) -> Iterator[str]:
    job, seats = booking.job, booking.seats
    yield _engine(job, seats[0])
    yield _context(booking, alone)
    examples = {(job.kinds.get(s.devices[0].id), s.demand.parallel): s for s in reversed(seats)}
    for seat in reversed(examples.values()):
        yield from _split(job, seat)
    yield from _replicas(booking, alone)
    tier = booking.layout.tier
    if tier != job.tiers[0] and all(device.integrated for device in tier):
        yield (
            "It goes to the integrated GPU, as the discrete cards do not hold it with these "
            "settings and this context; --device discrete shows what they would."
        )
    if busy := [device for seat in seats for device in seat.devices if is_busy(device)]:
        yield f"Other programs hold memory on {named(busy)}; the plan uses only what is free."
    for seat in reversed(examples.values()):
        yield from seat.fit.reasons


def cautions(booking: Booking) -> Iterator[str]:
    job, context = booking.job, booking.layout.context
    yield from job.warnings
    if booking.seats[0].on_cpu and job.tiers[0][0].backend != "cpu":
        yield f"{job.name} RUNS ON THE CPU, which --device allows, as the GPUs do not hold it."
    if not job.fixed_context and context < min(SHORT_CONTEXT, job.shape.context):
        yield f"{job.name} gets a context of only {context:,} tokens."
    for seat in booking.seats:
        yield from seat.fit.warnings


def _engine(job: Job, seat: Seat) -> str:
    build = seat.route.install
    if job.engine == "builtin" and not seat.on_cpu:
        why = "as no vLLM here can"
        if job.runtime.engine or job.runtime.executor:
            why = "as asked"
        elif job.shape.is_embedding:
            why = "as it takes little of a card"
        elif job.shape.speech or job.searches:
            why = "as it batches beams of any width"
        return f"The built-in engine runs it under PyTorch on {seat.route.backend}, {why}."
    if job.engine == "builtin":
        return "The built-in engine runs it on the CPU" + (
            ", as asked."
            if job.runtime.engine or job.runtime.executor
            else ", with nothing more to install."
        )
    title = "vLLM" if job.engine == "vllm" else "llama.cpp"
    title += f" {'.'.join(map(str, build.version))}" if build.version else ""
    why = "it is a GGUF" if job.engine == "llamacpp" else "it is the fastest on these devices"
    why = "the built-in engine cannot" if job.engine == "vllm" and seat.on_cpu else why
    if job.engine == "vllm" and seat.on_cpu and job.runtime.ray_options.is_from_ray:
        why = "a Ray config prefers it; --engine builtin is often faster on a CPU"
    found = "assumed to be installed" if build.assumed else build.program
    reason = "as asked" if job.runtime.engine else f"since {why}"
    return f"{title} ({found}) runs it on {seat.route.backend}, {reason}."


def _context(booking: Booking, alone: bool) -> str:
    job, context = booking.job, booking.layout.context
    if job.runtime.context:
        return f"The context is {context:,} tokens, as asked."
    if context == job.shape.context:
        return f"The context is the model's own, {context:,} tokens."
    limit = "that --kv-tokens holds" if job.runtime.kv_tokens else "that fits"
    limit += "" if alone else " beside the other models"
    own = f"the model's {job.shape.context:,}"
    return f"The context is {context:,} tokens, the longest {limit}, not {own}."


def _split(job: Job, seat: Seat) -> Iterator[str]:
    split, first, runtime = seat.demand.parallel, seat.devices[0], job.runtime
    if seat.on_cpu:
        if first.id == WHOLE_CPU and any(tier[0].id.startswith("cpu:") for tier in job.tiers):
            yield "It spans the NUMA nodes, as none holds it alone."
        return
    if runtime.spread:
        yield f"Its layers are spread over {named(seat.devices)}, as asked."
        return
    given = ParallelConfig(runtime.tensor_parallel or 1, runtime.pipeline_parallel or 1)
    asked = split == given
    if split.size == 1:
        yield f"One {first.name} holds the weights and a full context, so it is not split."
        return

    roomiest = max(seat.devices, key=lambda device: device.free_bytes)
    room = DeviceBudget(roomiest, roomiest.free_bytes)
    whole = job.sizers[seat.route.install].estimate(
        [room], CapacityRequest(ParallelConfig(), seat.demand.context)
    )
    why = (
        f"{split} is the smallest split that holds {pluralize(runtime.concurrency or 1, 'context')}"
    )
    if runtime.replicas:
        why += f" with {pluralize(runtime.replicas, 'replica')}"
    if whole.shortfall_bytes:
        needed, free = format_size(whole.device_memory[0].total_bytes), format_size(room.free_bytes)
        why += f"; unsplit, one context would need {needed} on a card with {free} free"
    link = best_link(seat.devices[: split.tensor]) if split.tensor > 1 else None
    if job.sizer.spreads_freely:
        why = why.replace(f"{split} is the smallest split", "that is the smallest group")
    yield f"A replica takes {split.size} cards{f' on {link}' if link else ''}" + (
        ", as asked." if asked else f": {why}."
    )
    if split.pipeline > given.pipeline and not job.sizer.spreads_freely:
        obstacle = split.tensor == 1 and given.size == 1 and job.sizer.invalid_tp_reason(split.size)
        problem = obstacle or "no tensor split meets the settings"
        yield f"Its layers are divided into {split.pipeline} stages, since {problem}."


def as_asked(replicas: int) -> str:
    return f"It has {pluralize(replicas, 'replica')}, as asked."


def _replicas(booking: Booking, alone: bool) -> Iterator[str]:
    job, count = booking.job, len(booking.seats)
    if job.runtime.spread:
        return
    if job.runtime.replicas:
        yield as_asked(count)
    elif job.runtime.leave_headroom:
        yield "It takes little more than it needs, to leave room; see --replicas and --concurrency."
    elif not booking.seats[0].on_cpu:
        share = "as many as fit" if alone else "its fair part of the devices"
        yield f"It has {pluralize(count, 'replica')}, {share}."
    elif count > 1:
        yield "Each NUMA node gets a replica, pinned to its own cores and memory."


def unused(inventory: Inventory, bookings: Sequence[Booking]) -> dict[str, str]:
    used = {device.id for booking in bookings for seat in booking.seats for device in seat.devices}
    idle = [device for device in (*inventory.devices, *inventory.hidden) if device.id not in used]
    sizes = [
        {b.job.kinds.get(s.devices[0].id): s.demand.parallel.size for s in b.seats}
        for b in bookings
    ]
    tiers = [{device.id for device in booking.layout.tier} for booking in bookings]
    reasons = {}
    for device in idle:
        each = Counter(
            _why_unused(device, booking, device.id in tier, size)
            for booking, tier, size in zip(bookings, tiers, sizes, strict=True)
        )
        reasons[device.id] = "; ".join(reason for reason, _ in each.most_common(2))
    return reasons


def _why_unused(
    device: Device, booking: Booking, in_tier: bool, sizes: dict[int | None, int]
) -> str:
    job = booking.job
    if device.id in job.left_out:
        return job.left_out[device.id]
    if is_busy(device):
        free, total = format_size(device.free_bytes), format_size(device.memory_bytes)
        return f"it is busy: {free} of {total} is free"
    if device.integrated and not in_tier and not booking.seats[0].on_cpu:
        return "it is integrated, and a discrete card is faster; --device integrated picks it"
    if job.runtime.replicas and in_tier:
        return f"--replicas {job.runtime.replicas} is met without it"
    if job.runtime.leave_headroom and in_tier:
        return "it is left for whichever model loads next"
    if not in_tier:
        return "the model does not fit there with these settings and this context"
    if (size := sizes.get(job.kinds[device.id], 1)) > 1:
        return f"a replica takes {size} cards, and too few like it are left"
    return f"its {format_size(device.free_bytes)} is too little for a replica"

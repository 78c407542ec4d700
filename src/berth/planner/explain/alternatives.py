"""The layouts that lost, and what each would gain."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from berth.planner.allocation import Booking, longest_context
from berth.planner.candidates import Job
from berth.planner.layouts import Layout, capacity
from berth.planner.memory_pool import Pool, Seat
from berth.planner.plan import Alternative, ParallelConfig
from berth.utils.units import pluralize

_MOST_SHOWN = 3
_MOST_COUNTED = 1024  # contexts in a replica


def summary(splits: Sequence[ParallelConfig]) -> str:
    return " + ".join(f"{count} x {split}" for split, count in Counter(splits).items())


def alternatives(booking: Booking, pool: Pool) -> tuple[Alternative, ...]:
    """On the model's own devices, and those that nothing uses. Each meets the settings."""
    if booking.seats[0].on_cpu or booking.job.runtime.replicas:
        return ()
    own = {device.id for seat in booking.seats for device in seat.devices}
    tier = tuple(d for d in booking.layout.tier if d.id in own or pool.is_empty(d))
    for seat in booking.seats:
        pool.release(seat)
    found = _gaining(booking, pool, replace(booking.layout, tier=tier, shares_cards=True))
    wanted = booking.job.runtime.concurrency or 1
    best = tuple(islice((other for other in found if other.full_contexts >= wanted), _MOST_SHOWN))
    for seat in booking.seats:
        pool.take(seat)
    return best


def _gaining(booking: Booking, pool: Pool, chosen: Layout) -> Iterator[Alternative]:
    job, count, context = booking.job, len(booking.seats), chosen.context
    ours = {seat.demand.parallel for seat in booking.seats}
    most_held = _held(job, pool, list(islice(chosen.seats(job, pool), count)))
    smallest = min(split.size for split in ours)
    others = [split for split in job.splits if split not in ours]

    most_replicas = count
    for split in sorted(others, key=lambda split: (-split.size, split.pipeline)):
        if split.size >= smallest or split.size * (most_replicas + 1) > len(chosen.tier):
            continue
        layout = replace(chosen, splits=(split,))

        def seats_at(length: int, layout: Layout = layout) -> list[Seat]:
            return list(replace(layout, context=length).seats(job, pool))

        def are_more(length: int, than: int = most_replicas) -> bool:
            return len(seats_at(length)) > than

        if length := longest_context(context, are_more):
            seats = seats_at(length)
            most_replicas = len(seats)
            gain = f"{pluralize(len(seats) - count, 'more replica')}, so more requests a second"
            yield _described(booking, seats, _held(job, pool, seats), gain)

    for split in others:
        if smallest <= split.size <= len(chosen.tier) and (
            split.pipeline == 1 or job.sizer.spreads_freely
        ):
            seats = list(replace(chosen, splits=(split,)).seats(job, pool))
            if (held := _held(job, pool, seats)) > most_held:
                most_held = held
                gain = "more at once" + ", and faster answers" * (split.tensor > 1)
                yield _described(booking, seats, held, gain)


def _held(job: Job, pool: Pool, seats: Sequence[Seat]) -> int:
    return sum(capacity(job, seat, _MOST_COUNTED, pool.host_bytes) for seat in seats)


def _described(booking: Booking, seats: Sequence[Seat], held: int, gain: str) -> Alternative:
    demand, split = seats[0].demand, seats[0].demand.parallel
    options = [] if booking.job.engine == "llamacpp" else [f"--tensor-parallel {split.tensor}"]
    if split.pipeline > 1 or not options or demand.context < booking.layout.context:
        options.append(f"--pipeline-parallel {split.pipeline}")
    if demand.context < booking.layout.context:
        options.append(f"--context {demand.context}")
    if booking.job.engine == "llamacpp" and held > len(seats):
        options.append(f"--concurrency {held}")
    layout = summary([seat.demand.parallel for seat in seats])
    return Alternative(layout, demand.context, held, gain, " ".join(options))

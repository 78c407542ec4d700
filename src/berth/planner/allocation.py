"""Seats all the models: each one's least first, then more replicas, then larger caches."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from berth.engines.base.memory import DeviceBudget, find_largest
from berth.hardware.inventory import Inventory
from berth.planner.candidates import SHORTEST_CONTEXT, Job
from berth.planner.layouts import Layout, capacity, fewest_seats, holding, layouts, levelled
from berth.planner.memory_pool import Pool, Seat
from berth.utils.units import ceil_div

_CONTEXT_STEP = SHORTEST_CONTEXT


@dataclass
class Booking:
    job: Job
    layout: Layout
    seats: list[Seat]

    @property
    def device_count(self) -> int:
        return sum(len(seat.rooms) for seat in self.seats)


@dataclass(frozen=True)
class Seating:
    pool: Pool
    bookings: list[Booking]
    unseated: Job | None = None  # the first that found no place, beside those booked


def book(job: Job, pool: Pool, context: int, frugal: bool = False) -> Booking | None:
    for layout in layouts(job, pool, context, frugal):
        if seats := fewest_seats(job, pool, layout.seats(job, pool)):
            return Booking(job, layout, seats)
    return None


def longest_context(most: int, holds: Callable[[int], bool]) -> int | None:
    """`most`, or else a round number below it."""
    steps = find_largest(
        1, ceil_div(most, _CONTEXT_STEP), lambda n: holds(min(most, n * _CONTEXT_STEP))
    )
    return steps and min(most, steps * _CONTEXT_STEP)


def seat_under(jobs: Sequence[Job], inventory: Inventory, cap: int) -> Seating:
    """With no context that is left to Berth above `cap`."""
    # Those with the least choice go first, and among them the largest.
    jobs = sorted(jobs, key=lambda job: (len(job.routes), -_size_bytes(job)))

    def attempt(frugal: bool) -> Seating:
        pool, bookings = Pool(inventory), list[Booking]()
        for job in jobs:
            if not (booking := book(job, pool, job.context_under(cap), frugal)):
                return Seating(pool, bookings, job)
            bookings.append(_taken(booking, pool))
        return Seating(pool, bookings)

    seating = attempt(frugal=False)
    # An earlier model's best split may have taken the cards that a later one needs.
    if seating.unseated and seating.bookings and not (second := attempt(frugal=True)).unseated:
        return second
    return seating


def seat_least(jobs: Sequence[Job], inventory: Inventory) -> Seating:
    """Contexts that are left to Berth shrink together, and then each grows back if it can."""
    longest = max(job.shape.context for job in jobs)
    if not (seating := seat_under(jobs, inventory, longest)).unseated:
        return seating
    cap = longest_context(longest, lambda length: not seat_under(jobs, inventory, length).unseated)
    seating = seat_under(jobs, inventory, cap or _CONTEXT_STEP)
    if not seating.unseated and len(jobs) > 1:
        seating.bookings[:] = [_lengthened(booking, seating.pool) for booking in seating.bookings]
    return seating


def seat_off_the_cpu_if_possible(jobs: Sequence[Job], inventory: Inventory) -> Seating:
    """Where both are candidates, a longer context is no reason to leave the GPUs."""
    all_tiers = [job.tiers for job in jobs]
    for job in jobs:
        job.tiers = [tier for tier in job.tiers if tier[0].backend != "cpu"] or job.tiers
    seating = seat_least(jobs, inventory)
    if not seating.unseated or all_tiers == [job.tiers for job in jobs]:
        return seating
    for job, tiers in zip(jobs, all_tiers, strict=True):
        job.tiers = tiers
    return seat_least(jobs, inventory)


def _size_bytes(job: Job) -> float:
    bits = job.shape.quantization.bits if job.shape.quantization else 16
    return job.shape.stored_bytes or job.shape.num_params * bits / 8


def _taken(booking: Booking, pool: Pool) -> Booking:
    for seat in booking.seats:
        pool.take(seat)
    return booking


def _lengthened(booking: Booking, pool: Pool) -> Booking:
    job = booking.job
    if job.fixed_context or booking.layout.context == job.shape.context:
        return booking
    for seat in booking.seats:
        pool.release(seat)
    context = longest_context(job.shape.context, lambda length: bool(book(job, pool, length))) or 0
    longer = book(job, pool, context) if context > booking.layout.context else None
    return _taken(longer or booking, pool)


def add_replicas(seating: Seating) -> None:
    """Empty devices go to the models that have the fewest."""
    pool = seating.pool
    active = [
        booking
        for booking in seating.bookings
        if not (booking.job.runtime.replicas or booking.job.runtime.leave_headroom)
    ]
    while active:
        empty = {d.id for booking in active for d in booking.layout.tier if pool.is_empty(d)}
        fair_count = (len(empty) + sum(booking.device_count for booking in active)) // len(active)
        active.sort(key=lambda booking: booking.device_count)
        exhausted = []
        for booking in active:
            count = before = booking.device_count
            if count >= fair_count and booking is not active[0]:
                continue
            for seat in replace(booking.layout, shares_cards=False).seats(booking.job, pool):
                if count > before and count + len(seat.rooms) > fair_count:
                    break
                pool.take(seat)
                booking.seats.append(seat)
                count += len(seat.rooms)
            if count == before:
                exhausted.append(id(booking))
        active = [booking for booking in active if id(booking) not in exhausted]


def grow_caches(seating: Seating) -> None:
    """What a device has left is divided among its replicas.

    One that must leave room gets what --concurrency asks, or else as much again as its weights.
    """
    pool = seating.pool
    waiting = Counter(d.id for b in seating.bookings for seat in b.seats for d in seat.devices)
    on_host = sum(d.shared_memory for b in seating.bookings for s in b.seats for d in s.devices)

    def widened(seat: Seat, is_sparing: bool) -> Seat:
        rooms = []
        for device, share in zip(seat.devices, seat.fit.device_memory, strict=True):
            more_bytes = pool.room(device).free_bytes // waiting[device.id]
            if device.shared_memory:
                more_bytes = min(more_bytes, pool.host_bytes // on_host)
            if is_sparing:
                more_bytes = min(more_bytes, share.weights_bytes)
            rooms.append(DeviceBudget(device, share.total_bytes + more_bytes))
        return replace(seat, rooms=tuple(rooms))

    # llama.cpp takes no more than it needs, so it goes first and leaves the rest to the others.
    for booking in sorted(seating.bookings, key=lambda booking: booking.job.engine != "llamacpp"):
        job, wanted = booking.job, booking.job.runtime.concurrency or 1
        seats = [
            widened(seat, job.runtime.leave_headroom and wanted == 1) for seat in booking.seats
        ]
        capacities = [capacity(job, seat, wanted, _host_allowance(seat)) for seat in seats]
        fill = wanted == 1 or not job.runtime.leave_headroom
        for index, contexts in enumerate(levelled(capacities, wanted)):
            least, grown = booking.seats[index], holding(job, seats[index], contexts, fill=fill)
            if not grown.fit.shortfall_bytes:
                pool.release(least)
                pool.take(grown)
                booking.seats[index] = grown
            waiting.subtract(device.id for device in least.devices)
            on_host -= sum(device.shared_memory for device in least.devices)


def _host_allowance(seat: Seat) -> int:
    return seat.fit.host_bytes + sum(r.free_bytes for r in seat.rooms if r.device.shared_memory)

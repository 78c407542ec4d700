"""The ways in which one model could be seated on what is free."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from berth.engines.base.memory import CapacityRequest, DeviceBudget, find_largest
from berth.hardware.inventory import Device
from berth.planner.candidates import SHORT_CONTEXT, Job
from berth.planner.memory_pool import Pool, Seat
from berth.planner.plan import DeviceBackend, ParallelConfig
from berth.planner.topology import linked
from berth.utils.units import ceil_div


@dataclass(frozen=True)
class Layout:
    """A rule for making seats: on each kind of card, the first of the splits that fits."""

    tier: tuple[Device, ...]
    splits: tuple[ParallelConfig, ...]
    context: int
    shares_cards: bool  # with other models

    def seats(self, job: Job, pool: Pool) -> Iterator[Seat]:
        """Each holds one context. They fit all at once, and the pool is left as it is."""
        rooms = [pool.room(d) for d in self.tier if self.shares_cards or pool.is_empty(d)]
        on_cpu = self.tier[0].backend == "cpu"
        offered = self._on_cpus(job, rooms) if on_cpu else self._on_cards(job, rooms)
        host_bytes = pool.host_bytes
        for seat in offered:
            if seat.host_bytes <= host_bytes:
                host_bytes -= seat.host_bytes
                yield seat

    def _seat(
        self, job: Job, route: DeviceBackend, rooms: Sequence[DeviceBudget], split: ParallelConfig
    ) -> Seat | None:
        # A context that is cut anyway is not worth stages for a few tokens more.
        is_cut = not job.fixed_context and SHORT_CONTEXT < self.context < job.shape.context
        alike = len({job.kinds.get(room.device.id) for room in rooms}) == 1
        if is_cut and alike and split in job.needless_splits:
            return None
        demand = CapacityRequest(split, self.context)
        fit = job.fit(route, rooms, demand)
        return None if fit.shortfall_bytes else Seat(route, tuple(rooms), demand, fit)

    def _on_cpus(self, job: Job, rooms: Sequence[DeviceBudget]) -> Iterator[Seat]:
        """One for each node, or more in turn if more replicas were asked for."""
        turns = ceil_div(job.runtime.replicas or 1, len(rooms) or 1)
        for _ in range(turns if ParallelConfig() in self.splits else 0):
            for room in rooms:
                part = replace(room, free_bytes=room.free_bytes // turns)
                if seat := self._seat(job, job.routes[room.device.id][0], [part], ParallelConfig()):
                    yield seat

    def _on_cards(self, job: Job, rooms: Sequence[DeviceBudget]) -> Iterator[Seat]:
        left = {room.device.id: room for room in rooms}
        freely = job.sizer.spreads_freely
        like = [(self._alike, split) for split in self.splits if not job.runtime.spread]
        unlike = [(self._unlike, split) for split in self.splits if split.tensor == 1]
        steps = like + unlike
        for find, split in sorted(steps, key=lambda step: step[1].size) if freely else steps:
            if len(left) < split.size:
                continue
            served = set()
            for seat in find(job, list(left.values()), split):
                for device in seat.devices:
                    del left[device.id]
                    served.add(job.kinds[device.id])
                yield seat
            # What is over does not get a slower split, unless a number was asked for.
            if served and not freely and not job.runtime.replicas:
                left = {key: room for key, room in left.items() if job.kinds[key] not in served}

    def _alike(
        self, job: Job, rooms: Sequence[DeviceBudget], split: ParallelConfig
    ) -> Iterator[Seat]:
        kinds: dict[tuple[int, DeviceBackend], list[DeviceBudget]] = defaultdict(list)
        for room in rooms:
            if split.size == 1 or not room.device.is_slice:
                kinds[job.kinds[room.device.id], job.routes[room.device.id][0]].append(room)
        for (_, route), members in sorted(kinds.items(), key=lambda item: item[0][0]):
            if len(members) < split.size:
                continue
            sizes = {(room.device.memory_bytes, room.free_bytes): room for room in members}
            enough = {
                k for k, r in sizes.items() if self._seat(job, route, [r] * split.size, split)
            }
            able = [r for r in members if (r.device.memory_bytes, r.free_bytes) in enough]
            # Stages are formed first, as it is within them that the links matter most.
            stages = linked(able, split.tensor if split.tensor > 1 else split.size)
            ordered = list(chain.from_iterable(stages))
            for start in range(0, len(ordered) - split.size + 1, split.size):
                if seat := self._seat(job, route, ordered[start : start + split.size], split):
                    yield seat

    def _unlike(
        self, job: Job, rooms: Sequence[DeviceBudget], split: ParallelConfig
    ) -> Iterator[Seat]:
        """Stages on any cards that one build reaches, the roomiest first."""
        position = {room.device.id: index for index, room in enumerate(rooms)}
        rooms = [room for room in rooms if split.size == 1 or not room.device.is_slice]
        rooms.sort(key=lambda room: -room.free_bytes)
        taken: set[str] = set()
        for route in dict.fromkeys(r for room in rooms for r in job.routes[room.device.id]):
            reached = [r for r in rooms if route in job.routes[r.device.id]]
            reached = [room for room in reached if room.device.id not in taken]
            for start in range(0, len(reached) - split.size + 1, split.size):
                group = reached[start : start + split.size]
                group.sort(key=lambda room: position[room.device.id])
                if not (seat := self._seat(job, route, group, split)):
                    break
                taken.update(device.id for device in seat.devices)
                yield seat


def layouts(job: Job, pool: Pool, context: int, frugal: bool = False) -> Iterator[Layout]:
    """Those with a seat at all: the best first, or those with the fewest devices."""
    splits = sorted(job.splits, key=lambda split: split.size * frugal)
    for tier in job.tiers:
        for shares_cards in (False, True) if not all(map(pool.is_empty, tier)) else (False,):
            layout = Layout(tier, tuple(splits), context, shares_cards)
            while first := next(layout.seats(job, pool), None):
                yield layout
                later = layout.splits[layout.splits.index(first.demand.parallel) + 1 :]
                layout = replace(layout, splits=later)


def capacity(job: Job, seat: Seat, most: int, host_bytes: int) -> int:
    """How many contexts, up to `most`, the seat's rooms could hold with so much of the host."""

    def holds(contexts: int) -> bool:
        wider = holding(job, seat, contexts)
        return not wider.fit.shortfall_bytes and wider.host_bytes <= host_bytes

    return find_largest(seat.demand.contexts, most, holds) or seat.demand.contexts


def holding(job: Job, seat: Seat, contexts: int, *, fill: bool = False) -> Seat:
    demand = replace(seat.demand, contexts=contexts, fill=fill)
    return replace(seat, demand=demand, fit=job.fit(seat.route, seat.rooms, demand))


def levelled(capacities: Sequence[int], total: int) -> list[int]:
    """At least one each and `total` in all, as evenly as the capacities allow."""
    counts = [0] * len(capacities)
    for done, index in enumerate(sorted(range(len(counts)), key=capacities.__getitem__)):
        counts[index] = max(1, min(capacities[index], ceil_div(total, len(counts) - done)))
        total -= counts[index]
    return counts


def fewest_seats(job: Job, pool: Pool, offered: Iterable[Seat]) -> list[Seat] | None:
    """Enough of them for --replicas and --concurrency, or None."""
    replicas, wanted = job.runtime.replicas, job.runtime.concurrency or 1
    seats: list[Seat] = []
    capacities: list[int] = []
    held, host_bytes = 0, pool.host_bytes
    for seat in islice(offered, replicas):
        fair_bytes = host_bytes // (replicas - len(seats) if replicas else 1)
        capacities.append(capacity(job, seat, wanted, max(fair_bytes, seat.host_bytes)))
        host_bytes -= holding(job, seat, capacities[-1]).host_bytes
        held += capacities[-1]
        seats.append(seat)
        if held >= wanted and len(seats) >= (replicas or 1) and host_bytes >= 0:
            counts = levelled(capacities, wanted)
            return [holding(job, each, n) for each, n in zip(seats, counts, strict=True)]
    return None

"""When nothing fits: by how much, and what would. Every remedy is planned before it is offered."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from berth.checkpoints.quantisation import AWQ, FP8
from berth.errors import InputError
from berth.hardware.inventory import Device, Inventory, Links
from berth.planner.inputs import Build, ModelRequest
from berth.planner.job import SHORTEST_CONTEXT, Job, named
from berth.planner.layouts import capacity, layouts
from berth.planner.memory.sizer import Demand, Fit, Room, largest
from berth.planner.plan import Route, Split
from berth.planner.seating import Seating, seat_least
from berth.settings.flags import Flags
from berth.units import counted, size_text

_MOST_MORE_CARDS = 63


def refusal(
    seating: Seating,
    requests: Sequence[ModelRequest],
    inventory: Inventory,
    builds: Sequence[Build],
) -> InputError:
    job = seating.unseated
    assert job
    beside = ", ".join(booking.job.name for booking in seating.bookings[:3])
    beside += " and the others" * (len(seating.bookings) > 3)
    lines = [f"{job.name} does not fit{beside and f' beside {beside}'}. {_gap(job, seating)}"]
    remedies = list(_Trials(job, requests, inventory, builds).remedies())
    lines += [f"{'Any' if remedies[1:] else 'This'}{' of these' * bool(remedies[1:])} would fit:"]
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
        )
        return f"The best layout holds {min(held, wanted - 1)} of the {wanted} contexts, {at}."

    attempts = [
        (job.fit(route, rooms, Demand(split, context)), rooms, split)
        for route, rooms, split in _roomiest_groups(job, seating)
    ]
    if not attempts:
        count = sum(device.backend != "cpu" for device in job.tiers[-1])
        return f"{job.splits[0]} takes {job.splits[0].size} like GPUs; {count} can be used here."
    fit, rooms, split = min(attempts, key=lambda attempt: attempt[0].short_bytes)
    if not fit.short_bytes:
        needed, free = size_text(fit.host_bytes), size_text(pool.host_bytes)
        return f"It also keeps {needed} in the host's memory, of which {free} is free."
    where = named([room.device for room in rooms]) + (f" ({split})" if split.size > 1 else "")
    return (
        f"On {where} it is {size_text(fit.short_bytes)} short: {_needs(fit, rooms, job, context)}."
    )


def _needs(fit: Fit, rooms: Sequence[Room], job: Job, context: int) -> str:
    weights, overhead, cache = (
        size_text(sum(getattr(share, part) for share in fit.shares))
        for part in ("weights_bytes", "overhead_bytes", "kv_bytes")
    )
    tokens = job.runtime.kv_tokens or context
    cached = f"a cache of {'' if job.fixed_context or job.runtime.kv_tokens else 'even '}{tokens:,}"
    free = size_text(sum(room.free_bytes for room in rooms))
    return (
        f"weights take {weights}, overhead {overhead} and {cached} tokens {cache}, with {free} free"
    )


def _roomiest_groups(job: Job, seating: Seating) -> Iterator[tuple[Route, list[Room], Split]]:
    sets: dict[tuple[Route, object], list[Room]] = defaultdict(list)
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


class _Trials:
    def __init__(
        self,
        job: Job,
        requests: Sequence[ModelRequest],
        inventory: Inventory,
        builds: Sequence[Build],
    ) -> None:
        self._job = job
        self._request = next(request for request in requests if request.name == job.name)
        self._request = replace(self._request, runtime=job.runtime)
        self._others = [request for request in requests if request.name != job.name]
        self._inventory = inventory
        self._builds = builds

    def _reach(
        self,
        request: ModelRequest | None = None,
        machine: tuple[Inventory, Sequence[Build]] | None = None,
        **settings: Any,
    ) -> int | None:
        """The context that it would get."""
        request = request or self._request
        request = replace(request, runtime=replace(request.runtime, **settings))
        inventory, builds = machine or (self._inventory, self._builds)
        try:
            jobs = [Job(each, inventory, builds) for each in (request, *self._others)]
        except InputError:
            return None
        seating = seat_least(jobs, inventory)
        contexts = (b.layout.context for b in seating.bookings if b.job is jobs[0])
        return None if seating.unseated else next(contexts)

    def _offer(self, remedy: str, context: int | None) -> Iterator[str]:
        if context:
            shorter = context < self._job.context_under(self._job.shape.context)
            yield remedy + (f", with a context of {context:,} tokens" if shorter else "")

    def remedies(self) -> Iterator[str]:
        yield from self._other_settings()
        yield from self._smaller_weights()
        yield from self._more_cards()
        job, runtime = self._job, self._job.runtime
        if any(device.backend != "cpu" for device in job.tiers[0]):
            yield from self._offloading()
            on_cpu = self._reach(
                devices=("cpu",), backend=None, spread=False, replicas=None, pipeline_parallel=None
            )
            yield from self._offer("--device cpu, which is far slower", on_cpu)
        if runtime.devices or runtime.excluded:
            anywhere = self._reach(devices=(), excluded=(), spread=False)
            yield from self._offer("letting Berth choose the devices", anywhere)

    def _other_settings(self) -> Iterator[str]:
        job, runtime = self._job, self._job.runtime
        if job.fixed_context and (context := self._reach(context=None, own_context=False)):
            yield f"a shorter context: --context {context}"
        for name in ("replicas", "concurrency", "kv_tokens"):
            least = job.context_under(SHORTEST_CONTEXT) if name == "kv_tokens" else 1

            def holds(count: int, name: str = name) -> bool:
                fewer: dict[str, Any] = {name: count}
                return bool(self._reach(**fewer))

            if count := largest(least, (getattr(runtime, name) or 0) - 1, holds):
                yield f"--{name.replace('_', '-')} {count}"
        if (runtime.tensor_parallel or runtime.pipeline_parallel) and not runtime.spread:
            free = self._reach(tensor_parallel=None, pipeline_parallel=None)
            yield from self._offer("leaving out --tensor-parallel and --pipeline-parallel", free)
        if runtime.precision == "float32":
            yield from self._offer("leaving out --precision float32", self._reach(precision=None))
        if flags := job.sizer.smaller_cache:
            yield from self._offer(f"an 8-bit cache: --engine-args '{flags}'", self._with(flags))

    def _with(self, flags: str, **settings: Any) -> int | None:
        items = self._job.runtime.engine_args.items + Flags.parse(flags).items
        return self._reach(engine_args=Flags(items), **settings)

    def _smaller_weights(self) -> Iterator[str]:
        shape, request = self._job.shape, self._request
        if shape.format == "gguf":
            percent = largest(
                15,
                99,
                lambda part: bool(self._reach(replace(request, shape=shape.scaled(part / 100)))),
            )
            if percent:
                size = size_text(shape.stored_bytes * percent / 100)
                yield f"a more tightly quantised GGUF, of under {size}"
        elif self._job.engine == "vllm":
            for scheme, words in ((FP8, "FP8"), (AWQ, "4-bit AWQ or GPTQ")):
                if scheme.bits < 0.9 * (shape.quantisation.bits if shape.quantisation else 16):
                    smaller = replace(request, shape=replace(shape, quantisation=scheme))
                    yield from self._offer(
                        f"a checkpoint quantised to {words}", self._reach(smaller)
                    )

    def _offloading(self) -> Iterator[str]:
        """Leaves room for a context that is of some use."""
        choices, context = self._job.sizer.offloads(), self._job.context_under(16384)
        best = largest(0, len(choices) - 1, lambda i: bool(self._with(choices[i], context=context)))
        if best is not None:
            flags = f"--engine-args '{choices[best]}' --context {context}"
            yield f"keeping part of it on the CPU, which is slower: {flags}"

    def _more_cards(self) -> Iterator[str]:
        job = self._job
        cards = [d for tier in job.tiers for d in tier if not d.shared_memory and not d.is_slice]
        if not cards or job.runtime.spread:
            return
        card = max(cards, key=lambda device: device.memory_bytes)
        wanted, first = job.context_under(job.shape.context), None
        for count in range(1, _MOST_MORE_CARDS + 1):
            inventory, builds, ids = self._enlarged(card, count)
            devices = job.runtime.devices and (*job.runtime.devices, *ids)
            context = self._reach(None, (inventory, builds), devices=devices)
            if context and (not first or context == wanted):
                yield from self._offer(f"{counted(count, 'more card')} like {card.name}", context)
                first = first or count
            if context == wanted or (first and count >= first + 8):
                return

    def _enlarged(self, card: Device, count: int) -> tuple[Inventory, list[Build], list[str]]:
        numbers = range(100_000, 100_000 + count)
        blank = replace(card, free_bytes=card.memory_bytes, uuid=None, aliases=(), links=Links())
        added = [replace(blank, id=f"{card.backend}:{number}") for number in numbers]
        builds = []
        for build in self._builds:
            own = [name for name, device_id in build.device_names.items() if device_id == card.id]
            names = {
                f"{name.rstrip('0123456789')}{number}": device.id
                for name in own
                for number, device in zip(numbers, added, strict=True)
            }
            builds.append(replace(build, device_names={**build.device_names, **names}))
        inventory = replace(self._inventory, devices=(*self._inventory.devices, *added))
        return inventory, builds, [device.id for device in added]

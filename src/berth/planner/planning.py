"""The planner's one entry."""

from collections.abc import Sequence

from berth.hardware.inventory import Inventory
from berth.planner.allocation import add_replicas, grow_caches, seat_off_the_cpu_if_possible
from berth.planner.candidates import Job
from berth.planner.cores import Cores, share_cores
from berth.planner.explain import reasons
from berth.planner.explain.alternatives import alternatives
from berth.planner.explain.refusal import refusal
from berth.planner.inputs import EngineInstall, Machine, ModelRequest
from berth.planner.memory_pool import Seat
from berth.planner.plan import ModelPlan, Plan, ReplicaPlan


def make_plan(
    requests: Sequence[ModelRequest],
    machine: Machine | Inventory,
    builds: Sequence[EngineInstall] = (),
) -> Plan:
    """Raises InputError, with advice, if they do not all fit. Their names must differ."""
    inventory, builds = (
        (machine.inventory, machine.installs) if isinstance(machine, Machine) else (machine, builds)
    )
    jobs = [Job(request, inventory, builds) for request in requests]
    seating = seat_off_the_cpu_if_possible(jobs, inventory)
    if seating.unseated:
        raise refusal(seating, requests, inventory, builds)
    add_replicas(seating)
    grow_caches(seating)

    bookings = sorted(seating.bookings, key=lambda booking: jobs.index(booking.job))
    order = {device.id: index for index, device in enumerate(inventory.devices)}
    for booking in bookings:
        booking.seats.sort(key=lambda seat: order.get(seat.devices[0].id, 0))
    seats = [(seat, booking.job.runtime.threads) for booking in bookings for seat in booking.seats]
    cores, warnings = share_cores(inventory.cpu, seats)
    spare_host_bytes = seating.pool.host_bytes // len(seats)
    handed_out = iter(cores)
    models = [
        ModelPlan(
            booking.job.name,
            booking.job.engine,
            booking.layout.context,
            tuple(_replica(seat, next(handed_out), spare_host_bytes) for seat in booking.seats),
            tuple(dict.fromkeys(reasons.choices(booking, alone=len(jobs) == 1))),
            alternatives(booking, seating.pool),
        )
        for booking in bookings
    ]
    cautions = [caution for booking in bookings for caution in reasons.cautions(booking)]
    warnings = list(dict.fromkeys([*cautions, *inventory.warnings, *warnings]))
    return Plan(inventory, tuple(models), reasons.unused(inventory, bookings), tuple(warnings))


def _replica(seat: Seat, cores: Cores, spare_host_bytes: int) -> ReplicaPlan:
    fit = seat.fit
    return ReplicaPlan(
        device_backend=seat.route,
        devices=seat.devices,
        parallel=seat.demand.parallel,
        context=seat.demand.context,
        threads=cores.threads,
        cpus=cores.cpus,
        device_memory=fit.device_memory,
        host_bytes=fit.host_bytes,
        spare_host_bytes=spare_host_bytes,
        kv_tokens=fit.kv_tokens,
        full_contexts=fit.full_contexts,
        max_num_seqs=fit.max_num_seqs,
        flags=fit.flags,
        tuning_env=fit.tuning_env,
    )


def fits(requests: Sequence[ModelRequest], machine: Machine) -> bool:
    """Whether the models fit. It is much faster than a failed `make_plan`, which seeks remedies."""
    jobs = [Job(request, machine.inventory, machine.installs) for request in requests]
    return not seat_off_the_cpu_if_possible(jobs, machine.inventory).unseated

"""The models on this machine: which are loaded, and who gives way to whom."""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from berth.config.serve_config import ServeConfig, apply_load_options, recipe_for_load
from berth.controller.eviction import select_victims
from berth.controller.failures import startup_error
from berth.controller.incremental import IncrementalPlanner, ModelSpec
from berth.controller.instance import ModelInstance
from berth.controller.manager import ManagedModel, ModelManager, ModelStatus
from berth.controller.pool import ReplicaPool
from berth.controller.prepare import PreparedPlan
from berth.controller.replica import ReplicaContext
from berth.controller.threads import run_in_daemon_thread
from berth.engines import ADAPTERS, dialect_for
from berth.errors import BerthError, InputError
from berth.hardware.inventory import Device
from berth.planner.memory_pool import cpu_as_device
from berth.planner.plan import ModelPlan
from berth.protocol.errors import ApiError
from berth.utils.units import pluralize

_USUAL_IDLE_SECONDS = 300  # of a model that was loaded on demand
_GRACE_SECONDS = 5  # for a busy model to fall idle, before new requests are held back from it
_RETRY_SECONDS = 5  # after a load has failed


class _Withdrawn(Exception):
    """New terms have failed, and the old ones stand."""


@dataclass(eq=False)
class _Tenant:
    lease: ModelSpec
    number: int
    is_configured: bool
    idle_seconds: float | None = None
    stay: ModelInstance | None = None  # that new requests go to
    failure: tuple[float, ApiError] | None = None
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)


class LocalModelManager(ModelManager):
    """It alone writes `entries`, which has each model as a request would find it."""

    def __init__(
        self,
        order: ServeConfig,
        placement: PreparedPlan,
        entries: list[ManagedModel],
        around: ReplicaContext,
    ) -> None:
        self._order, self._first = order, placement
        self._entries = entries
        self._around = replace(around, on_change=self._on_change)
        self._on_outer_change = around.on_change
        self._placer = IncrementalPlanner(order, placement)
        self._tenants: dict[str, _Tenant] = {}
        self._stays: list[ModelInstance] = []  # that hold memory
        self._numbers = itertools.count(1)
        self._cards: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._door = asyncio.Lock()  # room is made for one model at a time, in order of asking
        self._vacated = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    def open(self) -> None:
        first = self._first
        for recipe, plan, served in zip(
            self._order.recipes, first.models, first.served, strict=True
        ):
            tenant = _Tenant(
                ModelSpec(recipe, served, plan, first.builds), next(self._numbers), True
            )
            tenant.idle_seconds = _USUAL_IDLE_SECONDS if plan.on_demand else None
            self._tenants[plan.name] = tenant
        for tenant in self._tenants.values():
            if not tenant.lease.plan.on_demand:
                tenant.stay = stay = ModelInstance(tenant.lease, self._on_vacant)
                stay.ready.set_result(self._launch(tenant, stay, tenant.lease))
                self._spawn(self._start_idling(stay))
        self._publish()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(stay.stop() for stay in self._stays))

    @contextlib.asynccontextmanager
    async def hold(self, model: ManagedModel) -> AsyncIterator[ManagedModel]:
        while True:
            tenant = self._tenant(model)
            stay = tenant.stay or self._summon(tenant)
            most = max(1, model.config.max_queue(self._order.server))
            if not stay.ready.done() and stay.users >= most:
                message = f"{stay.name} is loading, and {most} requests are waiting already."
                raise ApiError(message, status=429, code="overloaded", retry_after_seconds=5)
            with stay.held():
                try:
                    loaded = await asyncio.shield(stay.ready)
                except _Withdrawn:
                    continue
                yield loaded
                return

    def presence(self, model: ManagedModel) -> ModelStatus:
        tenant = self._tenants[model.plan.name]
        error = tenant.failure and str(tenant.failure[1])
        if not (stay := tenant.stay):
            is_here = any(each.name == model.plan.name for each in self._stays)
            return ModelStatus("unloading" if is_here else "unloaded", last_error=error)
        if not stay.settled.is_set():
            return ModelStatus("loading", stay.users, last_error=error)
        return ModelStatus(
            "loaded", 0, 0 if stay.users else time.monotonic() - stay.last_used, error
        )

    def devices(self) -> Mapping[Device, str | None]:
        inventory, unused = self._first.inventory, self._first.unused
        return {d: unused.get(d.id) for d in (*inventory.devices, cpu_as_device(inventory.cpu))}

    def residents(self, listed: Sequence[ManagedModel]) -> Sequence[ManagedModel]:
        return [stay.model for stay in self._stays if stay.model]

    async def load(
        self, model: ManagedModel | str, name: str | None, options: Mapping[str, object]
    ) -> str:
        """A string is one that is not served yet. It goes on if its caller leaves."""
        work = (
            self._add(model, name, options)
            if isinstance(model, str)
            else self._change(model, options)
        )
        try:
            return str(await asyncio.shield(self._spawn(work)))
        except BerthError as error:
            raise ApiError(
                str(error), status=400 if isinstance(error, InputError) else 500
            ) from None

    async def unload(self, model: ManagedModel) -> None:
        tenant = self._tenant(model)
        async with tenant.changing:
            if not tenant.is_configured:
                self._tenants.pop(model.plan.name, None)
            if stay := tenant.stay:
                await asyncio.shield(self._retire(stay, "as asked"))
            self._publish()

    async def _add(self, source: str, name: str | None, options: Mapping[str, object]) -> str:
        recipe = await run_in_daemon_thread(
            partial(recipe_for_load, self._order, source, name, options)
        )
        lease = await run_in_daemon_thread(
            partial(self._placer.lease, recipe, None, self._pinned(None))
        )
        if taken := {name for entry in self._entries for name in entry.names} & {*recipe.names}:
            raise InputError(f"A model is called {min(taken)!r} already. Give another name.")
        tenant = self._tenants[lease.plan.name] = _Tenant(lease, next(self._numbers), False)
        try:
            await self._settle(self._summon(tenant))
        except ApiError:
            self._tenants.pop(lease.plan.name, None)
            self._publish()
            raise
        return lease.plan.name

    async def _change(self, model: ManagedModel, options: Mapping[str, object]) -> str:
        """The old replicas serve until the new are ready, if there is room for both."""
        tenant, name = self._tenant(model), model.plan.name
        async with tenant.changing:
            recipe, old = apply_load_options(tenant.lease.recipe, options), tenant.stay
            has_failed = old and old.model and old.model.pool.has_failed
            if recipe == tenant.lease.recipe and not has_failed:
                tenant.failure = None
                await self._settle(old or self._summon(tenant))
                return name
            lease = await run_in_daemon_thread(
                partial(self._placer.lease, recipe, tenant.lease, self._pinned(name))
            )
            stay, was_loaded = ModelInstance(lease, self._on_vacant), bool(tenant.stay)
            tenant.stay = tenant.stay or stay  # so that no request loads it on the old terms
            with stay.held():
                try:
                    await self._admit(tenant, stay)
                except Exception:
                    stay.ready.set_exception(_Withdrawn())
                    self._retire(stay, "as it did not start")
                    if was_loaded and not tenant.stay:
                        tenant.failure = None
                        self._summon(tenant)
                    raise
                old, tenant.lease = tenant.stay, lease
                tenant.stay = old if stay.leaving else stay
                self._publish()
            if old and old is not stay:
                await self._retire(old, "as its new replicas are ready")
        return name

    async def _settle(self, stay: ModelInstance) -> None:
        with stay.held():
            await asyncio.shield(stay.ready)
            await stay.settled.wait()

    def _tenant(self, model: ManagedModel) -> _Tenant:
        if tenant := self._tenants.get(model.plan.name):
            return tenant
        raise ApiError(f"{model.plan.name} has been unloaded.", status=404, code="model_not_found")

    def _pinned(self, but: str | None) -> list[ModelPlan]:
        stays = (t.stay for name, t in self._tenants.items() if name != but)
        return [s.model.plan for s in stays if s and s.model and s.lease.served.is_pinned]

    def _summon(self, tenant: _Tenant) -> ModelInstance:
        if tenant.failure and time.monotonic() - tenant.failure[0] < _RETRY_SECONDS:
            raise tenant.failure[1].with_traceback(None)
        tenant.stay = stay = ModelInstance(tenant.lease, self._on_vacant)
        self._publish()

        async def arrive() -> None:
            try:
                await self._admit(tenant, stay)
            except Exception as error:  # whatever it is, its requests must hear of it
                message = f"{stay.name} could not be loaded: {error}"
                refusal = ApiError(message, status=503, code="model_failed")
                tenant.failure = time.monotonic(), refusal
                stay.ready.set_exception(refusal)
                self._around.report(message)
                self._retire(stay, "as it did not start")

        self._spawn(arrive())
        return stay

    async def _admit(self, tenant: _Tenant, stay: ModelInstance) -> None:
        """Downloads it, makes room, and starts it."""
        lease = stay.lease
        await run_in_daemon_thread(
            partial(ADAPTERS[lease.plan.engine].download, lease.served.checkpoint)
        )
        async with self._door:
            if stay.is_abandoned:
                return
            victims, placed = await self._choose(stay)
            if tenant.stay in victims and not stay.leaving:  # its requests wait for the new ones
                tenant.stay = stay
            why = f"to make room for {stay.name}"
            await asyncio.gather(*(asyncio.shield(self._retire(victim, why)) for victim in victims))
            if stay.is_abandoned:
                return
            for warning in set(placed.warnings) - set(self._first.warnings):
                self._around.report(f"WARNING: {warning}")
            model = self._launch(tenant, stay, replace(lease, plan=placed.models[0]))
            self._publish()
        await stay.settled.wait()
        if stay.is_abandoned:
            return
        if not model.pool.has_been_ready:
            raise startup_error(stay.name, model.pool.replicas[-1].replica)
        tenant.failure = None
        stay.ready.set_result(model)
        self._on_vacant(stay)

    async def _choose(self, stay: ModelInstance) -> tuple[list[ModelInstance], PreparedPlan]:
        """Its own older replicas go first, then idle models, the least recently used first."""
        deadline, most = time.monotonic() + _GRACE_SECONDS, self._order.server.max_loaded

        def is_free(each: ModelInstance) -> bool:
            return bool(each.leaving) or each.name == stay.name

        def place_beside(others: list[ModelInstance]) -> PreparedPlan | None:
            if most and len({each.name for each in (*others, stay)}) > most:
                return None
            return self._placer.beside(stay.lease, [o.model.plan for o in others if o.model])

        while True:
            self._vacated.clear()
            residents = list(self._stays)
            candidates = [s for s in residents if is_free(s) or not s.lease.served.is_pinned]
            candidates.sort(key=lambda s: (not s.leaving, not is_free(s), s.users > 0, s.last_used))
            choice = await run_in_daemon_thread(
                partial(select_victims, residents, candidates, place_beside)
            )
            if not choice:
                raise InputError("There is no room for it beside the pinned models.")
            left_seconds = deadline - time.monotonic()
            if left_seconds <= 0 or all(is_free(each) or not each.users for each in choice[0]):
                return choice
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._vacated.wait(), left_seconds)

    def _launch(self, tenant: _Tenant, stay: ModelInstance, terms: ModelSpec) -> ManagedModel:
        plan, prefix = terms.plan, f"{tenant.number}." * (len(self._tenants) > 1)
        self._around.report(f"Starting {pluralize(len(plan.replicas), 'replica')} of {plan.name}.")
        self._stays.append(stay)
        return stay.launch(plan, terms.served, self._around, prefix, self._cards)

    def _retire(self, stay: ModelInstance, why: str) -> "asyncio.Task[None]":
        """It gets no new requests, and stops when it has finished those that it has."""

        async def leave() -> None:
            await stay.stop_when_vacant()
            if stay in self._stays:
                self._stays.remove(stay)
                self._around.report(f"Unloaded {stay.name}, {why}.")
            self._publish()

        if not stay.leaving:
            stay.leaving = self._spawn(leave())
            if (tenant := self._tenants.get(stay.name)) and tenant.stay is stay:
                tenant.stay = None
            self._publish()
        return stay.leaving

    async def _start_idling(self, stay: ModelInstance) -> None:
        await stay.settled.wait()
        self._on_vacant(stay)

    def _on_vacant(self, stay: ModelInstance) -> None:
        if stay.users:
            return
        self._vacated.set()
        tenant, served = self._tenants.get(stay.name), stay.lease.served
        seconds = served.idle_seconds or (tenant and tenant.idle_seconds)
        if seconds and stay.settled.is_set() and not (served.is_pinned or stay.leaving):
            if stay.idle_timer:
                stay.idle_timer.cancel()
            why = f"after {seconds:g} s idle"
            stay.idle_timer = asyncio.get_running_loop().call_later(
                seconds, self._retire, stay, why
            )

    def _on_change(self) -> None:
        self._on_outer_change()
        for stay in self._stays:  # so that the next request starts it afresh
            is_first = stay.model and any(stay.model.plan is plan for plan in self._first.models)
            if stay.model and not is_first and stay.ready.done() and stay.model.pool.has_failed:
                self._retire(stay, "as its replicas have failed")

    def _publish(self) -> None:
        def entry(tenant: _Tenant) -> ManagedModel:
            plan, served = tenant.lease.plan, tenant.lease.served
            if not tenant.stay or not (model := tenant.stay.model):
                return ManagedModel(
                    plan, served, ReplicaPool(plan.name, [], 0), dialect_for(plan, served), True
                )
            return replace(
                model, load_on_demand=all(model.plan is not p for p in self._first.models)
            )

        self._entries[:] = map(entry, self._tenants.values())

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

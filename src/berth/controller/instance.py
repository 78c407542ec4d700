"""One loading of a model, from when it is wanted until its replicas have stopped."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from berth.controller.incremental import ModelSpec
from berth.controller.manager import ManagedModel
from berth.controller.pool import ReplicaPool
from berth.controller.replica import LocalReplica, ReplicaContext
from berth.engines import dialect_for
from berth.engines.base.adapter import ServedModelConfig
from berth.planner.plan import ModelPlan


class ModelInstance:
    def __init__(self, lease: ModelSpec, on_vacant: Callable[["ModelInstance"], None]) -> None:
        self.lease = lease
        self.name = lease.plan.name
        self.model: ManagedModel | None = None  # once it has been launched
        self.ready: asyncio.Future[ManagedModel] = asyncio.get_running_loop().create_future()
        self.ready.add_done_callback(lambda done: done.cancelled() or done.exception())
        self.settled = asyncio.Event()  # a replica has been ready, or all have failed
        self.users = 0  # requests, those that wait for it among them
        self.last_used = time.monotonic()
        self.leaving: asyncio.Task[None] | None = None
        self.idle_timer: asyncio.TimerHandle | None = None
        self._on_vacant = on_vacant
        self._vacant = asyncio.Event()
        self._vacant.set()
        self._keepers: list[asyncio.Task[None]] = []

    @property
    def is_abandoned(self) -> bool:
        """No request has it, and none can come to."""
        return bool(self.leaving) and not self.users

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self.users += 1
        self._vacant.clear()
        if self.idle_timer:
            self.idle_timer.cancel()
        try:
            yield
        finally:
            self.users -= 1
            self.last_used = time.monotonic()
            if not self.users:
                self._vacant.set()
                self._on_vacant(self)

    def launch(
        self,
        plan: ModelPlan,
        served: ServedModelConfig,
        around: ReplicaContext,
        prefix: str,
        locks: Mapping[str, asyncio.Lock],
    ) -> ManagedModel:
        """vLLM measures a card as it starts, so replicas that share one take its lock in turn."""

        def on_change() -> None:
            rotation.dispatch()
            if rotation.has_been_ready or rotation.has_failed:
                self.settled.set()
            around.on_change()

        environ = {**around.environ, **served.ray_options.env_vars}
        own = replace(around, environ=environ, on_change=on_change)
        replicas = []
        for index, replica in enumerate(plan.replicas, 1):
            cards = sorted(set(replica.device_ids) - {"cpu"})
            title = f"replica {prefix}{index}"
            replicas.append(LocalReplica(title, replica, own, [locks[card] for card in cards]))
        rotation = ReplicaPool(plan.name, replicas, served.max_queue(around.service))
        self._keepers = [asyncio.create_task(replica.keep_alive()) for replica in replicas]
        self.model = ManagedModel(plan, served, rotation, dialect_for(plan, served))
        return self.model

    async def stop_when_vacant(self) -> None:
        await self._vacant.wait()
        await self.stop()

    async def stop(self) -> None:
        """Returns when its processes are gone, and so its memory is free."""
        if self.idle_timer:
            self.idle_timer.cancel()
        for task in self._keepers:
            if not task.cancelling():
                task.cancel()
        if self._keepers:
            await asyncio.wait(self._keepers)
        self.settled.set()
        for task in self._keepers:
            if not task.cancelled():
                task.result()

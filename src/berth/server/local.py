"""Brings the plan's replicas up on this machine, behind the gateway."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator

from berth.config.serve_config import ServeConfig
from berth.controller.failures import format_failure, startup_error
from berth.controller.local import LocalModelManager
from berth.controller.prepare import PreparedPlan, prepare_local
from berth.controller.replica import ReplicaContext
from berth.controller.threads import run_in_daemon_thread
from berth.server.http_server import HttpServer, Report
from berth.server.runners import Server


class LocalServer:
    def __init__(self, order: ServeConfig, report: Report) -> None:
        self._order = order
        self._report = report
        self.front = HttpServer(order.server, report)
        self._router = self.front.router
        self._announced: weakref.WeakSet[object] = weakref.WeakSet()
        self._settled = asyncio.Event()  # each model has been ready, has failed, or is on call
        self._tenancy: LocalModelManager | None = None

    async def start(self, *, need_all: bool) -> Server:
        """Returns when each model has a replica ready, or has failed beside one that has."""
        order, front, router = self._order, self.front, self._router
        await front.open_grpc()
        placement = await run_in_daemon_thread(self._prepare)
        await front.open_grpc(for_speech=placement.has_speech)
        around = ReplicaContext(
            order.server, order.environ, front.say, self._on_change, lambda: router.draining
        )
        router.lodging = self._tenancy = LocalModelManager(order, placement, router.entries, around)
        self._tenancy.open()
        for model in router.entries:
            if model.load_on_demand:
                front.announce(model, "loads on demand")
        self._on_change()
        await self._settled.wait()
        failed = [m for m in router.entries if not (m.load_on_demand or m.pool.has_been_ready)]
        if failed and (need_all or len(failed) == len(router.entries)):
            raise startup_error(failed[0].plan.name, failed[0].pool.replicas[-1].replica)
        return Server(front.url, front.ports, placement, front.grpc_port)

    async def stay(self) -> None:
        await asyncio.Event().wait()

    async def drain(self) -> None:
        await self.front.drain()

    async def stop_replicas(self) -> None:
        self._router.draining = True
        if self._tenancy:
            await self._tenancy.close()

    def _prepare(self) -> PreparedPlan:
        """Refuses what cannot run before downloading its weights."""
        placement = prepare_local(self._order)
        placement.complete(remote=False)
        self._report(f"{placement}\n")
        placement.complete(remote=True)
        return placement

    def _on_change(self) -> None:
        entries = self._router.entries
        for model in entries:
            for replica in (member.replica for member in model.pool.replicas):
                if (
                    replica.state == "ready"
                    and not model.load_on_demand
                    and self._is_news(model.pool)
                ):
                    self.front.announce(model, replica.description)
                # If it is the last of all to fail at the start, `start` says so.
                others_live = any(m.pool.has_been_ready or not m.has_failed for m in entries)
                if replica.state == "failed" and self._is_news(replica) and others_live:
                    self._report(format_failure(model.plan.name, replica))
        if all(m.load_on_demand or m.pool.has_been_ready or m.has_failed for m in entries):
            self._settled.set()

    def _is_news(self, subject: object) -> bool:
        is_new = subject not in self._announced
        self._announced.add(subject)
        return is_new


@contextlib.asynccontextmanager
async def open_local_server(order: ServeConfig, report: Report) -> AsyncIterator[LocalServer]:
    """The ports come first: a busy one fails at once, and pollers get 503 during a download."""
    gateway = LocalServer(order, report)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(gateway.front.close)
        stack.push_async_callback(gateway.stop_replicas)
        await gateway.front.listen()
        yield gateway

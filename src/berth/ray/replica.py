"""The actor behind each replica. It keeps one engine alive, on the devices that Ray gave it."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator
from dataclasses import asdict, replace
from typing import Any

import ray

from berth.config.serve_config import ServeConfig
from berth.controller.failures import startup_error
from berth.controller.prepare import PreparedPlan
from berth.controller.replica import LocalReplica, ReplicaContext
from berth.engines import dialect_for
from berth.engines.base.adapter import Endpoint
from berth.errors import BerthError
from berth.http.server import listen, serve_app
from berth.planner.plan import ReplicaPlan
from berth.ray.discovery import arrived
from berth.ray.failures import marked
from berth.ray.placement import place_replica
from berth.ray.proxy import ReplicaProxy
from berth.ray.remote import ReplicaStatus
from berth.ray.vllm_plugin import GROUP_VARIABLE

_ARRIVAL_SECONDS = 30  # from a lease to its request
_log = logging.getLogger("ray.serve")


class ReplicaActor:
    async def __init__(self, order: ServeConfig, planned: ReplicaPlan) -> None:  # type: ignore[misc]
        self._resources = contextlib.AsyncExitStack()
        self._address = ray.util.get_node_ip_address()
        self._name = order.recipes[0].names[0]
        try:
            await self._start(arrived(order), planned)
        except BerthError as error:
            await self._resources.aclose()
            raise marked(error, f"On node {self._address}") from None

    async def _start(self, order: ServeConfig, planned: ReplicaPlan) -> None:
        context = ray.get_runtime_context()
        given = map(str, context.get_accelerator_ids().get("GPU", ()))
        gpu_ids = sorted(given, key=lambda gpu_id: (len(gpu_id), gpu_id))
        placement = await asyncio.to_thread(_prepare, order, planned, gpu_ids)
        (plan,) = placement.models[0].replicas
        if planned.spans_nodes:
            group = {GROUP_VARIABLE: str(context.get_placement_group_id())}
            plan = replace(plan, env={**plan.env, **group, "RAY_ADDRESS": context.gcs_address})
        changed = asyncio.Event()
        around = ReplicaContext(order.server, order.environ, _log.info, changed.set, lambda: False)
        self._replica = replica = LocalReplica("its replica", plan, around)
        keeper = asyncio.create_task(replica.keep_alive())
        self._resources.push_async_callback(asyncio.wait, [keeper])
        self._resources.callback(keeper.cancel)
        while not replica.description:
            if replica.state in ("failed", "stopped"):
                raise startup_error(self._name, replica)
            changed.clear()
            await changed.wait()
        self._door = ReplicaProxy(replica, dialect_for(placement.models[0], placement.served[0]))
        listener: socket.socket = self._resources.enter_context(listen(self._address, 0))
        self._port = listener.getsockname()[1]
        await self._resources.enter_async_context(serve_app(self._door, listener))

    async def lease(self, replica: str) -> AsyncIterator[Endpoint]:
        """Lasts as long as one request, which Ray thereby counts, waits for, and sees die.

        `replica` is for the router. The request and its answer go through the door, not Ray.
        """
        with self._door.expecting() as visit:
            yield Endpoint(self._port, visit.key, self._address)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(visit.begun.wait(), _ARRIVAL_SECONDS)
                await visit.over.wait()

    async def wake(self) -> None:
        """Where there is no replica, a call that waits for one makes Ray start it."""

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Ray asks this once, as the replica starts, and the next one every few seconds."""
        return await self.record_routing_stats()

    async def record_routing_stats(self) -> dict[str, Any]:
        replica = self._replica
        return asdict(
            ReplicaStatus(
                replica.state,
                replica.answering,
                replica.description,
                replica.pid,
                replica.restarts,
                replica.failure,
                ray.get_runtime_context().get_node_id(),
                self._address,
                tuple(device.id for device in replica.plan.devices),
                replica.plan.kv_tokens,
            )
        )

    async def check_health(self) -> None:
        if self._replica.state in ("failed", "stopped"):
            raise marked(startup_error(self._name, self._replica), f"On node {self._address}")

    async def __del__(self) -> None:
        await self._resources.aclose()


def _prepare(order: ServeConfig, planned: ReplicaPlan, gpu_ids: list[str]) -> PreparedPlan:
    placement = place_replica(order, planned, gpu_ids)
    for remote in (False, True):
        placement.complete(remote=remote)
    return placement

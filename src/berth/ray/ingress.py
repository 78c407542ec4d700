"""The gateway, as the deployment on the head node."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ray import serve
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from berth.config.settings import ServerConfig
from berth.controller.manager import ManagedModel
from berth.controller.prepare import PreparedPlan
from berth.engines import dialect_for
from berth.errors import BerthError
from berth.ray.batching import BatchedStreams
from berth.ray.failures import marked
from berth.ray.remote import RayRotation, RelayDialect, Shape
from berth.server.http_server import HttpServer

_KEPT_LINES = 1000
_log = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class StatusUpdate:
    lines: list[str]  # since it was last asked
    ready: list[bool]  # for each model, whether it has had a replica
    url: str
    ports: list[int]
    grpc_port: int | None


class GatewayActor:
    async def __init__(  # type: ignore[misc]
        self,
        service: ServerConfig,
        placement: PreparedPlan,
        shapes: Sequence[Shape],
        handles: Sequence[DeploymentHandle[Any]],
        own_ports: bool,
    ) -> None:
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._front = front = HttpServer(service, self._report, behind_proxy=not own_ports)
        if not own_ports:
            front.app.add_middleware(BatchedStreams)
        self._announced: set[str] = set()
        self._tether: asyncio.Task[None] | None = None
        try:
            if own_ports:
                await front.listen()
            # Ray's gRPC proxy cannot take Triton's streams of requests.
            await front.open_grpc(for_speech=placement.has_speech)
        except BerthError as error:
            await front.close()
            raise marked(error, "On the head node") from None
        pairs = list(zip(shapes, handles, strict=True))
        for index, (model, served) in enumerate(
            zip(placement.models, placement.served, strict=True)
        ):
            may_sleep = model.replica_bounds and not model.replica_bounds[0]
            rotation = RayRotation(
                model.name,
                [(shape, handle) for shape, handle in pairs if shape.model == index],
                served.max_queue(service),
                service.start_seconds if may_sleep else None,
                front.say,
            )
            dialect = RelayDialect(dialect_for(model, served))
            front.router.entries.append(ManagedModel(model, served, rotation, dialect))

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._front.app

    def _report(self, line: str) -> None:
        _log.info(line)
        self._lines.append(line)

    async def news(self, lifeline: ActorHandle[Any], is_deployed: bool) -> StatusUpdate:
        """For `berth serve`. However that process ends, its actor does, and then all of this."""
        self._tether = self._tether or asyncio.create_task(_delete_after(lifeline))
        front = self._front
        for model in front.router.entries:
            descriptions = (member.replica.description for member in model.pool.replicas)
            # One that may scale to none may have done so before it was ever seen here.
            about = max(
                descriptions, default="starts on demand" * (is_deployed and model.is_available)
            )
            if model.plan.name not in self._announced and about:
                self._announced.add(model.plan.name)
                front.announce(model, about)
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        ready = [model.plan.name in self._announced for model in front.router.entries]
        return StatusUpdate(lines, ready, front.url, front.ports, front.grpc_port)

    async def drain(self) -> None:
        await self._front.drain()

    async def __del__(self) -> None:
        if self._tether:
            self._tether.cancel()
        await self._front.drain()
        await self._front.close()


async def _delete_after(lifeline: ActorHandle[Any]) -> None:
    name = serve.get_replica_context().app_name
    with contextlib.suppress(RayError):
        await lifeline.forever.remote()
    await asyncio.to_thread(serve.delete, name, _blocking=False)

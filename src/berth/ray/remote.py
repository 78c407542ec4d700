"""A replica on another node, as the gateway sees it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from berth.controller.engine_client import EngineClient, EngineUnavailable
from berth.controller.handle import ReplicaFailure, ReplicaState
from berth.engines.base.translate import RequestTranslator, TranslatedRequest
from berth.planner.plan import ReplicaPlan
from berth.protocol.reply import AnyRequest, Reply

RAY_ERRORS = (RayError, RayServeException)
_ADMIT_TIMEOUT_SECONDS = 30

RunningReplicas = Mapping[str, Mapping[str, Any]]  # each `ReplicaStatus` as a dict, by replica id

# By deployment name. Ray creates the request routers itself, so they can reach the gateway's pools
# only through a global. A gateway has its process to itself. Routers call from their own thread.
replica_listeners: dict[str, Callable[[RunningReplicas], object]] = {}


@dataclass(frozen=True)
class ReplicaDeployment:
    """A Ray Serve deployment of identical replicas of one model."""

    name: str
    model_name: str
    plan: ReplicaPlan


@dataclass(frozen=True)
class ReplicaStatus:
    """What a `ReplicaActor` reports about itself. See `ReplicaHandle` for most of the fields."""

    state: ReplicaState
    responsive: bool
    description: str
    pid: int | None
    restarts: int
    failure: ReplicaFailure | None
    node_info: Mapping[str, str]
    # The cluster's plan could not know these, since Ray chooses the node and the GPUs.
    device_ids: tuple[str, ...]
    kv_tokens: int


class RemoteClient:
    """A `ReplicaClient` that gets a token through Ray, and then calls the replica's proxy."""

    def __init__(self, handle: DeploymentHandle[Any], replica_id: str) -> None:
        self.closed = asyncio.Event()
        self._handle = handle
        self._replica_id = replica_id
        self._node_watches: set[asyncio.Task[None]] = set()

    async def wait_closed(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.closed.wait(), seconds)

    @contextlib.asynccontextmanager
    async def generate(
        self, request: AnyRequest, translated: TranslatedRequest
    ) -> AsyncIterator[Reply]:
        call: Any = self._handle.remote(replica_id=self._replica_id)
        try:
            async with asyncio.timeout(_ADMIT_TIMEOUT_SECONDS):
                endpoint = await anext(call)
        except BaseException as error:
            call.cancel()
            if isinstance(error, (*RAY_ERRORS, TimeoutError)):
                raise EngineUnavailable from error
            raise
        # The proxy's own client handles the engine's errors, so this one needs no knowledge of it.
        client = EngineClient(RequestTranslator(), endpoint)
        watch = asyncio.create_task(_close_on_failure(call, client))
        self._node_watches.add(watch)
        watch.add_done_callback(self._node_watches.discard)
        try:
            async with client.generate(request, translated) as reply:
                if reply.status == 502:  # The proxy has lost its engine.
                    raise EngineUnavailable
                yield reply
        finally:
            await client.close()


async def _close_on_failure(call: AsyncIterator[object], client: EngineClient) -> None:
    """A node that vanishes closes no connection, but Ray fails the calls that it was running."""
    try:
        await anext(call, None)
    except RAY_ERRORS:
        await client.close()


class RemoteReplica:
    """A `ReplicaHandle` that mirrors the latest status of a `ReplicaActor`."""

    def __init__(self, replica_id: str, plan: ReplicaPlan, handle: DeploymentHandle[Any]) -> None:
        self.name = f"replica {replica_id}"
        self.plan = plan
        self.client: RemoteClient | None = None
        self.state: ReplicaState = "starting"
        self.responsive = True
        self.description = ""
        self.failure: ReplicaFailure | None = None
        self.pid: int | None = None
        self.restarts = 0
        self.node_info: Mapping[str, str] = {}
        self._replica_id = replica_id
        self._handle = handle

    def update(self, fields: Mapping[str, Any]) -> None:
        """Take in a `ReplicaStatus`, given as a dict. It is empty until Ray has asked the actor."""
        if not fields:
            return
        status = ReplicaStatus(**fields)
        if status.state != "ready" or status.restarts != self.restarts:
            self.disconnect()
        if status.state == "ready" and not self.client:
            self.client = RemoteClient(self._handle, self._replica_id)
        self.state, self.responsive, self.pid = status.state, status.responsive, status.pid
        self.description, self.restarts = status.description, status.restarts
        self.failure = ReplicaFailure(**fields["failure"]) if status.failure else None
        self.node_info = status.node_info
        pairs = zip(self.plan.devices, status.device_ids, strict=True)
        devices = tuple(replace(device, id=device_id) for device, device_id in pairs)
        self.plan = replace(self.plan, devices=devices, kv_tokens=status.kv_tokens)

    def disconnect(self) -> None:
        if self.client:
            self.client.closed.set()
        self.client = None

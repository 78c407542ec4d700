"""A replica on another node, as the gateway sees it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from berth.controller.engine_client import EngineClient, EngineUnavailable, Payload, send_translated
from berth.controller.handle import ReplicaClient, ReplicaFailure, ReplicaHandle, ReplicaStatus
from berth.engines.base import ReplicaPlan, RequestTranslator, TranslatedRequest
from berth.protocol.reply import AnyRequest, Reply

RAY_ERRORS = (RayError, RayServeException)
_ADMIT_TIMEOUT_SECONDS = 30

RunningReplicas = Mapping[str, Mapping[str, Any]]  # from `export_status`, by replica id

# By deployment name. Ray creates the request routers itself, so they can reach the gateway's pools
# only through a global. A gateway has its process to itself. Routers call from their own thread.
replica_listeners: dict[str, Callable[[RunningReplicas], object]] = {}


@dataclass(frozen=True)
class ReplicaDeployment:
    """A Ray Serve deployment of identical replicas of one model."""

    name: str
    model_name: str
    plan: ReplicaPlan


Deployments = Sequence[tuple[ReplicaDeployment, DeploymentHandle[Any]]]


class RemoteClient(ReplicaClient):
    """Gets a token through Ray for each request, and then calls the replica's proxy."""

    def __init__(self, handle: DeploymentHandle[Any], replica_id: str) -> None:
        super().__init__()
        self._handle = handle
        self._replica_id = replica_id
        self._node_watches: set[asyncio.Task[None]] = set()

    def send(
        self, request: AnyRequest, translated: TranslatedRequest
    ) -> contextlib.AbstractAsyncContextManager[Reply]:
        return send_translated(self._post_payload, request, translated)

    @contextlib.asynccontextmanager
    async def _post_payload(self, route: str, payload: Payload) -> AsyncIterator[Reply]:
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
            async with client.post_payload(route, payload) as reply:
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


def export_status(replica: ReplicaHandle) -> dict[str, Any]:
    """Describe a replica in built-in types, for Ray to carry to `RemoteReplica.update`."""
    status = {field.name: getattr(replica, field.name) for field in fields(ReplicaStatus)}
    status["failure"] = replica.failure and asdict(replica.failure)
    # The cluster's plan could not know these, since Ray chooses the node and the GPUs.
    status["device_ids"] = [device.id for device in replica.plan.devices]
    status["kv_tokens"] = replica.plan.kv_tokens
    return status


class RemoteReplica(ReplicaHandle):
    """Mirrors the latest status of a `ReplicaActor`."""

    def __init__(self, replica_id: str, plan: ReplicaPlan, handle: DeploymentHandle[Any]) -> None:
        super().__init__(f"replica {replica_id}", plan)
        self._replica_id = replica_id
        self._handle = handle

    def update(self, status: Mapping[str, Any]) -> None:
        """Take in the result of `export_status`."""
        if status["state"] != "ready" or status["restarts"] != self.restarts:
            self.disconnect()
        if status["state"] == "ready" and not self.client:
            self.client = RemoteClient(self._handle, self._replica_id)
        for field in fields(ReplicaStatus):
            setattr(self, field.name, status[field.name])
        self.failure = status["failure"] and ReplicaFailure(**status["failure"])
        pairs = zip(self.plan.devices, status["device_ids"], strict=True)
        devices = tuple(replace(device, id=device_id) for device, device_id in pairs)
        self.plan = replace(self.plan, devices=devices, kv_tokens=status["kv_tokens"])

    def disconnect(self) -> None:
        if self.client:
            self.client.closed.set()
        self.client = None

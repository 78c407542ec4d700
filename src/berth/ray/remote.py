"""A model's replicas as the gateway sees them on a cluster. Ray says which there are."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from berth.controller.engine_client import EngineClient, EngineUnavailable
from berth.controller.pool import ReplicaPool
from berth.controller.replica import ReplicaFailure, ReplicaState
from berth.engines.base.translate import RequestTranslator, TranslatedRequest
from berth.planner.plan import ReplicaPlan
from berth.protocol.reply import AnyRequest, Reply
from berth.protocol.requests import GenerationRequest

Running = Mapping[str, Mapping[str, Any]]  # a replica's id -> its Condition, as a dict

_LEASE_SECONDS = 30
_listeners: dict[str, Callable[[Running], None]] = {}  # by deployment; a gateway has its process


def note_running(deployment: str, running: Running) -> None:
    """Ray's router calls this, on a thread of its own."""
    if listener := _listeners.get(deployment):
        listener(running)


@dataclass(frozen=True)
class Shape:
    deployment: str
    model: int  # its index in the plan
    plan: ReplicaPlan


@dataclass(frozen=True)
class ReplicaStatus:
    """What a replica says of itself, whenever Ray asks."""

    state: ReplicaState
    answering: bool
    description: str
    pid: int | None
    restarts: int
    failure: ReplicaFailure | None
    node_id: str
    address: str
    devices: tuple[str, ...]
    kv_tokens: int


class RelayDialect(RequestTranslator):
    """A request goes as it is, and is translated beside its engine."""

    def __init__(self, engines: RequestTranslator) -> None:
        self._engines = engines

    def translate(self, request: GenerationRequest) -> TranslatedRequest:
        self._engines.translate(request)  # what it refuses need not wait for a slot
        return TranslatedRequest(request.model_dump(exclude_unset=True))


class LeasedClient:
    """For one run of one replica's engine."""

    def __init__(self, handle: DeploymentHandle[Any], replica_id: str) -> None:
        self._handle = handle
        self._replica_id = replica_id
        self.gone = asyncio.Event()
        self._watches: set[asyncio.Task[None]] = set()

    async def wait_closed(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.gone.wait(), seconds)

    @contextlib.asynccontextmanager
    async def generate(self, request: AnyRequest, asked: TranslatedRequest) -> AsyncIterator[Reply]:
        lease: Any = self._handle.remote(replica=self._replica_id)
        try:
            async with asyncio.timeout(_LEASE_SECONDS):
                binding = await anext(lease)
        except BaseException as error:
            lease.cancel()
            if isinstance(error, RayError | RayServeException | TimeoutError):
                raise EngineUnavailable from error
            raise
        client = EngineClient(RequestTranslator(), binding)
        watch = asyncio.create_task(_close_if_lost(lease, client))
        self._watches.add(watch)
        watch.add_done_callback(self._watches.discard)
        try:
            async with client.generate(request, asked) as reply:
                if reply.status == EngineUnavailable().status:
                    raise EngineUnavailable
                yield reply
        finally:
            await client.close()


async def _close_if_lost(lease: AsyncIterator[object], client: EngineClient) -> None:
    """A node that vanishes closes no connection, but Ray fails the calls that it had."""
    try:
        await anext(lease, None)
    except (RayError, RayServeException):
        await client.close()


class RemoteReplica:
    def __init__(self, replica_id: str, shape: Shape, handle: DeploymentHandle[Any]) -> None:
        self.id = replica_id
        self.title = f"replica {replica_id}"
        self._shape = shape
        self._handle = handle
        self.plan = shape.plan
        self.client: LeasedClient | None = None
        self.state: ReplicaState = "starting"
        self.answering = True
        self.description = ""
        self.failure: ReplicaFailure | None = None
        self.pid: int | None = None
        self.restarts = 0
        self.node_info: Mapping[str, str] = {}

    def update(self, stats: Mapping[str, Any]) -> None:
        if not stats:  # Ray has not asked it yet
            return
        now = ReplicaStatus(**stats)
        if now.state != "ready" or now.restarts != self.restarts:
            self.retire()
        if now.state == "ready" and not self.client:
            self.client = LeasedClient(self._handle, self.id)
        self.state, self.answering, self.description = now.state, now.answering, now.description
        self.pid, self.restarts = now.pid, now.restarts
        self.failure = ReplicaFailure(**stats["failure"]) if now.failure else None
        self.node_info = {"node": now.address, "node_id": now.node_id}
        pairs = zip(self._shape.plan.devices, now.devices, strict=True)
        devices = tuple(replace(device, id=device_id) for device, device_id in pairs)
        self.plan = replace(self._shape.plan, devices=devices, kv_tokens=now.kv_tokens)

    def retire(self) -> None:
        if self.client:
            self.client.gone.set()
        self.client = None


class RayRotation(ReplicaPool):
    """Its members come and go, and it never gives up, since Ray does not."""

    def __init__(
        self,
        name: str,
        shapes: Sequence[tuple[Shape, DeploymentHandle[Any]]],
        max_queue: int,
        wake_seconds: float | None,
        say: Callable[[str], None],
    ) -> None:
        """`wake_seconds` is given if it may scale to no replica: how long a request then waits."""
        super().__init__(name, [], max_queue)
        self._say = say
        self._may_sleep = wake_seconds is not None
        self.patience_seconds = wake_seconds or self.patience_seconds
        self._first_handle = shapes[0][1]
        self._waking: asyncio.Task[None] | None = None
        self._known: dict[str, dict[str, RemoteReplica]] = {}
        for shape, handle in shapes:
            self._follow(shape, handle)

    @property
    def is_available(self) -> bool:
        return self.is_ready or (self._may_sleep and not self.replicas)

    @property
    def has_been_ready(self) -> bool:
        return self._may_sleep or super().has_been_ready

    @property
    def has_failed(self) -> bool:
        return False

    def dispatch(self) -> None:
        super().dispatch()
        if self.queue and not self.replicas and (not self._waking or self._waking.done()):
            self._waking = asyncio.create_task(self._wake())

    async def _wake(self) -> None:
        with contextlib.suppress(RayError, RayServeException):
            await self._first_handle.wake.remote()

    def _follow(self, shape: Shape, handle: DeploymentHandle[Any]) -> None:
        loop = asyncio.get_running_loop()
        self._known[shape.deployment] = {}

        def listener(running: Running) -> None:
            loop.call_soon_threadsafe(self._update, shape, leasing, running)

        _listeners[shape.deployment] = listener
        leasing = handle.options(method_name="lease", stream=True)
        if not leasing.is_initialized:  # it would hear of no replica before its first call
            leasing._init()

    def _update(self, shape: Shape, handle: DeploymentHandle[Any], running: Running) -> None:
        known = self._known[shape.deployment]
        for replica in [known.pop(gone) for gone in known.keys() - running.keys()]:
            replica.retire()
            self.remove(replica)
            self._say(f"{self.name}: {replica.title} has left.")
        for replica_id, stats in running.items():
            if replica_id not in known:
                known[replica_id] = RemoteReplica(replica_id, shape, handle)
                self.add(known[replica_id])
            replica, before = known[replica_id], known[replica_id].client
            replica.update(stats)
            if replica.client and replica.client is not before:
                self._say(f"{self.name}: {replica.title} is ready on {replica.node_info['node']}.")
            elif before and not replica.client and replica.failure:
                self._say(f"{self.name}: {replica.title} {replica.failure}")
        self.dispatch()

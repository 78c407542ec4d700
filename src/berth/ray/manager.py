"""The model manager on a Ray cluster, where Ray Serve decides which replicas exist."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ray.serve.handle import DeploymentHandle

from berth.config.settings import ServerConfig
from berth.controller.manager import ManagedModel, ManagerStatus, ModelStatus
from berth.controller.pool import ReplicaPool
from berth.controller.prepare import PreparedPlan
from berth.engines.base import ReplicaPlan
from berth.protocol.errors import ApiError
from berth.ray import remote
from berth.ray.internals import start_router
from berth.ray.remote import Deployments, RemoteReplica

logger = logging.getLogger(__name__)


class RayModelManager:
    """A `ModelManager` whose models are fixed for the life of the application."""

    def __init__(self, config: ServerConfig, plan: PreparedPlan, deployments: Deployments) -> None:
        self._models: dict[str, ManagedModel] = {}
        for model, served in zip(plan.models, plan.served, strict=True):
            own = [pair for pair in deployments if pair[0].model_name == model.name]
            scales_to_zero = model.replica_bounds is not None and model.replica_bounds[0] == 0
            pool = RayReplicaPool(model.name, own, served.max_queue(config), scales_to_zero)
            if scales_to_zero:  # A request may have to wait for a replica to start.
                pool.ready_timeout_seconds = config.start_seconds
            self._models[model.name] = ManagedModel(model, served, pool)

    def list(self) -> Sequence[ManagedModel]:
        return tuple(self._models.values())

    def acquire(self, name: str) -> contextlib.AbstractAsyncContextManager[ManagedModel]:
        return contextlib.nullcontext(self._models[name])

    async def load(self, model: str, name: str | None, options: Mapping[str, object]) -> str:
        raise _fixed_models_error()

    async def unload(self, name: str) -> None:
        raise _fixed_models_error()

    def set_idle_timeout(self, name: str, seconds: float) -> None:
        """Do nothing: Ray's autoscaler decides when a replica stops, so no model `can_expire`."""

    def status(self) -> ManagerStatus:
        return ManagerStatus(dict.fromkeys(self._models, ModelStatus()), {}, self.list())


class RayReplicaPool(ReplicaPool):
    """A pool that follows Ray's list of replicas. It never fails for good, since Ray retries."""

    def __init__(
        self, name: str, deployments: Deployments, max_queue: int, scales_to_zero: bool
    ) -> None:
        super().__init__(name, [], max_queue)
        self._scales_to_zero = scales_to_zero
        self._wake_handle = deployments[0][1]
        self._wake_task: asyncio.Task[None] | None = None
        loop = asyncio.get_running_loop()
        for deployment, handle in deployments:
            admit_handle = handle.options(method_name="admit_request", stream=True)
            update = partial(self._update, deployment.plan, admit_handle, {})
            remote.replica_listeners[deployment.name] = partial(loop.call_soon_threadsafe, update)
            start_router(admit_handle)

    @property
    def is_available(self) -> bool:
        return self.is_ready or (self._scales_to_zero and not self.replicas)

    @property
    def has_been_ready(self) -> bool:
        return self._scales_to_zero or super().has_been_ready

    @property
    def has_failed(self) -> bool:
        return False

    def dispatch(self) -> None:
        super().dispatch()
        if self.queue and not self.replicas and (not self._wake_task or self._wake_task.done()):
            self._wake_task = asyncio.create_task(self._wake())

    async def _wake(self) -> None:
        with contextlib.suppress(*remote.RAY_ERRORS):
            await self._wake_handle.wake.remote()

    def _update(
        self,
        plan: ReplicaPlan,
        handle: DeploymentHandle[Any],
        known: dict[str, RemoteReplica],
        running: remote.RunningReplicas,
    ) -> None:
        """Bring `known`, the pool's replicas from one deployment, in line with Ray's list."""
        for replica in [known.pop(replica_id) for replica_id in known.keys() - running.keys()]:
            replica.disconnect()
            self.remove(replica)
            logger.info("Model %r: %s has left.", self.name, replica.name)
        for replica_id, status in running.items():
            if replica_id not in known:
                known[replica_id] = RemoteReplica(replica_id, plan, handle)
                self.add(known[replica_id])
            replica, old_client = known[replica_id], known[replica_id].client
            if status:  # It is empty until Ray has asked the actor.
                replica.update(status)
            if replica.client and replica.client is not old_client:
                node = replica.node_info["node"]
                logger.info("Model %r: %s is ready on %s.", self.name, replica.name, node)
            elif old_client and not replica.client and replica.failure:
                logger.warning("Model %r: %s %s", self.name, replica.name, replica.failure)
        self.dispatch()


def _fixed_models_error() -> ApiError:
    message = "Models cannot be loaded or unloaded on Ray. --min-replicas 0 frees an idle one."
    return ApiError(message, status=409)

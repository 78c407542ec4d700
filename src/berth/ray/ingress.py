"""The Ray Serve actor that runs the gateway, on the head node."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

from ray import serve
from ray.actor import ActorHandle
from ray.exceptions import RayError
from starlette.applications import Starlette

from berth.config.settings import ServerConfig
from berth.controller.prepare import PreparedPlan
from berth.errors import BerthError
from berth.ray.batching import StreamBatchingMiddleware
from berth.ray.internals import delete_without_waiting
from berth.ray.manager import RayModelManager
from berth.ray.remote import Deployments
from berth.ray.reporting import ServeLogHandler, encode_error
from berth.server.http_server import HttpServer


@dataclass(frozen=True)
class StatusUpdate:
    """What the gateway tells `berth serve --ray` each time that it is polled."""

    log_records: list[tuple[int, str]]  # each level and message since the last poll
    is_ready: bool  # Every model has had a replica.
    url: str
    ports: list[int]
    grpc_port: int | None


class GatewayActor:
    """Runs an `HttpServer` over a `RayModelManager`."""

    async def __init__(  # type: ignore[misc]
        self, config: ServerConfig, plan: PreparedPlan, deployments: Deployments, behind_proxy: bool
    ) -> None:
        self._log = ServeLogHandler()
        self._driver_watch: asyncio.Task[None] | None = None
        self._manager = RayModelManager(config, plan, deployments)
        self._http = HttpServer(config, self._manager, behind_proxy=behind_proxy)
        try:
            if behind_proxy:
                self._http.gateway.app.add_middleware(StreamBatchingMiddleware)
            else:
                await self._http.start_http()
            # gRPC always has its own port, since Ray's proxy cannot take streams of requests.
            await self._http.start_grpc(has_speech=plan.has_speech)
        except BerthError as error:
            await self._http.close()
            raise encode_error(error, "On the head node") from None

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._http.gateway.app

    async def poll(self, driver_sentinel: ActorHandle[Any], is_deployed: bool) -> StatusUpdate:
        """Report to `berth serve --ray`, and delete the application once `driver_sentinel` dies."""
        if not self._driver_watch:
            self._driver_watch = asyncio.create_task(_delete_app_after(driver_sentinel))
        http, models = self._http, self._manager.list()
        for model in models:
            # A model that can scale to zero may have done so before the first poll.
            fallback = "starts on demand" if is_deployed and model.is_available else ""
            descriptions = (entry.replica.description for entry in model.pool.replicas)
            if description := max(descriptions, default=fallback):
                http.announce(model, description)
        is_ready = len(http.announced) == len(models)
        return StatusUpdate(self._log.take_unread(), is_ready, http.url, http.ports, http.grpc_port)

    async def drain(self) -> None:
        await self._http.drain()

    async def __del__(self) -> None:
        if self._driver_watch:
            self._driver_watch.cancel()
        await self._http.drain()
        await self._http.close()


async def _delete_app_after(driver_sentinel: ActorHandle[Any]) -> None:
    app_name = serve.get_replica_context().app_name
    with contextlib.suppress(RayError):
        await driver_sentinel.wait_forever.remote()
    await asyncio.to_thread(delete_without_waiting, app_name)

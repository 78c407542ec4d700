"""`berth serve --ray`: deploys the plan on Ray Serve, reports on it, and removes it again."""

import asyncio
import contextlib
import logging
import secrets
import time
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.schema import ApplicationStatusOverview

from berth.config.serve_config import ServeConfig
from berth.controller.prepare import PreparedPlan
from berth.controller.threads import in_daemon_thread
from berth.errors import BerthError, InputError
from berth.ray.application import GATEWAY_DEPLOYMENT, build_application
from berth.ray.connection import connect
from berth.ray.discovery import plan_cluster
from berth.ray.ingress import StatusUpdate
from berth.ray.internals import HEAD_RESOURCE, find_pending_bundles
from berth.ray.remote import RAY_ERRORS
from berth.ray.reporting import decode_error
from berth.ray.sentinel import DriverSentinel
from berth.server.runners import Server
from berth.utils.text import sanitize_text

logger = logging.getLogger(__name__)

_STARTUP_POLL_SECONDS = 0.25
_POLL_SECONDS = 2
_CALL_TIMEOUT_SECONDS = 5


class ClusterServer:
    """A `ServerRuntime` whose gateway and replicas are a Ray Serve application."""

    def __init__(self, config: ServeConfig) -> None:
        self._config = config
        self._app_name = f"berth-{config.server.port[0] or secrets.token_hex(4)}"
        self._cleanup = contextlib.ExitStack()
        self._deploy_task: asyncio.Task[None] | None = None
        self._gateway: Any = None
        self._sentinel: Any = None

    async def start(self, *, require_all: bool) -> Server:
        """Start the models. On Ray, one that fails always fails the whole application."""
        plan = await self._plan()
        # Deploying is not cancelled once it has begun, so `aclose` finds all that it must undo.
        self._deploy_task = asyncio.create_task(asyncio.to_thread(self._deploy, plan))
        await asyncio.shield(self._deploy_task)
        pending_since, timeout = time.monotonic(), self._config.server.ray_seconds
        while True:
            app = await self._get_app_status()
            update = await self._poll_gateway(app)
            if update and update.is_ready:
                return Server(update.url, update.ports, plan, update.grpc_port)
            for deployment in app.deployments.values():
                if deployment.status.value == "DEPLOY_FAILED":
                    raise decode_error(deployment.message)
            if app.status.value == "DEPLOY_FAILED":
                raise decode_error(app.message)
            if not (bundles := await asyncio.to_thread(find_pending_bundles, self._app_name)):
                pending_since = time.monotonic()
            elif time.monotonic() - pending_since > timeout:
                raise BerthError(
                    f"In {timeout:g} s (--ray-seconds), Ray found no room for a replica that needs "
                    f"{bundles}. Other work has taken it, or a node has left. See `ray status`."
                )
            await asyncio.sleep(_STARTUP_POLL_SECONDS)

    async def monitor(self) -> None:
        reported: set[str] = set()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            app = await self._get_app_status()
            await self._poll_gateway(app)
            for name, deployment in app.deployments.items():
                message = f"{name}: {decode_error(deployment.message)}"
                has_failed = deployment.status.value in ("DEPLOY_FAILED", "UNHEALTHY")
                if has_failed and message not in reported:
                    reported.add(message)
                    logger.warning(sanitize_text(message))

    async def drain(self) -> None:
        seconds = self._config.server.drain_seconds + _CALL_TIMEOUT_SECONDS
        if self._gateway:
            with contextlib.suppress(*RAY_ERRORS, TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._gateway.drain.remote()

    async def aclose(self) -> None:
        if self._deploy_task:
            await asyncio.wait([self._deploy_task])
        with contextlib.suppress(TimeoutError):  # The cluster itself may have gone.
            async with asyncio.timeout(self._config.server.ray_seconds):
                await in_daemon_thread(self._cleanup.close)()

    @in_daemon_thread
    def _plan(self) -> PreparedPlan:
        self._cleanup.enter_context(connect(self._config.server))
        logging.getLogger("ray.serve").disabled = True  # This class reports what matters, once.
        if self._app_name in serve.status().applications:
            raise InputError(
                f"The cluster already has the application {self._app_name}. Stop the "
                "`berth serve` that runs it, or choose another --port."
            )
        plan = plan_cluster(self._config)
        logger.info("%s\n", plan)
        return plan

    def _deploy(self, plan: PreparedPlan) -> None:
        if not serve.status().proxies and not serve.status().applications:
            # Ray's proxy would take port 8000, and add a remote call for each token.
            serve.start(proxy_location="Disabled")
            self._cleanup.callback(_shut_down_serve_if_unused)
        on_head = ray.remote(num_cpus=0, resources={HEAD_RESOURCE: 0.001})
        self._sentinel = on_head(DriverSentinel).remote()
        self._cleanup.callback(ray.kill, self._sentinel)
        app = build_application(self._config, plan, behind_proxy=False)
        self._cleanup.callback(serve.delete, self._app_name)
        target = serve.RunTarget(app, name=self._app_name, route_prefix=None)
        self._gateway = serve.run_many([target], wait_for_applications_running=False)[0]
        logger.info("Starting the Ray Serve application %s.", self._app_name)

    async def _get_app_status(self) -> ApplicationStatusOverview:
        seconds = self._config.server.ray_seconds
        try:
            status = await asyncio.wait_for(in_daemon_thread(serve.status)(), seconds)
        except (TimeoutError, RayError) as error:
            raise BerthError(f"The Ray cluster has not answered for {seconds:g} s.") from error
        if self._app_name not in status.applications:
            raise BerthError(f"The application {self._app_name} was removed from the cluster.")
        return status.applications[self._app_name]

    async def _poll_gateway(self, app: ApplicationStatusOverview) -> StatusUpdate | None:
        """Fetch the gateway's status and repeat its log here. Return None while it is down."""
        gateway = app.deployments.get(GATEWAY_DEPLOYMENT)
        if not gateway or "RUNNING" not in gateway.replica_states:
            return None
        try:
            async with asyncio.timeout(_CALL_TIMEOUT_SECONDS):
                is_deployed = app.status.value == "RUNNING"
                update: StatusUpdate = await self._gateway.poll.remote(self._sentinel, is_deployed)
        except (*RAY_ERRORS, TimeoutError):  # Ray restarts a gateway that has died.
            return None
        for level, message in update.log_records:
            logger.log(level, message)
        return update


def _shut_down_serve_if_unused() -> None:
    if not serve.status().applications:
        serve.shutdown()

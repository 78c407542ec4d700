"""`berth serve --ray`: hands Ray Serve the plan, reports on it, and takes it down again."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ApplicationStatusOverview

from berth.config.serve_config import ServeConfig
from berth.controller.prepare import PreparedPlan
from berth.controller.threads import run_in_daemon_thread
from berth.errors import BerthError, InputError
from berth.ray.application import GATEWAY, application
from berth.ray.connection import joined
from berth.ray.discovery import HEAD_RESOURCE, plan_cluster
from berth.ray.failures import recovered
from berth.ray.ingress import StatusUpdate
from berth.server.http_server import Report
from berth.server.runners import Server
from berth.utils.text import sanitize_line

_STARTING_POLL_SECONDS = 0.25
_POLL_SECONDS = 2
_CALL_SECONDS = 5


class _Lifeline:
    async def forever(self) -> None:
        await asyncio.Event().wait()


class ClusterGateway:
    def __init__(self, order: ServeConfig, report: Report) -> None:
        self._order = order
        self._report = report
        self._name = f"berth-{order.server.port[0] or secrets.token_hex(4)}"
        self._undo = contextlib.ExitStack()
        self._deployed: asyncio.Future[PreparedPlan] | None = None
        self._gateway: Any = None
        self._lifeline: Any = None
        self._said: set[str] = set()

    async def start(self, *, need_all: bool) -> Server:
        """Returns when each model has a replica ready, and fails if any cannot start."""
        placement = await run_in_daemon_thread(self._plan)
        # Once begun it is seen through, so that `close` finds all that there is to undo.
        self._deployed = asyncio.ensure_future(asyncio.to_thread(self._deploy, placement))
        await asyncio.shield(self._deployed)
        waiting_since = time.monotonic()
        while True:
            overview = await self._overview()
            news = await self._news(overview)
            failures = [
                d for d in overview.deployments.values() if d.status.value == "DEPLOY_FAILED"
            ]
            if news and all(news.ready):
                return Server(news.url, news.ports, placement, news.grpc_port)
            if failures:
                raise recovered(failures[0].message)
            if overview.status.value == "DEPLOY_FAILED":
                raise recovered(overview.message)
            if not (pending := await asyncio.to_thread(self._unscheduled)):
                waiting_since = time.monotonic()
            elif time.monotonic() - waiting_since > (seconds := self._order.server.ray_seconds):
                raise BerthError(
                    f"In {seconds:g} s (--ray-seconds) Ray found no room for a replica that needs "
                    f"{pending}. Other work has taken it, or a node has left; see `ray status`."
                )
            await asyncio.sleep(_STARTING_POLL_SECONDS)

    async def stay(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            overview = await self._overview()
            await self._news(overview)
            for name, deployment in overview.deployments.items():
                is_ill = deployment.status.value in ("DEPLOY_FAILED", "UNHEALTHY")
                if (
                    is_ill
                    and (line := f"{name}: {recovered(deployment.message)}") not in self._said
                ):
                    self._said.add(line)
                    self._report("\n".join(map(sanitize_line, line.splitlines())))

    async def drain(self) -> None:
        if self._gateway:
            with contextlib.suppress(RayError, RayServeException, TimeoutError):
                async with asyncio.timeout(self._order.server.drain_seconds + _CALL_SECONDS):
                    await self._gateway.drain.remote()

    async def close(self) -> None:
        if self._deployed:
            await asyncio.wait([self._deployed])
        with contextlib.suppress(TimeoutError):  # the cluster may be what has gone
            async with asyncio.timeout(self._order.server.ray_seconds):
                await run_in_daemon_thread(self._undo.close)

    def _plan(self) -> PreparedPlan:
        self._undo.enter_context(joined(self._order.server))
        logging.getLogger("ray.serve").disabled = True  # what matters is said here, once
        if self._name in serve.status().applications:
            raise InputError(
                f"The cluster has the application {self._name} already. Stop the `berth serve` "
                "that runs it, or choose another --port."
            )
        placement = plan_cluster(self._order)
        self._report(f"{placement}\n")
        return placement

    def _deploy(self, placement: PreparedPlan) -> PreparedPlan:
        if not serve.status().proxies and not serve.status().applications:
            # Its proxy would take port 8000, and cost a call between processes for each token.
            serve.start(proxy_location="Disabled")
            self._undo.callback(_shut_down_if_unused)
        resources = {HEAD_RESOURCE: 0.001}
        self._lifeline = ray.remote(num_cpus=0, resources=resources)(_Lifeline).remote()
        self._undo.callback(ray.kill, self._lifeline)
        app = application(self._order, placement, own_ports=True)
        self._undo.callback(serve.delete, self._name)
        target = serve.RunTarget(app, name=self._name, route_prefix=None)
        self._gateway = serve.run_many([target], wait_for_applications_running=False)[0]
        self._report(f"Starting the Ray Serve application {self._name}.")
        return placement

    async def _overview(self) -> ApplicationStatusOverview:
        seconds = self._order.server.ray_seconds
        try:
            async with asyncio.timeout(seconds):
                applications = (await run_in_daemon_thread(serve.status)).applications
        except (TimeoutError, RayError) as error:
            raise BerthError(f"The Ray cluster has not answered for {seconds:g} s.") from error
        if self._name not in applications:
            raise BerthError(f"The application {self._name} was removed from the cluster.")
        return applications[self._name]

    async def _news(self, overview: ApplicationStatusOverview) -> StatusUpdate | None:
        gateway = overview.deployments.get(GATEWAY)
        if not gateway or "RUNNING" not in gateway.replica_states:
            return None
        with contextlib.suppress(RayError, RayServeException, TimeoutError):  # Ray restarts it
            async with asyncio.timeout(_CALL_SECONDS):
                news: StatusUpdate = await self._gateway.news.remote(
                    self._lifeline, overview.status.value == "RUNNING"
                )
            for line in news.lines:
                self._report(line)
            return news
        return None

    def _unscheduled(self) -> str | None:
        for group in ray.util.placement_group_table().values():
            if group["state"] == "PENDING" and f"::{self._name}#" in group["name"]:
                return str(list(group["bundles"].values()))
        return None


def _shut_down_if_unused() -> None:
    if not serve.status().applications:
        serve.shutdown()


@contextlib.asynccontextmanager
async def open_on_cluster(order: ServeConfig, report: Report) -> AsyncIterator[ClusterGateway]:
    gateway = ClusterGateway(order, report)
    try:
        yield gateway
    finally:
        await gateway.close()

"""Brings the plan's replicas up behind the gateway, and keeps them there."""

import asyncio
import concurrent.futures
import contextlib
import socket
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from berth.api.app import build_app
from berth.api.server import listen, serving
from berth.errors import BerthError, InputError
from berth.fleet.replica import Replica, Surroundings
from berth.gateway.kserve.http import kserve_routes
from berth.gateway.kserve.service import KServe
from berth.gateway.rotation import Rotation
from berth.gateway.router import Model, Router
from berth.gateway.status import status_routes
from berth.gateway.transcriptions import audio_routes
from berth.placement.place import Placement, place
from berth.settings.order import Order
from berth.text import printable
from berth.units import counted, ranges_text

Result = TypeVar("Result")
Report = Callable[[str], None]

_THREAD_NAME = "berth-prepare"
_USUAL_GRPC_PORT = 8001


class Gateway:
    def __init__(self, order: Order, report: Report, listeners: list[socket.socket]) -> None:
        self._order = order
        self._report = report
        self.ports: list[int] = [listener.getsockname()[1] for listener in listeners]
        host = listeners[0].getsockname()[0]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = (
            f"http://[{host}]:{self.ports[0]}" if ":" in host else f"http://{host}:{self.ports[0]}"
        )
        self.router = Router()
        self.kserve = KServe(self.router)
        self.grpc_port: int | None = None
        self.resources = contextlib.AsyncExitStack()  # closed after the replicas have stopped
        self._bound_host: str = listeners[0].getsockname()[0]
        self._announced: set[object] = set()
        self._settled = asyncio.Event()  # each model has been ready, or has failed
        self._keepers: list[asyncio.Task[None]] = []

    async def start(self, *, need_all: bool) -> Placement:
        """Returns when each model has a replica ready, or has failed beside one that has."""
        order = self._order
        if isinstance(port := order.service.grpc_port, int):
            await self._open_grpc(port)
        placement = await _abandonable(self._prepare)
        if port is None and any(served.source.shape.speech for served in placement.served):
            try:
                await self._open_grpc(_USUAL_GRPC_PORT)
            except InputError:
                self._say(f"Port {_USUAL_GRPC_PORT} is taken, so gRPC is off; see --grpc-port.")
        around = Surroundings(
            order.service, order.environ, self._say, self._on_change, lambda: self.router.draining
        )
        # vLLM measures a card as it starts, so those that share one take turns.
        locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        for number, (model, served) in enumerate(
            zip(placement.models, placement.served, strict=True), 1
        ):
            replicas = []
            for index, plan in enumerate(model.replicas, 1):
                title = f"replica {f'{number}.' if placement.models[1:] else ''}{index}"
                cards = sorted(set(plan.device_ids) - {"cpu"})
                replicas.append(Replica(title, plan, around, [locks[card] for card in cards]))
            rotation = Rotation(model.name, replicas, order.service.max_queue)
            self.router.entries.append(
                Model(
                    model, served.names, served.sampling, rotation, bool(served.source.shape.speech)
                )
            )
            self._say(f"Starting {counted(len(replicas), 'replica')} of {model.name}.")
            self._keepers += [asyncio.create_task(replica.keep_alive()) for replica in replicas]
        await self._settled.wait()
        failed = [model for model in self.router.entries if not model.rotation.has_been_ready]
        if failed and (need_all or len(failed) == len(self.router.entries)):
            raise _start_failure(failed[0])
        return placement

    async def drain(self) -> None:
        self.router.draining = True
        if not self.router.idle.is_set():
            seconds = self._order.service.drain_seconds
            self._say(f"Stopping when the requests in flight end, or in {seconds:g} s.")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.router.idle.wait(), seconds)

    async def stop_replicas(self) -> None:
        self.router.draining = True
        for task in self._keepers:
            task.cancel()
        for outcome in await asyncio.gather(*self._keepers, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    async def _open_grpc(self, port: int) -> None:
        from berth.gateway.kserve.grpc_server import (
            serving_grpc,  # a language model seldom needs it
        )

        listen(self._bound_host, port).close()  # gRPC would log its own failure at length
        server = serving_grpc(self.kserve, self._bound_host, port, self._order.service.api_key)
        self.grpc_port = await self.resources.enter_async_context(server)
        self._say(f"gRPC is on port {self.grpc_port}.")

    def _say(self, line: str) -> None:
        self._report(printable(line))

    def _prepare(self) -> Placement:
        """Refuses what cannot run before downloading its weights."""
        placement = place(self._order)
        placement.complete(remote=False)
        self._report(f"{placement}\n")
        placement.complete(remote=True)
        return placement

    def _on_change(self) -> None:
        rotations = [model.rotation for model in self.router.entries]
        for model in self.router.entries:
            model.rotation.dispatch()
            for replica in (member.replica for member in model.rotation.members):
                if replica.state == "ready" and self._is_news(model.rotation):
                    more = f", and on ports {ranges_text(self.ports[1:])}" if self.ports[1:] else ""
                    names = ", ".join(model.names)
                    self._say(f"Serving {names} at {self.url}/v1 ({replica.description}){more}")
                # If it is the last of all to fail at the start, `start` says so.
                others_live = any(r.has_been_ready or not r.has_failed for r in rotations)
                if replica.state == "failed" and self._is_news(replica) and others_live:
                    self._report(_obituary(model, replica))
        if all(rotation.has_been_ready or rotation.has_failed for rotation in rotations):
            self._settled.set()

    def _is_news(self, subject: object) -> bool:
        is_new = subject not in self._announced
        self._announced.add(subject)
        return is_new


@contextlib.asynccontextmanager
async def open_gateway(order: Order, report: Report) -> AsyncIterator[Gateway]:
    """The ports come first: a busy one fails at once, and pollers get 503 during a download."""
    service = order.service
    async with contextlib.AsyncExitStack() as stack:
        listeners = [stack.enter_context(listen(service.host, port)) for port in service.port]
        gateway = Gateway(order, report, listeners)
        router = gateway.router
        routes = [*status_routes(router), *audio_routes(router), *kserve_routes(gateway.kserve)]
        app = build_app(router, service.api_key, routes)
        await stack.enter_async_context(serving(app, *listeners))
        await stack.enter_async_context(gateway.resources)
        stack.push_async_callback(gateway.stop_replicas)
        yield gateway


def _obituary(model: Model, replica: Replica) -> str:
    assert replica.failure
    lead = f"{model.plan.name} has given up on {replica.title}, which {replica.failure}"
    tail = [f"  {line}" for line in replica.failure.log_tail]
    return "\n".join([printable(lead) + " Its log ends:" * bool(tail), *tail])


def _start_failure(model: Model) -> BerthError:
    replica = model.rotation.members[-1].replica
    if replica.failure and replica.failure.bad_input and replica.failure.log_tail:
        return InputError(replica.failure.log_tail[-1].removeprefix("berth: "))
    return BerthError(_obituary(model, replica))


async def _abandonable(work: Callable[[], Result]) -> Result:
    """Like `asyncio.to_thread`, but Ctrl-C does not wait for a download to finish."""
    future: concurrent.futures.Future[Result] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    return await asyncio.wrap_future(future)


def has_abandoned_work() -> bool:
    return any(thread.name == _THREAD_NAME for thread in threading.enumerate())

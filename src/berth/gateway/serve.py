"""Brings the plan's replicas up behind the gateway, and keeps them there until cancelled."""

import asyncio
import concurrent.futures
import contextlib
import socket
import threading
from collections.abc import Callable
from typing import TypeVar

from berth.api.app import build_app
from berth.api.backend import ServedModel
from berth.api.server import listen, serving
from berth.engines import ADAPTERS
from berth.fleet.replica import Replica, run_replica
from berth.gateway.router import Router
from berth.placement.place import Order, Placement, place
from berth.settings.runtime import Endpoint

Result = TypeVar("Result")

_THREAD_NAME = "berth-prepare"


async def serve(order: Order, endpoint: Endpoint, report: Callable[[str], None]) -> None:
    router = Router()
    # The port comes first: a busy one fails at once, and pollers get 503 during a download.
    listener = listen(endpoint.host, endpoint.port)
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(serving(build_app(router, endpoint.api_key), listener))
        placement = await _abandonable(lambda: _prepare(order, report))
        everyone: list[Replica] = []
        for model, served in zip(placement.models, placement.served, strict=True):
            # A model at a time: an engine measures a card that it shares as it starts.
            replicas = [await stack.enter_async_context(run_replica(r)) for r in model.replicas]
            healths = [await replica.wait_until_ready() for replica in replicas]
            engine = ADAPTERS[model.engine].describe(model.replicas[0], healths[0])
            for name in served.names:
                router.add(ServedModel(name, model.context), replicas)
            report(f"Serving {', '.join(served.names)} at {_url(listener)} ({engine})")
            everyone += replicas
        stack.callback(router.clear)
        failures = [asyncio.ensure_future(replica.failure()) for replica in everyone]
        raise await next(asyncio.as_completed(failures))


def _prepare(order: Order, report: Callable[[str], None]) -> Placement:
    """Refuses what cannot run before downloading its weights."""
    placement = place(order)
    placement.complete(remote=False)
    report(str(placement) + "\n")
    placement.complete(remote=True)
    return placement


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


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"

"""Brings a model up behind the gateway, and keeps it there until cancelled."""

import asyncio
import concurrent.futures
import socket
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from berth.api.app import build_app
from berth.api.backend import ServedModel
from berth.api.server import listen, serving
from berth.checkpoints.config import read_config
from berth.checkpoints.source import locate
from berth.engines.adapter import EngineAdapter
from berth.engines.builtin import BuiltinAdapter
from berth.fleet.replica import run_replica
from berth.gateway.router import Router
from berth.hardware.cpu import probe_cpu
from berth.planner.builtin import plan_replica
from berth.planner.plan import ReplicaPlan
from berth.settings.runtime import Endpoint, Runtime

Result = TypeVar("Result")

_THREAD_NAME = "berth-prepare"


async def serve(
    model: str,
    names: Sequence[str],
    runtime: Runtime,
    endpoint: Endpoint,
    report: Callable[[str], None],
) -> None:
    adapter: EngineAdapter = BuiltinAdapter()
    router = Router()
    # The port comes first: a busy one fails at once, and pollers get 503 during a download.
    listener = listen(endpoint.host, endpoint.port)
    async with serving(build_app(router, endpoint.api_key), listener):
        folder, plan = await _abandonable(lambda: _prepare(model, adapter, runtime, report))
        report(f"Loading {model}: context {plan.context} tokens, cache {plan.kv_tokens} tokens.")
        for reason in plan.reasons:
            report(reason)
        async with run_replica(adapter, folder, plan) as replica:
            engine = adapter.describe(plan, await replica.wait_until_ready())
            for name in names:
                router.add(ServedModel(name, plan.context), replica)
            report(f"Serving {', '.join(names)} at {_url(listener)} ({engine})")
            try:
                raise await replica.failure()
            finally:
                router.clear()


def _prepare(
    model: str, adapter: EngineAdapter, runtime: Runtime, report: Callable[[str], None]
) -> tuple[Path, ReplicaPlan]:
    """Refuses what cannot run before downloading its weights."""
    source = locate(model)
    adapter.check_model(source.folder, model)
    plan = plan_replica(read_config(source.folder), probe_cpu(), runtime)
    source.complete()
    if source.repository and source.repository.unreachable:
        report(f"Using the cached copy of {model} without asking the hub for a newer one.")
    return source.folder, plan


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

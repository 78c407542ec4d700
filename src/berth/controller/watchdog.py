"""Tells an engine that has hung from one that is slow. An answer on /health proves neither."""

import asyncio
import time
from collections.abc import Callable

from berth.controller.engine_client import EngineClient
from berth.controller.process import ProcessTree
from berth.engines.base.translate import RequestTranslator

_MOST_POLL_SECONDS = 2
# One step of a large model on a CPU can take minutes, and so can a kernel's first compilation.
_PATIENCES_WHILE_BUSY = 10
_BUSY_CORES = 0.25


async def wait_until_stalled(
    client: EngineClient,
    dialect: RequestTranslator,
    tree: ProcessTree,
    stall_seconds: float,
    on_answering: Callable[[bool], None],
) -> float:
    """Returns for how long it had work and did none. It sleeps while there is none."""
    poll_seconds = min(_MOST_POLL_SECONDS, stall_seconds / 4)
    mark: object = None
    while True:
        await client.has_work.wait()
        since, received = time.monotonic(), client.received
        used_seconds, answering = None, True
        await asyncio.sleep(poll_seconds)
        # Clients that give up on a frozen engine do not clear its name.
        while client.received == received and (client.waiting or not answering):
            used_seconds = tree.cpu_seconds() if used_seconds is None else used_seconds
            report = await client.probe(dialect.progress_route, poll_seconds)
            answering = bool(report or await client.probe("/health", poll_seconds))
            on_answering(answering)
            if report and report[0] == 200:
                previous, mark = mark, dialect.progress(report[1])
                if mark != previous:
                    break
            if (silent_seconds := time.monotonic() - since) > stall_seconds:
                computing = tree.cpu_seconds() - used_seconds > _BUSY_CORES * silent_seconds
                mid_batch = answering and not report
                patiences = _PATIENCES_WHILE_BUSY if computing or mid_batch else 1
                if silent_seconds > patiences * stall_seconds:
                    return silent_seconds
            await asyncio.sleep(poll_seconds)
        on_answering(True)
        if not client.waiting:
            client.has_work.clear()

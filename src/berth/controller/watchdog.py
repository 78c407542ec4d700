"""Tells an engine that has hung from one that is slow. An answer on /health proves neither."""

import asyncio
import time
from collections.abc import Callable

from berth.controller.engine_client import EngineClient
from berth.controller.process import ProcessTree

_MAX_POLL_SECONDS = 2
# One step of a large model on a CPU can take minutes, and so can a kernel's first compilation.
# So an engine that seems busy is given this many times as long.
_BUSY_STALL_FACTOR = 10
_MIN_BUSY_CORES = 0.25


async def wait_until_stalled(
    client: EngineClient, tree: ProcessTree, stall_seconds: float, on_probe: Callable[[bool], None]
) -> float:
    """Wait until the engine has had work but made no progress for too long, and return how long.

    Progress is any response, or a change in the engine's own counters. An idle engine is not
    polled. `on_probe` is told whether the engine is responsive.
    """
    poll_seconds = min(_MAX_POLL_SECONDS, stall_seconds / 4)
    progress: object = None
    while True:
        await client.has_work.wait()
        since, num_events = time.monotonic(), client.num_progress_events
        start_cpu_seconds, responsive = None, True
        await asyncio.sleep(poll_seconds)
        # Keep watching an unresponsive engine even after the callers disconnect.
        while client.num_progress_events == num_events and (client.num_waiting or not responsive):
            if start_cpu_seconds is None:
                start_cpu_seconds = tree.cpu_seconds()
            report = await client.probe(client.translator.progress_route, poll_seconds)
            responsive = bool(report or await client.probe("/health", poll_seconds))
            on_probe(responsive)
            if report and report.status == 200:
                previous, progress = progress, client.translator.progress(report.body)
                if progress != previous:
                    break
            if (silent_seconds := time.monotonic() - since) > stall_seconds:
                busy_cores = (tree.cpu_seconds() - start_cpu_seconds) / silent_seconds
                # An engine may answer /health at once, but report progress only between batches.
                is_busy = busy_cores > _MIN_BUSY_CORES or (responsive and not report)
                if not is_busy or silent_seconds > _BUSY_STALL_FACTOR * stall_seconds:
                    return silent_seconds
            await asyncio.sleep(poll_seconds)
        on_probe(True)
        if not client.num_waiting:
            client.has_work.clear()

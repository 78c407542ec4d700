"""Blocking work that Ctrl-C does not wait for, such as a download."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_THREAD_NAME = "berth-prepare"


async def run_in_daemon_thread(work: Callable[[], Result]) -> Result:
    return await asyncio.wrap_future(submit_to_daemon_thread(work))


def submit_to_daemon_thread(work: Callable[[], Result]) -> concurrent.futures.Future[Result]:
    future: concurrent.futures.Future[Result] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    return future


def has_unfinished_threads() -> bool:
    return any(thread.name == _THREAD_NAME for thread in threading.enumerate())

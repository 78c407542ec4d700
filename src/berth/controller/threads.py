"""Runs blocking work, such as a download, on threads that Ctrl-C does not wait for."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import ParamSpec, TypeVar

Params = ParamSpec("Params")
Result = TypeVar("Result")

_THREAD_NAME = "berth-blocking"


def in_daemon_thread(function: Callable[Params, Result]) -> Callable[Params, Awaitable[Result]]:
    """Make a blocking function awaitable. Unlike with `asyncio.to_thread`, exit does not wait."""

    def start(*args: Params.args, **kwargs: Params.kwargs) -> Awaitable[Result]:
        return asyncio.wrap_future(submit_to_daemon_thread(partial(function, *args, **kwargs)))

    return start


def submit_to_daemon_thread(function: Callable[[], Result]) -> concurrent.futures.Future[Result]:
    """Start `function`, and return a future for its result. It cannot be cancelled."""
    future: concurrent.futures.Future[Result] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    return future


def has_unfinished_threads() -> bool:
    """Whether any work that this module started is still running."""
    return any(thread.name == _THREAD_NAME for thread in threading.enumerate())

"""The three ways to run a server: until a signal, for one command, or for a `with` block."""

import asyncio
import concurrent.futures
import contextlib
import gc
import os
import shutil
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import uvloop

from berth.config.serve_config import ServeConfig
from berth.controller.prepare import PreparedPlan
from berth.controller.process import ProcessTree, run_supervised
from berth.controller.threads import has_unfinished_threads
from berth.errors import InputError
from berth.server.client_environ import build_client_environ

_YOUNG_OBJECTS_PER_COLLECTION = 20_000


@dataclass(frozen=True)
class Server:
    """The addresses and plan of a running server, which `berth.serve` gives to its block."""

    url: str  # of the first port, with no path
    ports: Sequence[int]
    plan: PreparedPlan
    grpc_port: int | None


class ServerRuntime(Protocol):
    """A gateway and its replicas, on this machine or on a Ray cluster."""

    async def start(self, *, require_all: bool) -> Server:
        """Plan and start the models, and return when each one is ready or has failed.

        Raises `BerthError` if every model fails or, with `require_all`, if any does.
        """

    async def monitor(self) -> None:
        """Watch the running server. This ends only by raising."""

    async def drain(self) -> None:
        """Refuse new requests, and wait for those in flight."""

    async def aclose(self) -> None:
        """Undo whatever `start` did, even if it was cancelled or has failed."""


class _SignalRunner:
    """Runs a server in the main thread. A signal cancels it, unless `on_signal` is set."""

    def __init__(self) -> None:
        self.on_signal: Callable[[int], bool] = lambda _: False  # True if it handled the signal
        self.last_signal = 0

    def run(self, runtime: ServerRuntime, main: Callable[[], Awaitable[int]]) -> int | None:
        """Return the exit status from `main`, or None if a signal cancelled it."""

        async def run_and_close() -> int:
            async with contextlib.aclosing(runtime):
                status = await main()
                self.on_signal = lambda _: True  # Nothing may interrupt the clean-up.
                return status

        async def run_with_handlers() -> int | None:
            task = asyncio.create_task(run_and_close())
            signals = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # It is ignored under nohup.
                signals.append(signal.SIGHUP)
            for number in signals:
                asyncio.get_running_loop().add_signal_handler(number, self._handle, task, number)
            with contextlib.suppress(asyncio.CancelledError):
                return await task
            return None

        return uvloop.run(run_with_handlers())

    def _handle(self, task: "asyncio.Task[int]", signal_number: int) -> None:
        self.last_signal = signal_number
        # A second Ctrl-C must not cut the clean-up short.
        if not task.cancelling() and not self.on_signal(signal_number):
            task.cancel()


def run_until_signal(runtime: ServerRuntime) -> None:
    """Serve until a signal. SIGTERM drains first. Any other signal, or a second one, does not."""
    runner = _SignalRunner()

    async def serve() -> None:
        await runtime.start(require_all=False)
        gc.collect()
        gc.freeze()  # What is left is permanent, so a busy gateway's collections need not scan it.
        # Requests in flight hold more objects than the default threshold, and free them at the end.
        gc.set_threshold(_YOUNG_OBJECTS_PER_COLLECTION)
        await runtime.monitor()

    async def main() -> int:
        terminated: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def on_signal(signal_number: int) -> bool:
            if is_first_sigterm := signal_number == signal.SIGTERM and not terminated.done():
                terminated.set_result(None)
            return is_first_sigterm

        runner.on_signal = on_signal
        await _run_until(serve(), terminated)
        await runtime.drain()
        return 0

    runner.run(runtime, main)
    _exit_if_threads_remain(0)


def run_for_command(runtime: ServerRuntime, config: ServeConfig, command: Sequence[str]) -> int:
    """Serve while a command runs with the server's address, and return the command's status."""
    if not shutil.which(command[0], path=config.environ.get("PATH")):
        raise InputError(f"There is no program {command[0]!r} to run. Check its name and PATH.")
    runner = _SignalRunner()

    async def main() -> int:
        server = await runtime.start(require_all=True)
        environ = build_client_environ(config, server.url, server.plan)
        async with run_supervised(command, environ) as tree:
            runner.on_signal = lambda signal_number: _forward_signal(signal_number, tree)
            status = await asyncio.shield(tree.exited)
            runner.on_signal = lambda _: True
            return status

    if (status := runner.run(runtime, main)) is None:
        status = 128 + runner.last_signal
    _exit_if_threads_remain(status)
    return status


@contextlib.contextmanager
def run_in_background(runtime: ServerRuntime) -> Iterator[Server]:
    """Serve on another thread for the length of the context, which begins once all is ready."""
    ready: concurrent.futures.Future[Server] = concurrent.futures.Future()
    exiting: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def start() -> None:
        ready.set_result(await runtime.start(require_all=True))
        await asyncio.Event().wait()

    async def main() -> None:
        async with contextlib.aclosing(runtime):
            await _run_until(start(), asyncio.wrap_future(exiting))
            await runtime.drain()

    def run() -> None:
        try:
            uvloop.run(main())
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)

    thread = threading.Thread(target=run, name="berth-gateway", daemon=True)
    thread.start()
    try:
        yield ready.result()
    finally:
        if not (ready.done() and ready.exception()):  # After a failure, the event loop has closed.
            exiting.set_result(None)
        thread.join()


async def _run_until(work: Awaitable[None], stop: "asyncio.Future[None]") -> None:
    """Run `work`, which ends only by raising, and cancel it when `stop` resolves."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task, stop], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
    if task.done():
        task.result()


def _forward_signal(signal_number: int, tree: ProcessTree) -> bool:
    """Pass a signal to the command, if it is running. The server lasts until the command exits."""
    if (pid := tree.command_pid()) is None:
        return False
    is_foreground = False
    with contextlib.suppress(OSError), open("/dev/tty") as terminal:  # noqa: PTH123
        is_foreground = os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    # The terminal has already sent Ctrl-C to every process in the foreground group.
    if not (signal_number == signal.SIGINT and is_foreground):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal_number)
    return True


def _exit_if_threads_remain(status: int) -> None:
    if has_unfinished_threads():
        os._exit(status)  # A normal exit can abort while a daemon thread is in native code.

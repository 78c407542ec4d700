"""How long a gateway lives: until a signal, for one command, or for a `with` block."""

import asyncio
import concurrent.futures
import contextlib
import os
import shutil
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import uvloop

from berth.config.serve_config import ServeConfig
from berth.controller.prepare import PreparedPlan
from berth.controller.process import ProcessTree, run_supervised
from berth.controller.threads import has_unfinished_threads
from berth.errors import InputError


@dataclass(frozen=True)
class Server:
    url: str  # of its first port, with no path
    ports: Sequence[int]
    plan: PreparedPlan
    grpc_port: int | None


class ServerBackend(Protocol):
    """A gateway with its replicas, on this machine or on a cluster."""

    async def start(self, *, need_all: bool) -> Server: ...

    async def stay(self) -> None:
        """Ends only if it fails."""

    async def drain(self) -> None: ...


Opening = contextlib.AbstractAsyncContextManager[ServerBackend]


class _Work:
    """A task that the first signal cancels, unless it has its own way to take one."""

    def __init__(self) -> None:
        self.on_signal: Callable[[int], bool] = lambda number: False  # True if it was taken
        self.signal_number = 0

    def run(self, work: Coroutine[Any, Any, int]) -> int | None:
        """None if it was cancelled."""
        return uvloop.run(self._guard(work))

    async def _guard(self, work: Coroutine[Any, Any, int]) -> int | None:
        task = asyncio.create_task(work)

        def stop(number: int) -> None:
            self.signal_number = number
            # A second Ctrl-C must not cut the clean-up short.
            if not task.cancelling() and not self.on_signal(number):
                task.cancel()

        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        with contextlib.suppress(asyncio.CancelledError):
            return await task
        return None


def run_until_signal(opening: Opening) -> None:
    """SIGTERM drains first. Any other signal, or a second, does not."""
    work = _Work()

    async def serve() -> int:
        async with opening as gateway:
            life = asyncio.create_task(_start_and_stay(gateway))
            terminated: asyncio.Future[None] = asyncio.get_running_loop().create_future()

            def on_signal(number: int) -> bool:
                if is_first := number == signal.SIGTERM and not terminated.done():
                    terminated.set_result(None)
                return is_first

            work.on_signal = on_signal
            try:
                await asyncio.wait([life, terminated], return_when=asyncio.FIRST_COMPLETED)
                if life.done():
                    life.result()
            finally:
                life.cancel()
            await gateway.drain()
            work.on_signal = lambda number: True
        return 0

    work.run(serve())
    _leave_if_abandoned(0)


async def _start_and_stay(gateway: ServerBackend) -> None:
    await gateway.start(need_all=False)
    await gateway.stay()


def run_for_command(opening: Opening, order: ServeConfig, command: Sequence[str]) -> int:
    """Returns the command's status."""
    if not shutil.which(command[0], path=order.environ.get("PATH")):
        raise InputError(f"There is no program {command[0]!r} to run.")
    work = _Work()

    async def run() -> int:
        async with opening as gateway:
            server = await gateway.start(need_all=True)
            key = order.environ.get("OPENAI_API_KEY") or "EMPTY"
            address = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": key}
            if keys := order.server.api_key:
                address |= {"OPENAI_API_KEY": keys[0], "BERTH_API_KEY": keys[0]}
            async with run_supervised(command, {**order.environ, **address}) as tree:
                work.on_signal = lambda number: _pass_on(number, tree)
                status = await asyncio.shield(tree.exited)
                work.on_signal = lambda number: True
                return status

    status = work.run(run())
    status = 128 + work.signal_number if status is None else status
    _leave_if_abandoned(status)
    return status


def _pass_on(number: int, tree: ProcessTree) -> bool:
    """The command is served until it has ended in its own way."""
    if (pid := tree.command_pid()) is None:
        return False
    in_foreground = False
    with contextlib.suppress(OSError), open("/dev/tty") as terminal:  # noqa: PTH123
        in_foreground = os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    if not (number == signal.SIGINT and in_foreground):  # else the terminal has sent it already
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    return True


def _leave_if_abandoned(status: int) -> None:
    if has_unfinished_threads():
        os._exit(status)  # an orderly exit can abort while that thread is in native code


@contextlib.contextmanager
def run_in_background(opening: Opening) -> Iterator[Server]:
    ready: concurrent.futures.Future[Server] = concurrent.futures.Future()
    leaving: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def serve() -> None:
        async with opening as gateway:
            starting = asyncio.create_task(gateway.start(need_all=True))
            left = asyncio.wrap_future(leaving)
            endings: list[asyncio.Future[Any]] = [starting, left]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if starting.cancel():
                return
            ready.set_result(starting.result())
            await left
            await gateway.drain()

    def run() -> None:
        try:
            uvloop.run(serve())
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)

    thread = threading.Thread(target=run, name="berth-gateway", daemon=True)
    thread.start()
    try:
        yield ready.result()
    finally:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            if thread.is_alive() and not (ready.done() and ready.exception()):
                leaving.set_result(None)
        thread.join()

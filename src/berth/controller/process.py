"""A command under a keeper."""

import asyncio
import contextlib
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

import psutil

from berth.utils.units import format_ranges

_MARK_VARIABLE = "BERTH_PROCESS_TREE"
_MOST_LINE_BYTES = 8192
_LAST_LINES_SECONDS = 2

Listener = Callable[[str], None]

_lifelines: set[int] = set()


def _drop_lifelines() -> None:
    """A fork of a program that embeds Berth must not keep its engines alive."""
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_drop_lifelines)


class ProcessTree:
    """A keeper, its command, and whatever that starts."""

    def __init__(self, keeper: "subprocess.Popen[bytes]", mark: str, doubled: bool) -> None:
        self._keeper = psutil.Process(keeper.pid)
        self._doubled = doubled
        loop = asyncio.get_running_loop()
        # The command's status, as a shell gives it, once every process is gone.
        self.exited: asyncio.Future[int] = loop.create_future()

        def wait() -> None:
            if (status := keeper.wait()) < 0:  # the keeper itself was killed, and ended nothing
                _end_marked(mark)
            loop.call_soon_threadsafe(
                self.exited.set_result, 128 - status if status < 0 else status
            )

        threading.Thread(target=wait, daemon=True).start()

    def processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return self._keeper.children(recursive=True)
        return []

    def command_pid(self) -> int | None:
        with contextlib.suppress(psutil.Error, ValueError):
            process = self._keeper
            for _ in range(1 + self._doubled):
                process = min(process.children(), key=lambda each: (each.create_time(), each.pid))
            return process.pid
        return None

    def cpu_seconds(self) -> float:
        seconds = 0.0
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])  # with children that ended, as compilers do
        return seconds

    def listens_on(self, port: int) -> bool:
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                sockets = process.net_connections("tcp")
                if any(s.status == psutil.CONN_LISTEN and s.laddr.port == port for s in sockets):
                    return True
        return False


@contextlib.asynccontextmanager
async def run_supervised(
    command: Sequence[str],
    environ: Mapping[str, str],
    cpus: Sequence[int] = (),
    on_line: Listener | None = None,
    doubled: bool = False,
) -> AsyncIterator[ProcessTree]:
    """On leaving, the whole tree is gone. With no `on_line` the command has Berth's terminal.

    `on_line` is called on a thread of its own, so a slow reader of the log holds up no request.
    """
    mark = secrets.token_hex(8)
    theirs, lifeline = os.pipe()
    try:
        keeper = subprocess.Popen(  # noqa: ASYNC220 (it only forks)
            [
                sys.executable,
                "-P",
                "-m",
                "berth.controller.supervisor",
                *["--doubled"] * doubled,
                str(theirs),
                format_ranges(cpus),
                *command,
            ],
            env={**environ, _MARK_VARIABLE: mark},
            pass_fds=[theirs],
            stdin=subprocess.DEVNULL if on_line else None,
            stdout=subprocess.PIPE if on_line else None,
            stderr=subprocess.STDOUT if on_line else None,
            # So that Ctrl-C reaches Berth alone, which then stops in order.
            start_new_session=bool(on_line),
        )
    except BaseException:
        os.close(lifeline)
        raise
    finally:
        os.close(theirs)
    _lifelines.add(lifeline)
    tree = ProcessTree(keeper, mark, doubled)
    reader = threading.Thread(target=_read_lines, args=(keeper, on_line), daemon=True)
    reader.start()
    try:
        yield tree
    finally:
        _lifelines.discard(lifeline)
        with contextlib.suppress(OSError):
            os.write(lifeline, b"x")
        os.close(lifeline)
        interrupted = False
        while not tree.exited.done():  # whatever else is cancelled, this is seen through
            try:
                await asyncio.shield(tree.exited)
            except asyncio.CancelledError:
                interrupted = True
        if interrupted:
            raise asyncio.CancelledError
        await asyncio.to_thread(reader.join, _LAST_LINES_SECONDS)


def _read_lines(keeper: "subprocess.Popen[bytes]", on_line: Listener | None) -> None:
    if keeper.stdout and on_line:
        with keeper.stdout as output:
            while line := output.readline(_MOST_LINE_BYTES):
                on_line(line.decode(errors="replace"))


def _end_marked(mark: str) -> None:
    """Finds descendants by a variable that they inherit, whatever session they have moved to."""
    while marked := [
        process
        for process in psutil.process_iter()
        if _variables(process).get(_MARK_VARIABLE) == mark
    ]:
        for process in marked:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(marked, timeout=0.1)


def _variables(process: psutil.Process) -> dict[str, str]:
    with contextlib.suppress(psutil.Error, OSError):
        return process.environ()
    return {}

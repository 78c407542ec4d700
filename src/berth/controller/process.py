"""Runs a command under a supervisor process, from asyncio, and collects its output."""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

import psutil

from berth.utils.text import sanitize_line
from berth.utils.units import format_ranges

logger = logging.getLogger(__name__)

_SUPERVISOR_MODULE = f"{__package__}.supervisor"
_TREE_ID_VARIABLE = "BERTH_PROCESS_TREE"
_MAX_LINE_BYTES = 8192
_OUTPUT_DRAIN_SECONDS = 2
_MAX_KEPT_LINES = 200
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")

_supervisor_pipes: set[int] = set()  # the write ends


def _close_supervisor_pipes() -> None:
    """A fork of a program that embeds Berth must not keep the original's engines alive."""
    while _supervisor_pipes:
        os.close(_supervisor_pipes.pop())


os.register_at_fork(after_in_child=_close_supervisor_pipes)


class ProcessTree:
    """A supervisor, its command, and every process that the command starts."""

    def __init__(self, supervisor: "subprocess.Popen[bytes]", tree_id: str, depth: int) -> None:
        self._supervisor = psutil.Process(supervisor.pid)
        self._depth = depth  # of the command below the supervisor
        loop = asyncio.get_running_loop()
        # Resolves to the command's status, as a shell gives it, once every process has exited.
        self.exited: asyncio.Future[int] = loop.create_future()

        def wait() -> None:
            if (status := supervisor.wait()) < 0:  # It was killed before it could clean up.
                _kill_tree(tree_id)
                status = 128 - status
            loop.call_soon_threadsafe(self.exited.set_result, status)

        threading.Thread(target=wait, daemon=True).start()

    def command_pid(self) -> int | None:
        """Return the command's process id, or None if it is not running."""
        with contextlib.suppress(psutil.Error, ValueError):
            process = self._supervisor
            for _ in range(self._depth):  # Younger children are adopted orphans.
                process = min(process.children(), key=lambda p: (p.create_time(), p.pid))
            return process.pid
        return None

    def cpu_seconds(self) -> float:
        """Return the tree's CPU time, including children that have exited, such as compilers."""
        seconds = 0.0
        for process in self._descendants():
            with contextlib.suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])
        return seconds

    def listens_on(self, port: int) -> bool:
        for process in self._descendants():
            with contextlib.suppress(psutil.Error):
                sockets = process.net_connections("tcp")
                if any(s.status == psutil.CONN_LISTEN and s.laddr.port == port for s in sockets):
                    return True
        return False

    def _descendants(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return self._supervisor.children(recursive=True)
        return []


@contextlib.asynccontextmanager
async def run_supervised(
    command: Sequence[str],
    environ: Mapping[str, str],
    cpus: Sequence[int] = (),
    on_line: Callable[[str], None] | None = None,
    *,
    double_fork: bool = False,
) -> AsyncIterator[ProcessTree]:
    """Run a command for the length of the context, which exits only when the whole tree is gone.

    `on_line` gets the output on a thread of its own, so that a slow log holds up no request.
    Without it, the command shares Berth's terminal. `supervisor.py` explains `double_fork`.
    """
    tree_id = secrets.token_hex(8)
    read_fd, write_fd = os.pipe()
    launcher = [sys.executable, "-P", "-m", _SUPERVISOR_MODULE]
    if double_fork:
        launcher.append("--double-fork")
    try:
        supervisor = subprocess.Popen(  # noqa: ASYNC220 (it only forks)
            [*launcher, str(read_fd), format_ranges(cpus), *command],
            env={**environ, _TREE_ID_VARIABLE: tree_id},
            pass_fds=[read_fd],
            stdin=subprocess.DEVNULL if on_line else None,
            stdout=subprocess.PIPE if on_line else None,
            stderr=subprocess.STDOUT if on_line else None,
            # Ctrl-C must reach only Berth, which then stops its engines in order.
            start_new_session=bool(on_line),
        )
    except BaseException:
        os.close(write_fd)
        raise
    finally:
        os.close(read_fd)
    _supervisor_pipes.add(write_fd)
    tree = ProcessTree(supervisor, tree_id, depth=2 if double_fork else 1)
    reader = threading.Thread(target=_read_lines, args=(supervisor, on_line), daemon=True)
    reader.start()
    try:
        yield tree
    finally:
        _supervisor_pipes.discard(write_fd)
        with contextlib.suppress(OSError):
            os.write(write_fd, b"x")
        os.close(write_fd)
        was_cancelled = False
        while not tree.exited.done():  # Cancellation is put off until the processes are gone.
            try:
                await asyncio.shield(tree.exited)
            except asyncio.CancelledError:
                was_cancelled = True
        if was_cancelled:
            raise asyncio.CancelledError
        await asyncio.to_thread(reader.join, _OUTPUT_DRAIN_SECONDS)


def _read_lines(process: "subprocess.Popen[bytes]", on_line: Callable[[str], None] | None) -> None:
    if process.stdout and on_line:
        with process.stdout as output:
            while line := output.readline(_MAX_LINE_BYTES):
                on_line(line.decode(errors="replace"))


def _kill_tree(tree_id: str) -> None:
    """Kill the processes that have inherited `tree_id`, whatever session they have moved to."""
    while survivors := [p for p in psutil.process_iter() if _read_tree_id(p) == tree_id]:
        for process in survivors:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(survivors, timeout=0.1)


def _read_tree_id(process: psutil.Process) -> str | None:
    with contextlib.suppress(psutil.Error, OSError):
        return process.environ().get(_TREE_ID_VARIABLE)
    return None


class EngineLog:
    """Logs the output of one engine process, and keeps its end for diagnosing a failure.

    One thread writes it, and the event loop reads it.
    """

    def __init__(self, replica_name: str, api_key: str) -> None:
        self._replica_name = replica_name
        self._api_key = api_key
        self._lines: deque[str] = deque(maxlen=_MAX_KEPT_LINES)
        self.last_line_time = time.monotonic()

    def add(self, raw_line: str) -> None:
        """Record a line, without its colors or the engine's API key."""
        self.last_line_time = time.monotonic()
        visible = raw_line.rstrip().rpartition("\r")[2]  # the latest state of a progress bar
        redacted = _ANSI_ESCAPE.sub("", visible).replace(self._api_key, "<key>")
        if line := sanitize_line(redacted.expandtabs()):
            self._lines.append(line)
            logger.info("[%s] %s", self._replica_name, line)

    def lines(self) -> list[str]:
        return list(self._lines.copy())  # Copying a deque is atomic, and iterating over it is not.

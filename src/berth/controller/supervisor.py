"""The process between Berth and a command, which makes sure that no descendant outlives either.

    python -m berth.controller.supervisor [--double-fork] PIPE_FD CPUS COMMAND...

The supervisor runs the command, pinned to CPUS unless that is empty. It terminates all of its
descendants when the command exits, or when the pipe is written to or closed. Berth holds the other
end, so the pipe closes however Berth dies. A parent-death signal would miss grandchildren. As a
subreaper, the supervisor inherits even those that have been orphaned.

Ray kills the direct children of a dying actor. With `--double-fork`, a second supervisor below the
first survives that, and cleans up.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading

import psutil

from berth.utils.units import parse_ranges

_PR_SET_CHILD_SUBREAPER = 36
_TERMINATE_GRACE_SECONDS = 3


def supervise(pipe_fd: int, cpus: list[int], command: list[str], double_fork: bool) -> int:
    """Return the command's status as a shell would, or 0 if the supervisor had to stop it."""
    if sys.platform == "linux" and cpus:  # Memory then comes from the same NUMA node.
        os.sched_setaffinity(0, cpus)
    _become_subreaper()
    # A signal to the process group reaches the command too. Only Berth decides when this stops.
    for signal_number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, lambda *_: None)
    if double_fork and (inner_pid := os.fork()):
        status = os.waitstatus_to_exitcode(os.waitpid(inner_pid, 0)[1])
    else:
        _become_subreaper()  # A fork does not inherit this.
        status = _run_command(pipe_fd, command)
    _terminate_descendants()
    return 128 - status if status < 0 else status


def _run_command(pipe_fd: int, command: list[str]) -> int:
    """Start the command, and wait for it to exit or for the pipe to become readable."""
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        sys.stderr.write(f"Cannot run {command[0]}: {error.strerror}.\n")
        return 127
    finished = threading.Event()

    def watch_pipe() -> None:
        os.read(pipe_fd, 1)
        finished.set()

    def watch_child() -> None:
        child.wait()
        finished.set()

    for watch in (watch_pipe, watch_child):
        threading.Thread(target=watch, daemon=True).start()
    finished.wait()
    return child.returncode or 0


def _become_subreaper() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _terminate_descendants() -> None:
    """Send SIGTERM, and then SIGKILL until no descendant is left."""
    stop_signal = signal.SIGTERM
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(stop_signal)
                process.resume()  # A suspended process would never handle the signal.
        psutil.wait_procs(descendants, timeout=_TERMINATE_GRACE_SECONDS)
        stop_signal = signal.SIGKILL


def main() -> None:
    double_fork = sys.argv[1] == "--double-fork"
    pipe_fd, cpus, *command = sys.argv[2 if double_fork else 1 :]
    sys.exit(supervise(int(pipe_fd), parse_ranges(cpus), command, double_fork))


if __name__ == "__main__":
    main()

"""Runs a command, and ends all of its descendants when it exits or a pipe stirs or closes.

Berth holds the other end of that pipe, which closes however Berth dies. A parent-death signal
would miss grandchildren; as a subreaper, the keeper inherits even those that were orphaned.
Its arguments are the pipe's descriptor, the CPUs to pin the command to (if any), and the command.
Before them, `--doubled` makes it two, as Ray kills a dying actor's own children.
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
_GRACE_SECONDS = 3


def _adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _end_descendants() -> None:
    stop = signal.SIGTERM
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(stop)
                process.resume()  # one that is stopped would never see the signal
        psutil.wait_procs(descendants, timeout=_GRACE_SECONDS)
        stop = signal.SIGKILL


def keep(lifeline: int, cpus: list[int], command: list[str], doubled: bool) -> int:
    """Returns the command's status as a shell would, or 0 if the keeper had to end it."""
    if sys.platform == "linux" and cpus:  # memory then comes from the same node
        os.sched_setaffinity(0, cpus)
    _adopt_orphans()
    over = threading.Event()
    # Sent to a whole group, these reach the command too. It is for Berth to say when it must go.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    if doubled and (second := os.fork()):
        status = os.waitstatus_to_exitcode(os.waitpid(second, 0)[1])
        _end_descendants()
        return 128 - status if status < 0 else status
    _adopt_orphans()  # a fork does not inherit that
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        return 127

    def watch_parent() -> None:
        os.read(lifeline, 1)
        over.set()

    def watch_child() -> None:
        child.wait()
        over.set()

    for watch in (watch_parent, watch_child):
        threading.Thread(target=watch, daemon=True).start()
    over.wait()
    status = child.returncode or 0
    _end_descendants()
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    is_doubled = sys.argv[1] == "--doubled"
    descriptor, pinned, *words = sys.argv[1 + is_doubled :]
    sys.exit(keep(int(descriptor), parse_ranges(pinned), words, is_doubled))

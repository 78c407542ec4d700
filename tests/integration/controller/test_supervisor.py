import asyncio
import os
import sys

import psutil
import pytest

from berth.controller.process import run_supervised
from tests.support.servers import filter_alive, wait_until

# Leaves an orphan that ignores SIGTERM (in a session of its own, if asked), and exits
# with status 7 once the note of their ids is deleted.
UNRULY = """
import os, pathlib, signal, sys, time
note, session = pathlib.Path(sys.argv[1]), sys.argv[2]
signal.signal(signal.SIGTERM, signal.SIG_IGN)
engine = os.getpid()
if not os.fork():
    if session == "own":
        os.setsid()
    if os.fork():
        os._exit(0)
    note.write_text(f"{engine} {os.getpid()}")
    time.sleep(300)
while note.exists():
    time.sleep(0.01)
sys.exit(7)
"""


@pytest.mark.parametrize(
    ("event", "session", "status"),
    [("stop", "own", 0), ("engine exits", "own", 7), ("keeper is killed", "own", 137)],
)
def test_no_descendant_survives(tmp_path, event, session, status):
    note = tmp_path / "pids"
    note.touch()

    async def scenario():
        async with run_supervised(
            [sys.executable, "-c", UNRULY, str(note), session], os.environ
        ) as tree:
            processes = [psutil.Process(int(pid)) for pid in wait_until(note.read_text).split()]
            if event == "engine exits":
                note.unlink()
            elif event == "keeper is killed":
                processes[0].parent().kill()
            if event != "stop":
                await tree.exited
        return processes, tree.exited.result()

    processes, found = asyncio.run(scenario())
    assert found == status
    assert not filter_alive(processes)

import asyncio
import os
import sys

import psutil
import pytest

from berth.controller.process import run_supervised
from tests.support.servers import filter_alive, wait_until

# This program leaves an orphan that ignores SIGTERM, in a session of its own. It writes both
# process ids to a file, and exits with status 7 once that file is deleted.
LEAVES_AN_ORPHAN = """
import os, pathlib, signal, sys, time
pid_file = pathlib.Path(sys.argv[1])
signal.signal(signal.SIGTERM, signal.SIG_IGN)
engine = os.getpid()
if not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
    pid_file.write_text(f"{engine} {os.getpid()}")
    time.sleep(300)
while pid_file.exists():
    time.sleep(0.01)
sys.exit(7)
"""


@pytest.mark.parametrize(
    ("event", "status"),
    [("stop", 0), ("engine exits", 7), ("supervisor is killed", 137)],
)
def test_no_descendant_survives(tmp_path, event, status):
    pid_file = tmp_path / "pids"
    pid_file.touch()

    async def scenario():
        async with run_supervised(
            [sys.executable, "-c", LEAVES_AN_ORPHAN, str(pid_file)], os.environ
        ) as tree:
            processes = [psutil.Process(int(pid)) for pid in wait_until(pid_file.read_text).split()]
            if event == "engine exits":
                pid_file.unlink()
            elif event == "supervisor is killed":
                processes[0].parent().kill()
            if event != "stop":
                await tree.exited
        return processes, tree.exited.result()

    processes, exit_status = asyncio.run(scenario())
    assert exit_status == status
    assert not filter_alive(processes)

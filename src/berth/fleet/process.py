"""A command under a keeper."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator

from berth.engines.adapter import Launch
from berth.units import ranges_text


@contextlib.asynccontextmanager
async def kept(launch: Launch) -> AsyncIterator["asyncio.Task[int]"]:
    """Yields a task that ends with the exit status. On leaving, the whole tree is gone."""
    keeper = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "berth.fleet.keeper", ranges_text(launch.cpus)),
        *launch.command,
        env={**os.environ, **launch.env},
        stdin=asyncio.subprocess.PIPE,
        stdout=sys.__stderr__,  # standard output is Berth's own
        start_new_session=True,  # so that Ctrl-C reaches Berth alone, which then stops in order
    )
    assert keeper.stdin is not None

    async def wait() -> int:
        status = await keeper.wait()
        if status < 0:  # the keeper itself was killed, and ended nothing
            with contextlib.suppress(ProcessLookupError):
                os.killpg(keeper.pid, signal.SIGKILL)
        return 128 - status if status < 0 else status

    exited = asyncio.create_task(wait())
    try:
        yield exited
    finally:
        keeper.stdin.close()
        await asyncio.shield(exited)

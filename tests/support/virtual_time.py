"""An event loop whose clock jumps to the next timer, so that a test of timeouts takes no time."""

import asyncio
import gc
import selectors

# Every iteration takes a little time, as on a real clock.
_ITERATION_SECONDS = 1e-6


class _JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: every task is waiting, and no timer is set"
        self.now += timeout + _ITERATION_SECONDS
        return []


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """It does no I/O and cannot wait for threads, so a run is deterministic."""

    def __init__(self):
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


def run_in_virtual_time(coroutine):
    """Run a coroutine. Fail if it leaves a task behind, or if asyncio would log an error."""
    errors = []
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))
        result = runner.run(coroutine)
        assert not asyncio.all_tasks(runner.get_loop())
        gc.collect(0)  # An exception that nobody retrieved is reported when its task is freed.
    assert not errors
    return result

"""Steps the engine on a thread of its own, and carries jobs and progress across to it."""

import asyncio
import itertools
import queue
import threading
from collections.abc import Callable
from functools import partial

from berth.inference.core.engine import EngineCore
from berth.inference.core.request import EncoderDecoderRequest, EngineRequest, RequestOutput

Listener = Callable[[RequestOutput], None]


class AsyncEngine:
    """Its methods and all listeners run on the event loop. Only the thread touches the engine."""

    def __init__(self, engine: EngineCore) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._listeners: dict[int, Listener] = {}
        self.steps = 0  # the gateway's sign of life
        self._ids = itertools.count()
        # Holds the exception if a step ever fails: the engine's state cannot be trusted after.
        self.failure: asyncio.Future[None] = self._loop.create_future()
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    def submit(self, job: EngineRequest | EncoderDecoderRequest, listener: Listener) -> int:
        job_id = next(self._ids)
        self._listeners[job_id] = listener
        self._commands.put(partial(self._engine.add_request, job_id, job))
        return job_id

    def cancel(self, job_id: int) -> None:
        if self._listeners.pop(job_id, None):
            self._commands.put(partial(self._engine.abort, job_id))

    def _run(self) -> None:
        try:
            while True:
                while not self._engine.has_unfinished_requests or not self._commands.empty():
                    self._commands.get()()
                if progress := self._engine.step():
                    self._loop.call_soon_threadsafe(self._deliver, progress)
                self.steps += 1
        except Exception as error:
            self._loop.call_soon_threadsafe(self.failure.set_exception, error)

    def _deliver(self, batch: list[RequestOutput]) -> None:
        for progress in batch:
            if listener := self._listeners.get(progress.request_id):
                if progress.finished:
                    del self._listeners[progress.request_id]
                listener(progress)

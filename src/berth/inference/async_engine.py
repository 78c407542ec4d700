"""Runs the engine core on its own thread, behind an asyncio interface."""

import asyncio
import itertools
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial

from berth.inference.core.engine import EngineCore
from berth.inference.core.request import EncoderDecoderRequest, EngineRequest, RequestOutput
from berth.protocol.errors import ApiError


class AsyncEngine:
    """Steps an `EngineCore` in the background. Call its methods from the event loop only.

    Only the engine thread changes the core. The event loop sends it commands through a queue.

    Attributes:
        num_steps: The steps run so far. The gateway's watchdog reads it to detect a hang.
        failure: Receives the exception if a step raises. The core's state cannot be trusted
            after that, so the process must exit.
    """

    def __init__(self, core: EngineCore) -> None:
        self.core, self.description = core, core.executor.description
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._output_queues: dict[int, asyncio.Queue[RequestOutput]] = {}  # By request id.
        self._request_ids = itertools.count()
        self.num_steps = 0
        self.failure: asyncio.Future[None] = self._loop.create_future()
        threading.Thread(target=self._run_steps, name="engine", daemon=True).start()

    async def generate(
        self, requests: Sequence[EngineRequest | EncoderDecoderRequest], max_in_flight: int = 1
    ) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Run the requests, and yield each output with its request's index in `requests`.

        At most `max_in_flight` of them are in the engine at once. Closing or cancelling the
        generator aborts those that remain. Raises `ApiError` if one of them fails.
        """
        outputs: asyncio.Queue[RequestOutput] = asyncio.Queue()
        in_flight: dict[int, int] = {}  # Maps a request id to its index in `requests`.
        num_submitted = 0
        try:
            while in_flight or num_submitted < len(requests):
                while len(in_flight) < max_in_flight and num_submitted < len(requests):
                    request_id, request = next(self._request_ids), requests[num_submitted]
                    in_flight[request_id], self._output_queues[request_id] = num_submitted, outputs
                    self._commands.put(partial(self.core.add_request, request_id, request))
                    num_submitted += 1
                output = await outputs.get()
                if output.error:
                    raise ApiError(output.error, status=400 if output.is_client_error else 500)
                yield in_flight[output.request_id], output
                if output.finished:
                    del in_flight[output.request_id], self._output_queues[output.request_id]
        finally:
            for request_id in in_flight:
                del self._output_queues[request_id]
                self._commands.put(partial(self.core.abort, request_id))

    def _run_steps(self) -> None:
        try:
            while True:
                # Run every queued command. With no request to step, this blocks until one comes.
                while not self.core.has_unfinished_requests or not self._commands.empty():
                    self._commands.get()()
                if outputs := self.core.step():
                    self._loop.call_soon_threadsafe(self._deliver, outputs)
                self.num_steps += 1
        except Exception as error:
            self._loop.call_soon_threadsafe(self.failure.set_exception, error)

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            if output_queue := self._output_queues.get(output.request_id):
                output_queue.put_nowait(output)

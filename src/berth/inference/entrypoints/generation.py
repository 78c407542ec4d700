"""The built-in engine behind OpenAI's routes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from berth.inference.async_engine import AsyncEngine
from berth.inference.core.request import EngineRequest, RequestOutput
from berth.inference.entrypoints.responses import Answer, start_answer
from berth.inference.text.input_processor import InputProcessor
from berth.protocol.errors import ApiError
from berth.protocol.reply import Health, ModelCard, Reply
from berth.protocol.requests import GenerationRequest

# How much of a list of prompts is queued at once. The rest waits here, behind other clients.
_SEQUENCES_AT_ONCE = 32


class Service:
    def __init__(
        self, name: str, intake: InputProcessor, worker: AsyncEngine, health: Health
    ) -> None:
        self._name = name
        self._intake = intake
        self._worker = worker
        self._health = health

    def health(self) -> dict[str, Any]:
        return self._health()

    def models(self) -> list[ModelCard]:
        return [ModelCard(self._name, self._intake.context)]

    @contextlib.asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[Reply]:
        # A turn on a thread for each prompt: other requests get theirs between, and a client that
        # leaves stops the rest.
        unread, numbered = self._intake.jobs(request), {}
        while item := await asyncio.to_thread(lambda: next(unread, None)):
            numbered[item[0]] = item[1]
        jobs = [numbered[index] for index in sorted(numbered)]
        answer = start_answer(request, jobs, request.model or self._name, self._intake.tokenizer)
        running: dict[int, int] = {}  # job id -> index of its prompt
        pieces = self._write(answer, jobs, running)
        try:
            yield Reply(pieces if request.stream else b"".join([piece async for piece in pieces]))
        finally:
            for job_id in running:
                self._worker.cancel(job_id)

    async def _write(
        self, answer: Answer, jobs: list[EngineRequest], running: dict[int, int]
    ) -> AsyncIterator[bytes]:
        inbox: asyncio.Queue[RequestOutput] = asyncio.Queue()
        submitted, at_once = 0, max(1, _SEQUENCES_AT_ONCE // jobs[0].options.width)
        if opening := answer.begin():
            yield opening
        while running or submitted < len(jobs):
            while len(running) < at_once and submitted < len(jobs):
                running[self._worker.submit(jobs[submitted], inbox.put_nowait)] = submitted
                submitted += 1
            progress = await inbox.get()
            if progress.error:
                raise ApiError(progress.error, status=500)
            if events := answer.add(running[progress.request_id], progress):
                yield events
            if progress.finished:
                del running[progress.request_id]
        yield answer.end()

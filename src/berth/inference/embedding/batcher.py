"""Batches the texts of concurrent embedding requests, and pools their hidden states."""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from berth.inference.executor_interface import DeviceOutOfMemory, Embedder
from berth.protocol.engine_limits import MAX_EMBEDDING_SEQS
from berth.protocol.errors import ApiError

Vector = NDArray[np.float32]
# Each reduces [tokens, hidden size] to a new array, as the next step overwrites the hidden states.
_POOLERS = {"cls": lambda x: x[0].copy(), "mean": lambda x: x.mean(0), "max": lambda x: x.max(0)}
_OUT_OF_MEMORY_MESSAGE = "The device ran out of memory during this request. Try again."


@dataclass
class _Request:
    """One caller's tokenized texts, and the vectors computed for them so far."""

    texts: Sequence[Sequence[int]]
    future: "asyncio.Future[list[Vector]]"
    num_scheduled: int = 0
    vectors: list[Vector] = field(default_factory=list)


class EmbeddingBatcher:
    """Fills each batch round-robin, so that a large request does not block a small one.

    Attributes:
        num_steps: The batches run so far. The gateway's watchdog reads it to detect a hang.
        failure: The batching task, which ends only if a step raises an unexpected exception.
    """

    def __init__(self, embedder: Embedder, pooling_mode: str, max_num_batched_tokens: int) -> None:
        self._embedder, self.description = embedder, embedder.description
        self._pool = _POOLERS[pooling_mode]
        self._max_num_batched_tokens = max_num_batched_tokens
        self._waiting: deque[_Request] = deque()
        self._has_work = asyncio.Event()
        self.num_steps = 0
        self.failure = asyncio.create_task(self._run_steps())

    async def embed(self, texts: Sequence[Sequence[int]]) -> list[Vector]:
        """Return one pooled vector for each tokenized text. Cancelling drops the texts left."""
        request = _Request(texts, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        self._has_work.set()
        return await request.future

    async def _run_steps(self) -> None:
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        while await self._has_work.wait():
            requests, texts = self._schedule()
            if not texts:
                self._has_work.clear()
                continue
            try:
                vectors = await loop.run_in_executor(thread, self._step, texts)
            except DeviceOutOfMemory:
                for request in requests:
                    if not request.future.done():
                        request.future.set_exception(ApiError(_OUT_OF_MEMORY_MESSAGE, status=500))
                continue
            self.num_steps += 1
            for request, vector in zip(requests, vectors, strict=True):
                request.vectors.append(vector)
                if len(request.vectors) == len(request.texts) and not request.future.done():
                    request.future.set_result(request.vectors)

    def _schedule(self) -> tuple[list[_Request], list[Sequence[int]]]:
        """Choose the next batch. Returns the request that owns each text, and the texts."""
        requests: list[_Request] = []
        texts, num_tokens = [], 0
        while self._waiting and len(requests) < MAX_EMBEDDING_SEQS:
            request = self._waiting[0]
            if request.future.done() or request.num_scheduled == len(request.texts):
                self._waiting.popleft()
                continue
            text = request.texts[request.num_scheduled]
            if (num_tokens := num_tokens + len(text)) > self._max_num_batched_tokens:
                break
            requests.append(request)
            texts.append(text)
            request.num_scheduled += 1
            self._waiting.rotate(-1)
        return requests, texts

    def _step(self, texts: Sequence[Sequence[int]]) -> list[Vector]:
        boundaries = np.cumsum([len(text) for text in texts])[:-1]
        return list(map(self._pool, np.split(self._embedder.hidden_states(texts), boundaries)))

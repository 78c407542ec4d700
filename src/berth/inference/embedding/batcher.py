"""Fills each step with texts from all waiting requests in turn, and pools what comes out."""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from berth.inference.executor_interface import MAX_EMBEDDING_SEQS, DeviceOutOfMemory, Embedder
from berth.protocol.errors import ApiError

Vector = NDArray[np.float32]
_POOLS = {"cls": lambda x: x[0].copy(), "mean": lambda x: x.mean(0), "max": lambda x: x.max(0)}


@dataclass
class _Request:
    texts: Sequence[Sequence[int]]
    done: "asyncio.Future[list[Vector]]"
    taken: int = 0
    vectors: list[Vector] = field(default_factory=list)


class Batcher:
    def __init__(self, embedder: Embedder, pooling: str, rows: int) -> None:
        self._embedder = embedder
        self._pool = _POOLS[pooling]
        self._rows = rows
        self._waiting: deque[_Request] = deque()
        self._has_work = asyncio.Event()
        self.steps = 0
        self.failure = asyncio.create_task(self._run())  # it ends in no other way

    async def embed(self, texts: Sequence[Sequence[int]]) -> list[Vector]:
        request = _Request(texts, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        self._has_work.set()
        return await request.done

    async def _run(self) -> None:
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        while await self._has_work.wait():
            owners, texts = self._take()
            if not texts:
                self._has_work.clear()
                continue
            try:
                vectors = await loop.run_in_executor(thread, self._step, texts)
            except DeviceOutOfMemory:
                for request in (owner for owner in owners if not owner.done.done()):
                    request.done.set_exception(ApiError("The device is out of memory.", status=500))
                continue
            self.steps += 1
            for request, vector in zip(owners, vectors, strict=True):
                request.vectors.append(vector)
                if len(request.vectors) == len(request.texts) and not request.done.done():
                    request.done.set_result(request.vectors)

    def _take(self) -> tuple[list[_Request], list[Sequence[int]]]:
        owners: list[_Request] = []
        texts, rows = [], 0
        while self._waiting and len(owners) < MAX_EMBEDDING_SEQS:
            request = self._waiting[0]
            if request.done.done() or request.taken == len(request.texts):
                self._waiting.popleft()
                continue
            if (rows := rows + len(request.texts[request.taken])) > self._rows:
                break
            owners.append(request)
            texts.append(request.texts[request.taken])
            request.taken += 1
            self._waiting.rotate(-1)
        return owners, texts

    def _step(self, texts: Sequence[Sequence[int]]) -> list[Vector]:
        ends = np.cumsum([len(text) for text in texts])[:-1]
        return list(map(self._pool, np.split(self._embedder.hidden_states(texts), ends)))

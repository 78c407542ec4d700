"""Decoding steps as CUDA graphs, one for each of a few batch sizes."""

import bisect
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

Replay = Callable[[], Tensor]

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192)


class Capture(Protocol):
    def __call__(self, forward: Replay) -> Replay:
        """What it returns does the same work, on whatever its tensors hold by then."""


def bucket(rows: int) -> int | None:
    """The size that so many rows are padded to."""
    return SIZES[bisect.bisect_left(SIZES, rows)] if rows <= SIZES[-1] else None


class CudaCapture:
    """Its graphs share their working memory and their output, as only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._logits: Tensor | None = None

    def __call__(self, forward: Replay) -> Replay:
        """The largest size must come first."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):  # libraries set themselves up outside the capture
            example = forward()
        torch.cuda.synchronize()
        if self._logits is None:
            self._logits = torch.empty_like(example)
        logits, graph = self._logits[: len(example)], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            logits.copy_(forward())

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay

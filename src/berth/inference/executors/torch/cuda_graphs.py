"""Captures decode steps as CUDA graphs, one for each of a few batch sizes."""

from collections.abc import Callable

import torch
from torch import Tensor

Forward = Callable[[], Tensor]  # runs the model on the present batch, and returns its logits
# Returns a function that repeats the same work, on whatever the same tensors hold by then.
Capture = Callable[[Forward], Forward]

CAPTURE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192)


class CudaGraphCapture:
    """A `Capture` whose graphs share a memory pool and an output, as only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._logits: Tensor | None = None

    def __call__(self, forward: Forward) -> Forward:
        """Capture one batch size. The largest must come first, since it sizes the output."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):  # let libraries initialize outside the capture
            warm_up_logits = forward()
        torch.cuda.synchronize()
        if self._logits is None:
            self._logits = torch.empty_like(warm_up_logits)
        logits, graph = self._logits[: len(warm_up_logits)], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            logits.copy_(forward())

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay

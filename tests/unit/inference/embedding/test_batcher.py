"""Batching and pooling of embedding requests, on a fake embedder."""

import asyncio

import numpy as np
import pytest

from berth.inference.embedding.batcher import EmbeddingBatcher
from berth.inference.executor_interface import DeviceOutOfMemory


class FakeEmbedder:
    """A token's hidden state is its id. The id 0 runs out of memory."""

    description = "a fake embedder"

    def __init__(self):
        self.batches = []

    def hidden_states(self, texts):
        self.batches.append(texts)
        states = np.concatenate(texts, dtype=np.float32)[:, None]
        if not states.all():
            raise DeviceOutOfMemory
        return states


def embed_together(embedder, pooling_mode, *requests):
    async def main():
        batcher = EmbeddingBatcher(embedder, pooling_mode, max_num_batched_tokens=3)
        return await asyncio.gather(*map(batcher.embed, requests), return_exceptions=True)

    return asyncio.run(main())


@pytest.mark.parametrize(("mode", "expected"), [("cls", 1), ("mean", 3), ("max", 6)])
def test_hidden_states_are_pooled(mode, expected):
    assert embed_together(FakeEmbedder(), mode, [[1, 6, 2]]) == [[expected]]


def test_a_small_request_does_not_wait_for_a_large_one():
    embedder = FakeEmbedder()
    vectors = embed_together(embedder, "cls", [[1], [2], [3], [4]], [[9]])
    assert vectors == [[1, 2, 3, 4], [9]]
    assert embedder.batches == [[[1], [9], [2]], [[3], [4]]]


def test_running_out_of_memory_fails_only_the_requests_in_the_batch():
    failed, later = embed_together(FakeEmbedder(), "cls", [[0, 0, 0]], [[5]])
    assert (failed.status, later) == (500, [5])

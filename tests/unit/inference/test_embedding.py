"""Tokenizing, batching and pooling of embedding requests, with no model."""

import asyncio
import json

import numpy as np
import pytest

from berth.inference.embedding import EmbeddingBatcher, EmbeddingProcessor, TokenizedText
from berth.inference.executor_interface import DeviceOutOfMemory
from berth.protocol.errors import ApiError
from tests.support.checkpoints import write_byte_tokenizer
from tests.support.engines import make_config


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
        calls = [batcher.embed(list(map(TokenizedText, texts))) for texts in requests]
        return await asyncio.gather(*calls, return_exceptions=True)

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


@pytest.fixture
def processor(tmp_path):
    sizes = {"vocab_size": 259, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "max_position_embeddings": 16}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", **sizes}))
    write_byte_tokenizer(tmp_path)
    return EmbeddingProcessor(make_config(tmp_path, max_model_len=4))


@pytest.mark.parametrize(("truncate_to", "length"), [(-1, 4), (2, 2), (9, 4)])
def test_token_ids_are_truncated_to_the_lower_limit(processor, truncate_to, length):
    assert processor.tokenize([1, 2, 3, 4, 5], 0, truncate_to) == [1, 2, 3, 4][:length]


def test_a_truncated_text_keeps_its_last_token(processor):
    assert processor.tokenize("abcdef", 0, -1)[-1] == processor.tokenize("f", 0, None)[-1]


@pytest.mark.parametrize(
    ("item", "code"),
    [([1] * 5, "context_length_exceeded"), ([259], None), ([-1], None), ([], None)],
)
def test_an_invalid_input_is_refused(processor, item, code):
    with pytest.raises(ApiError) as caught:
        processor.tokenize(item, 0, None)
    assert (caught.value.param, caught.value.code) == ("input", code)

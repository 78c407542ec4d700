"""Tokenizing, batching and pooling for embedding models.

These models have no KV cache and no decoding, so they bypass the scheduler.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from berth.inference.config import EngineConfig
from berth.inference.executor_interface import DeviceOutOfMemory, Embedder
from berth.inference.text.tokenizer import Tokenizer
from berth.models.bert import BertConfig
from berth.protocol.engine_limits import MAX_EMBEDDING_SEQS
from berth.protocol.errors import ApiError, ContextLengthError, FieldError

Vector = NDArray[np.float32]
# Each reduces [tokens, hidden size] to a new array, as the next step overwrites the hidden states.
_POOLERS = {"cls": lambda x: x[0].copy(), "mean": lambda x: x.mean(0), "max": lambda x: x.max(0)}
_OUT_OF_MEMORY_MESSAGE = "The device ran out of memory during this request. Try again."


class TokenizedText(list[int]):
    """An input's token ids. Pooling leaves out the first `num_unpooled`, which are its prompt's."""

    num_unpooled = 0


class EmbeddingProcessor:
    """Tokenizes texts and normalizes vectors as sentence-transformers does, on any thread."""

    def __init__(self, config: EngineConfig) -> None:
        self.model_config = config.checkpoint.parse_config(BertConfig)
        self.tokenizer = Tokenizer(config.checkpoint.tokenizer())
        self._max_model_len = config.max_model_len
        # The prompts that pooling leaves out, longest first. The gateway has put one in the text.
        prompts = filter(None, config.checkpoint.embedding_prompts.prompts.values())
        is_pooled = self.model_config.sentence.include_prompt
        self._unpooled_prompts = [] if is_pooled else sorted(prompts, key=len, reverse=True)

    def tokenize(self, item: str | list[int], index: int, truncate_to: int | None) -> TokenizedText:
        """Return the token ids of the input at `index`. Raises `ApiError` if it is invalid.

        An input that is too long is refused unless `truncate_to` is set. A value of -1 truncates it
        to the model's own limit.
        """
        max_len = self._max_model_len
        if truncate_to and truncate_to > 0:
            max_len = min(truncate_to, max_len)
        token_ids = self._encode(item, max_len) if isinstance(item, str) else item
        if len(token_ids) > max_len:
            if not truncate_to:
                raise ContextLengthError("input", len(token_ids), max_len)
            # A truncated text keeps the special token that closes it.
            last_id = token_ids[-1 if isinstance(item, str) else max_len - 1]
            token_ids = [*token_ids[: max_len - 1], last_id]
        max_id = self.model_config.vocab_size - 1
        if not token_ids or min(token_ids) < 0 or max(token_ids) > max_id:
            raise FieldError("input", f"item {index} must be text or token ids 0 to {max_id}.")
        tokenized = TokenizedText(token_ids)
        for prompt in self._unpooled_prompts:
            if isinstance(item, str) and item.startswith(prompt):
                # The count leaves out the token that closes a text.
                tokenized.num_unpooled = min(len(self._encode(prompt, max_len)), len(token_ids)) - 1
                break
        return tokenized

    def _encode(self, text: str, max_len: int) -> list[int]:
        # Text beyond this cannot fit, and cutting it bounds the tokenizer's work.
        text = text.strip()[: (max_len + 1) * self.tokenizer.max_chars_per_word]
        text = text.lower() if self.model_config.sentence.do_lower_case else text
        return self.tokenizer.encode(text, add_special_tokens=True)

    def stack_vectors(self, vectors: list[Vector], dimensions: int | None) -> NDArray[np.float32]:
        """Return one row for each vector, cut to `dimensions`, and normalized as configured."""
        matrix = np.stack(vectors)[:, :dimensions]
        if self.model_config.sentence.normalize:
            matrix /= np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
        if not np.isfinite(matrix).all():
            raise ApiError("The model produced an embedding that is not finite.", status=500)
        return matrix


@dataclass
class _Request:
    """One caller's tokenized texts, and the vectors computed for them so far."""

    texts: Sequence[TokenizedText]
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

    async def embed(self, texts: Sequence[TokenizedText]) -> list[Vector]:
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

    def _schedule(self) -> tuple[list[_Request], list[TokenizedText]]:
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

    def _step(self, texts: Sequence[TokenizedText]) -> list[Vector]:
        boundaries = np.cumsum([len(text) for text in texts])[:-1]
        states = np.split(self._embedder.hidden_states(texts), boundaries)
        pooled_rows = (rows[text.num_unpooled :] for rows, text in zip(states, texts, strict=True))
        return list(map(self._pool, pooled_rows))

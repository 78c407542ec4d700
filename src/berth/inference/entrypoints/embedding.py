"""The route of an embedding model."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncIterator

import numpy as np
from pydantic_core import to_json
from starlette.requests import Request

from berth.http.frontend import ApiRoute, ReplyContext
from berth.inference.config import EngineConfig
from berth.inference.embedding.batcher import EmbeddingBatcher, Vector
from berth.inference.entrypoints.frontend import EngineFrontend
from berth.inference.executors.factory import load_embedder
from berth.inference.text.tokenizer import Tokenizer
from berth.models.bert import BertConfig
from berth.protocol.embeddings import EmbeddingRequest
from berth.protocol.errors import ApiError, FieldError
from berth.protocol.reply import Reply


class EmbeddingFrontend(EngineFrontend):
    """Serves OpenAI's embeddings, preprocessing texts as sentence-transformers does."""

    engine: EmbeddingBatcher

    def __init__(self, config: EngineConfig) -> None:
        self._config, self._model = config, config.checkpoint.parse_config(BertConfig)
        self._tokenizer = Tokenizer(config.checkpoint.tokenizer())
        embedder, pooling_mode = load_embedder(config), self._model.sentence.pooling_mode
        self.engine = EmbeddingBatcher(embedder, pooling_mode, config.max_num_batched_tokens)

    @ApiRoute("POST", EmbeddingRequest.route)
    async def embed(self, request: Request) -> ReplyContext:
        return self._embed(await self.bodies.parse(EmbeddingRequest, request))

    @contextlib.asynccontextmanager
    async def _embed(self, request: EmbeddingRequest) -> AsyncIterator[Reply]:
        if (request.dimensions or 0) > (size := self._model.hidden_size):
            raise FieldError("dimensions", f"this model's embeddings have only {size} dimensions.")
        texts = await asyncio.to_thread(
            lambda: [self._tokenize(request, index) for index in range(len(request.input))]
        )
        vectors, num_tokens = await self.engine.embed(texts), sum(map(len, texts))
        yield Reply(await asyncio.to_thread(self._write_body, request, vectors, num_tokens))

    def _tokenize(self, request: EmbeddingRequest, index: int) -> list[int]:
        item, truncate_to = request.input[index], request.truncate_prompt_tokens or 0
        max_len = self._config.max_model_len
        if truncate_to > 0:  # A value of -1 truncates to the model's own limit.
            max_len = min(truncate_to, max_len)
        if isinstance(item, str):
            # Text beyond this cannot fit, and cutting it bounds the tokenizer's work.
            text = item.strip()[: (max_len + 1) * self._tokenizer.max_chars_per_word]
            text = text.lower() if self._model.sentence.do_lower_case else text
            token_ids = self._tokenizer.encode(text, add_special_tokens=True)
        else:
            token_ids = item
        if len(token_ids) > max_len:
            if not truncate_to:
                raise FieldError(
                    "input",
                    f"item {index} is longer than this model's limit of {max_len} tokens. Split "
                    "it, or set truncate_prompt_tokens to -1 to embed only its start.",
                    code="context_length_exceeded",
                )
            # A truncated text keeps the special token that closes it.
            last_id = token_ids[-1 if isinstance(item, str) else max_len - 1]
            token_ids = [*token_ids[: max_len - 1], last_id]
        max_id = self._model.vocab_size - 1
        if not token_ids or min(token_ids) < 0 or max(token_ids) > max_id:
            raise FieldError("input", f"item {index} must be text or token ids 0 to {max_id}.")
        return token_ids

    def _write_body(
        self, request: EmbeddingRequest, vectors: list[Vector], num_tokens: int
    ) -> bytes:
        matrix = np.stack(vectors)[:, : request.dimensions]
        if self._model.sentence.normalize:
            matrix /= np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
        if not np.isfinite(matrix).all():
            raise ApiError("The model produced an embedding that is not finite.", status=500)
        rows = (
            [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in matrix]
            if request.encoding_format == "base64"
            else matrix.tolist()
        )
        data = [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(rows)]
        usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
        model = request.model or str(self._config.checkpoint.path)
        return to_json({"object": "list", "data": data, "model": model, "usage": usage})

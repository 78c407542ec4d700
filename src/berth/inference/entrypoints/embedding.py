"""An embedding model behind OpenAI's route."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from pydantic_core import to_json

from berth.checkpoints.bert import BertConfig, read_pooling
from berth.inference.embedding.batcher import Batcher, Vector
from berth.inference.executor_interface import Embedder
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.embeddings import EmbeddingRequest
from berth.protocol.errors import ApiError, FieldError
from berth.protocol.reply import ModelCard, Reply
from berth.protocol.requests import GenerationRequest


class EmbeddingService:
    def __init__(
        self, folder: Path, config: BertConfig, embedder: Embedder, context: int, rows: int
    ) -> None:
        self._name, self._config, self._context = str(folder), config, context
        self._description = embedder.description
        self._tokenizer = Tokenizer(folder)
        self._pooling = read_pooling(folder)
        self.batcher = Batcher(embedder, self._pooling.mode, rows)

    def health(self) -> dict[str, Any]:
        return {"executor": self._description, "steps": self.batcher.steps}

    def models(self) -> list[ModelCard]:
        return [ModelCard(self._name, self._context)]

    def generate(self, request: GenerationRequest) -> NoReturn:
        raise FieldError("model", "gives embeddings, and writes no text.")

    @contextlib.asynccontextmanager
    async def embed(self, request: EmbeddingRequest) -> AsyncIterator[Reply]:
        if (request.dimensions or 0) > self._config.hidden_size:
            raise FieldError("dimensions", f"this model has {self._config.hidden_size}.")
        texts = await asyncio.to_thread(
            lambda: [self._tokens(request, index) for index in range(len(request.input))]
        )
        vectors = await self.batcher.embed(texts)
        yield Reply(await asyncio.to_thread(self._body, request, vectors, sum(map(len, texts))))

    def _tokens(self, request: EmbeddingRequest, index: int) -> list[int]:
        given, cut = request.input[index], request.truncate_prompt_tokens
        most = min(cut, self._context) if cut and cut > 0 else self._context
        if isinstance(given, str):
            text = given.strip()[: (most + 1) * self._tokenizer.most_characters_per_word]
            text = text.lower() if self._config.sentence.do_lower_case else text
            tokens = self._tokenizer.encode(text, add_special_tokens=True)
        else:
            tokens = given
        if len(tokens) > most:
            if not cut:
                raise FieldError(
                    "input",
                    f"item {index} is longer than this model's {most} tokens. Divide it, or set "
                    "truncate_prompt_tokens to -1 to keep its start.",
                    code="context_length_exceeded",
                )
            tokens = [*tokens[: most - 1], tokens[-1 if isinstance(given, str) else most - 1]]
        if not tokens or not 0 <= min(tokens) <= max(tokens) < self._config.vocab_size:
            last = self._config.vocab_size - 1
            raise FieldError(
                "input", f"item {index} should be text, or token ids from 0 to {last}."
            )
        return tokens

    def _body(self, request: EmbeddingRequest, vectors: list[Vector], tokens: int) -> bytes:
        matrix = np.stack(vectors)[:, : request.dimensions]
        if self._pooling.normalises:
            matrix /= np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
        if not np.isfinite(matrix).all():
            raise ApiError("The model's output was not finite.", status=500)
        written = (
            [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in matrix]
            if request.encoding_format == "base64"
            else matrix.tolist()
        )
        data = [{"object": "embedding", "index": i, "embedding": e} for i, e in enumerate(written)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        model = request.model or self._name
        return to_json({"object": "list", "data": data, "model": model, "usage": usage})

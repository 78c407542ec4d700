"""Writes the engine's outputs as OpenAI response bodies and stream chunks."""

import base64
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from berth.inference.core.request import EngineRequest, RequestOutput
from berth.inference.sampling.policy import TokenLogprob
from berth.inference.sampling.strategy import CompletionOutput
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.requests import (
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    GenerationRequest,
)
from berth.protocol.speech import SpeechRequest
from berth.protocol.sse import DONE_EVENT, encode_event
from berth.protocol.tool_calls.base import ToolCallParser
from berth.protocol.transcripts import Transcript
from berth.utils.validation import Json


class ResponseWriter(ABC):
    """Writes a text generation response. Choice `c` of prompt `p` has the index `p * n + c`."""

    id_prefix: ClassVar[str]
    body_object: ClassVar[str]  # The "object" field of a whole response.
    chunk_object: ClassVar[str]  # The "object" field of a stream's chunks.

    def __init__(
        self,
        request: GenerationRequest,
        engine_requests: list[EngineRequest],
        model: str,
        tokenizer: Tokenizer,
    ) -> None:
        self._request, self._engine_requests, self._tokenizer = request, engine_requests, tokenizer
        self._common_fields = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if request.stream else self.body_object,
            "created": int(time.time()),
            "model": model,
        }
        self._started_choices: set[int] = set()
        self._parsers: dict[int, ToolCallParser] = {}  # One for each choice of a chat.
        self._num_completion_tokens = 0

    async def write(
        self, outputs: AsyncIterable[tuple[int, RequestOutput]]
    ) -> AsyncIterator[bytes]:
        """Yield a stream's events as the outputs arrive, or else the whole body at the end.

        Each output comes with the index of its prompt.
        """
        request, num_cached_tokens, all_choices = self._request, 0, []
        if request.stream and isinstance(request, ChatRequest):
            # Clients that accumulate a chat stream need every choice announced first, in order.
            empty_outputs = (CompletionOutput(index, "", ()) for index in range(request.n))
            yield self._encode_chunks([self._make_choice(0, each) for each in empty_outputs])
        async for prompt_index, output in outputs:
            if output.finished:
                num_cached_tokens += output.num_cached_tokens
            choices = [self._make_choice(prompt_index, each) for each in output.outputs]
            if request.stream:
                yield self._encode_chunks(choices)
            else:
                all_choices += choices

        num_prompt_tokens = sum(len(each.prompt_token_ids) for each in self._engine_requests)
        usage = {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": self._num_completion_tokens,
            "total_tokens": num_prompt_tokens + self._num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": num_cached_tokens},
        }
        all_choices.sort(key=lambda choice: choice["index"])
        body = to_json({**self._common_fields, "choices": all_choices, "usage": usage})
        if not request.stream:
            yield body
        elif request.stream_options.include_usage:
            yield encode_event(body) + DONE_EVENT
        else:
            yield DONE_EVENT

    def _encode_chunks(self, choices: list[Json]) -> bytes:
        usage = {"usage": None} if self._request.stream_options.include_usage else {}
        chunks = ({**self._common_fields, "choices": [choice], **usage} for choice in choices)
        return b"".join(encode_event(to_json(chunk)) for chunk in chunks)

    def _make_choice(self, prompt_index: int, output: CompletionOutput) -> Json:
        index = prompt_index * self._request.n + output.choice_index
        wants_logprobs = self._request.num_top_logprobs is not None
        choice = {
            "index": index,
            "logprobs": self._format_logprobs(output.logprobs) if wants_logprobs else None,
            "finish_reason": output.finish_reason,
            **self._format_text(prompt_index, output, index not in self._started_choices),
        }
        self._started_choices.add(index)
        if output.finish_reason:
            self._num_completion_tokens += len(output.token_ids)
            choice["stop_reason"] = self._name_stop_reason(output.stop_reason)
            if output.score is not None:
                choice["score"] = output.score
            if self._request.return_token_ids:
                choice["token_ids"] = list(output.token_ids)
        return choice

    def _name_stop_reason(self, stop: str | int | None) -> str | int | None:
        """Return what ended a choice as the request named it, or None for the model's end token."""
        if not isinstance(stop, int) or stop in self._request.stop_token_ids:
            return stop
        # A stop string that names a special token is matched by that token's id.
        special_ids = self._tokenizer.special_token_ids
        return next((text for text in self._request.stop if special_ids.get(text) == stop), None)

    def _format_token(self, token_id: int) -> str:
        data = self._tokenizer.token_to_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:  # This is OpenAI's notation for part of a character.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @abstractmethod
    def _format_text(self, prompt_index: int, output: CompletionOutput, is_first: bool) -> Json:
        """Return the fields of a choice that carry its text."""

    @abstractmethod
    def _format_logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        """Return a choice's "logprobs" object."""


class CompletionWriter(ResponseWriter):
    """Writes a response to /v1/completions."""

    id_prefix = "cmpl"
    body_object = chunk_object = "text_completion"
    _request: CompletionRequest

    def _format_text(self, prompt_index: int, output: CompletionOutput, is_first: bool) -> Json:
        text = output.text
        if is_first and self._request.echo:
            prompt = self._request.prompt[prompt_index]
            text = (prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)) + text
        return {"text": text}

    def _format_logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        # As in OpenAI's API, the chosen token is listed even if it is not among the best.
        listed = ([*entry.top_logprobs, (entry.token_id, entry.logprob)] for entry in entries)
        return {
            "tokens": [self._format_token(entry.token_id) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{self._format_token(i): p for i, p in pairs} for pairs in listed],
            "text_offset": [entry.text_offset for entry in entries],
        }


class ChatWriter(ResponseWriter):
    """Writes a response to /v1/chat/completions, with tool calls and reasoning parsed out."""

    id_prefix = "chatcmpl"
    body_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _format_text(self, prompt_index: int, output: CompletionOutput, is_first: bool) -> Json:
        field, text = "delta" if self._request.stream else "message", output.text
        role = {"role": "assistant"} if is_first else {}
        if not (make_parser := self._engine_requests[prompt_index].make_parser):
            return {field: {**role, "content": text}}
        if is_first:
            self._parsers[output.choice_index] = make_parser()
        parser = self._parsers[output.choice_index]
        if self._request.stream:
            opening = {**role, "content": ""} if is_first else {}
            message = opening | parser.parse_delta(text, last=bool(output.finish_reason))
        else:
            message = parser.parse_message(text)
        return {field: message, "finish_reason": parser.finish_reason(output.finish_reason)}

    def _format_logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        content = [
            self._format_logprob(entry.token_id, entry.logprob)
            | {"top_logprobs": [self._format_logprob(*pair) for pair in entry.top_logprobs]}
            for entry in entries
        ]
        return {"content": content}

    def _format_logprob(self, token_id: int, logprob: float) -> Json:
        data = list(self._tokenizer.detokenize_continuation(token_id, False))
        return {"token": self._format_token(token_id), "logprob": logprob, "bytes": data}


def write_embeddings(
    request: EmbeddingRequest, matrix: NDArray[np.float32], num_tokens: int, model: str
) -> bytes:
    """Write a response to /v1/embeddings, with one embedding for each row of `matrix`."""
    if request.encoding_format == "base64":
        rows = [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in matrix]
    else:
        rows = matrix.tolist()
    data = [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(rows)]
    usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
    return to_json({"object": "list", "data": data, "model": model, "usage": usage})


async def write_transcript_events(
    request: SpeechRequest, updates: AsyncIterator[tuple[Transcript, float]]
) -> AsyncIterator[bytes]:
    """Yield an event with each window's new text, and then one with the whole transcript."""
    sent_text = ""
    async for transcript, seconds in updates:
        text = transcript.text
        delta = {"type": "transcript.text.delta", "delta": text[len(sent_text) :]}
        yield encode_event(to_json({**delta, "seconds": seconds, "duration": transcript.duration}))
        sent_text = text
    is_verbose = request.response_format == "verbose_json"
    body = transcript.as_json(is_verbose, request.wants_word_timestamps)
    yield encode_event(to_json({"type": "transcript.text.done", **body})) + DONE_EVENT

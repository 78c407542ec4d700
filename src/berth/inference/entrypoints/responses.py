"""Writes the engine's progress as OpenAI's responses and stream chunks."""

import time
import uuid
from collections.abc import Sequence
from typing import ClassVar

from pydantic_core import to_json

from berth.inference.core.request import EngineRequest, RequestOutput
from berth.inference.sampling.hypothesis import TokenLogprob
from berth.inference.sampling.stream_buffer import CompletionOutput
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest
from berth.protocol.sse import DONE_EVENT, encode_event
from berth.protocol.structured_output import Json
from berth.protocol.tool_calls.parser import ToolCallParser


class Answer:
    """One request's response. Choice `c` of prompt `p` has the index `p * n + c`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        request: GenerationRequest,
        jobs: list[EngineRequest],
        model: str,
        tokenizer: Tokenizer,
    ) -> None:
        self._request = request
        self._jobs = jobs
        self._tokenizer = tokenizer
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._choices: list[Json] = []  # kept only when not streaming
        self._begun: set[int] = set()
        self._readers: dict[int, ToolCallParser] = {}
        self._completion_tokens = 0
        self._cached_tokens = 0

    def begin(self) -> bytes:
        """The events that open a stream."""
        return b""

    def add(self, prompt: int, progress: RequestOutput) -> bytes:
        """Returns the events to send for it, if the request streams."""
        if progress.finished:
            self._cached_tokens += progress.num_cached_tokens
        choices = [self._choice(prompt, update) for update in progress.outputs]
        if not self._request.stream:
            self._choices += choices
            return b""
        return self._events(choices)

    def end(self) -> bytes:
        """The stream's last events, or the whole body."""
        prompt_tokens = sum(len(job.prompt) for job in self._jobs)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
        choices = sorted(self._choices, key=lambda choice: choice["index"])
        body = to_json({**self._head, "choices": choices, "usage": usage})
        if not self._request.stream:
            return body
        return (
            encode_event(body) + DONE_EVENT
            if self._request.stream_options.include_usage
            else DONE_EVENT
        )

    def _events(self, choices: list[Json]) -> bytes:
        usage = {"usage": None} if self._request.stream_options.include_usage else {}
        return b"".join(
            encode_event(to_json({**self._head, "choices": [c], **usage})) for c in choices
        )

    def _choice(self, prompt: int, update: CompletionOutput) -> Json:
        index = prompt * self._request.n + update.index
        wants_logprobs = self._request.num_top_logprobs is not None
        choice = {
            "index": index,
            "logprobs": self._logprobs(update.logprobs) if wants_logprobs else None,
            "finish_reason": update.finish_reason,
            **self._text(prompt, update, first=index not in self._begun),
        }
        self._begun.add(index)
        if update.finish_reason:
            self._completion_tokens += len(update.token_ids)
            if update.score is not None:
                choice["score"] = update.score
            if self._request.return_token_ids:
                choice["token_ids"] = list(update.token_ids)
        return choice

    def _token_text(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # OpenAI's spelling for part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _text(self, prompt: int, update: CompletionOutput, *, first: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        raise NotImplementedError


class CompletionAnswer(Answer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _request: CompletionRequest

    def _text(self, prompt: int, update: CompletionOutput, *, first: bool) -> Json:
        text = update.text
        if first and self._request.echo:
            given = self._request.prompt[prompt]
            text = (given if isinstance(given, str) else self._tokenizer.decode(given)) + text
        return {"text": text}

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        return {
            "tokens": [self._token_text(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            # As in OpenAI's, the chosen token is listed even when it is not among the best.
            "top_logprobs": [
                {self._token_text(t): p for t, p in [*e.alternatives, (e.token, e.logprob)]}
                for e in entries
            ],
            "text_offset": [entry.text_offset for entry in entries],
        }


class ChatAnswer(Answer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def begin(self) -> bytes:
        """Clients that gather a stream need each choice announced, empty and in order."""
        count = self._request.n if self._request.stream else 0
        return self._events([self._choice(0, CompletionOutput(i, "", ())) for i in range(count)])

    def _text(self, prompt: int, update: CompletionOutput, *, first: bool) -> Json:
        field, text = "delta" if self._request.stream else "message", update.text
        if not (notation := self._jobs[0].notation):
            return {field: {"role": "assistant", "content": text} if first else {"content": text}}
        if first:
            self._readers[update.index] = ToolCallParser(notation)
        reader = self._readers[update.index]
        if not self._request.stream:
            message = reader.parse_message(text)
        else:
            opening = {"role": "assistant", "content": ""} if first else {}
            message = opening | reader.parse_delta(text, last=bool(update.finish_reason))
        return {field: message, "finish_reason": reader.finish_reason(update.finish_reason)}

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        content = [
            {
                **self._entry(entry.token, entry.logprob),
                "top_logprobs": [self._entry(*alternative) for alternative in entry.alternatives],
            }
            for entry in entries
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.spell_continuation(token, False))
        return {"token": self._token_text(token), "logprob": logprob, "bytes": data}


def start_answer(
    request: GenerationRequest, jobs: list[EngineRequest], model: str, tokenizer: Tokenizer
) -> Answer:
    kind = ChatAnswer if isinstance(request, ChatRequest) else CompletionAnswer
    return kind(request, jobs, model, tokenizer)

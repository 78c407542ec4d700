"""Writes the engine's progress as OpenAI's responses and stream chunks."""

import time
import uuid
from collections.abc import Sequence
from typing import ClassVar

from pydantic_core import to_json

from berth.api.calls.reader import MessageReader
from berth.api.events import DONE, event
from berth.api.requests import ChatRequest, CompletionRequest, GenerationRequest
from berth.api.shapes import Json
from berth.inference.decoding.hypothesis import TokenLogprob
from berth.inference.decoding.job import Job, Progress
from berth.inference.decoding.output import ChoiceUpdate
from berth.inference.text.tokenizer import Tokenizer


class Answer:
    """One request's response. Choice `c` of prompt `p` has the index `p * n + c`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, request: GenerationRequest, jobs: list[Job], model: str, tokenizer: Tokenizer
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
        self._readers: dict[int, MessageReader] = {}
        self._completion_tokens = 0
        self._cached_tokens = 0

    def begin(self) -> bytes:
        """The events that open a stream."""
        return b""

    def add(self, prompt: int, progress: Progress) -> bytes:
        """Returns the events to send for it, if the request streams."""
        if progress.done:
            self._cached_tokens += progress.cached_tokens
        choices = [self._choice(prompt, update) for update in progress.updates]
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
        return event(body) + DONE if self._request.stream_options.include_usage else DONE

    def _events(self, choices: list[Json]) -> bytes:
        usage = {"usage": None} if self._request.stream_options.include_usage else {}
        return b"".join(event(to_json({**self._head, "choices": [c], **usage})) for c in choices)

    def _choice(self, prompt: int, update: ChoiceUpdate) -> Json:
        index = prompt * self._request.n + update.index
        wants_logprobs = self._request.alternatives is not None
        choice = {
            "index": index,
            "logprobs": self._logprobs(update.logprobs) if wants_logprobs else None,
            "finish_reason": update.finish_reason,
            **self._text(prompt, update, first=index not in self._begun),
        }
        self._begun.add(index)
        if update.finish_reason:
            self._completion_tokens += len(update.tokens)
            if update.score is not None:
                choice["score"] = update.score
            if self._request.return_token_ids:
                choice["token_ids"] = list(update.tokens)
        return choice

    def _token_text(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # OpenAI's spelling for part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _text(self, prompt: int, update: ChoiceUpdate, *, first: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        raise NotImplementedError


class CompletionAnswer(Answer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _request: CompletionRequest

    def _text(self, prompt: int, update: ChoiceUpdate, *, first: bool) -> Json:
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
        return self._events([self._choice(0, ChoiceUpdate(i, "", ())) for i in range(count)])

    def _text(self, prompt: int, update: ChoiceUpdate, *, first: bool) -> Json:
        field, text = "delta" if self._request.stream else "message", update.text
        if not (notation := self._jobs[0].notation):
            return {field: {"role": "assistant", "content": text} if first else {"content": text}}
        if first:
            self._readers[update.index] = MessageReader(notation)
        reader = self._readers[update.index]
        if not self._request.stream:
            message = reader.message(text)
        else:
            opening = {"role": "assistant", "content": ""} if first else {}
            message = opening | reader.delta(text, last=bool(update.finish_reason))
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
    request: GenerationRequest, jobs: list[Job], model: str, tokenizer: Tokenizer
) -> Answer:
    kind = ChatAnswer if isinstance(request, ChatRequest) else CompletionAnswer
    return kind(request, jobs, model, tokenizer)

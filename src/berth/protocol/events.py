"""Typed generation events, and the one decoder that makes them from an engine's reply.

Every engine replies in OpenAI's format. The OpenAI front end passes those bytes through unparsed.
Any other front end calls `decode_reply` and writes its own format from the events. In each event,
`index` is the index of the choice that it belongs to.
"""

import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from itertools import starmap, zip_longest

from pydantic_core import from_json

from berth.protocol.errors import ApiError, ContextLengthError
from berth.protocol.reply import Reply
from berth.protocol.sse import parse_events
from berth.utils.validation import Json

# How OpenAI's completions write a token that is not valid UTF-8 by itself.
_PARTIAL_CHARACTER = re.compile(r"bytes:(?:\\x[0-9a-f]{2})+")


@dataclass
class TextDelta:
    """More of a choice's text. If they were requested, it has its tokens' ids and `logprobs`.

    An item of `logprobs` has the shape of a chat's: `token`, `logprob`, `bytes` and `top_logprobs`.
    """

    index: int
    text: str
    logprobs: list[Json] | None = None
    token_ids: list[int] | None = None


@dataclass
class ReasoningDelta:
    """More of a choice's reasoning, for a model that is served with `--split-reasoning`."""

    index: int
    text: str


@dataclass
class ToolCallDelta:
    """More of a tool call's JSON arguments. The call's first delta has its id and name."""

    index: int
    call_index: int
    arguments: str
    call_id: str | None = None
    name: str | None = None


@dataclass
class Finish:
    """The end of a choice. `reason` is OpenAI's: `stop`, `length` or `tool_calls`."""

    index: int
    reason: str
    stop_string: str | None = None  # the one that ended the choice, if the engine says which


@dataclass
class Usage:
    """The request's token counts. A stream has them only with `stream_options.include_usage`."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    reasoning_tokens: int = 0  # among the completion's, if the engine counts them
    timings: Json | None = None  # llama-server's own, with `prompt_ms` and `predicted_ms`


GenerationEvent = TextDelta | ReasoningDelta | ToolCallDelta | Finish | Usage


def decode_reply(reply: Reply) -> AsyncIterator[list[GenerationEvent]]:
    """Decode a completion or a chat completion into a list of events for each of its chunks.

    A reply that is not streamed counts as one chunk. If the engine refused the request, this call
    raises ApiError at once, while the front end can still set the response's status. An error in
    the middle of a stream is raised by the iterator.
    """
    return _decode_body(read_body(reply) if isinstance(reply.body, bytes) else reply.body)


def read_body(reply: Reply) -> bytes:
    """Return the body of a reply that is not streamed, or raise the engine's error."""
    assert isinstance(reply.body, bytes)
    if reply.status >= 400:
        raise _decode_error(from_json(reply.body)["error"], reply.status)
    return reply.body


async def _decode_body(body: bytes | AsyncIterator[bytes]) -> AsyncIterator[list[GenerationEvent]]:
    if isinstance(body, bytes):
        yield _decode_chunk(from_json(body))
        return
    async for data in body:
        for payload in parse_events(data):
            if payload.startswith(b"{"):
                yield _decode_chunk(from_json(payload))


def _decode_chunk(chunk: Json) -> list[GenerationEvent]:
    if "error" in chunk:
        raise _decode_error(chunk["error"], 500)
    events: list[GenerationEvent] = []
    for choice in chunk.get("choices") or ():
        index = choice.get("index", 0)
        if "text" not in choice:
            events += _decode_chat_choice(index, choice)
        else:
            events += _decode_text(index, choice["text"], choice)
        if reason := choice.get("finish_reason"):
            stop = choice.get("stop_reason")  # vLLM's field, which may also hold a token id
            events.append(Finish(index, reason, stop if isinstance(stop, str) else None))
    if usage := chunk.get("usage"):
        events.append(
            Usage(
                usage.get("prompt_tokens", 0),
                usage.get("completion_tokens", 0),
                (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
                (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0,
                chunk.get("timings"),
            )
        )
    return events


def _decode_chat_choice(index: int, choice: Json) -> Iterator[GenerationEvent]:
    message = choice.get("delta") or choice.get("message") or {}
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):  # or vLLM's
        yield ReasoningDelta(index, reasoning)
    yield from _decode_text(index, message.get("content") or "", choice)
    for position, call in enumerate(message.get("tool_calls") or ()):
        function, call_index = call.get("function") or {}, call.get("index", position)
        arguments = function.get("arguments") or ""
        yield ToolCallDelta(index, call_index, arguments, call.get("id"), function.get("name"))


def _decode_text(index: int, text: str, choice: Json) -> list[TextDelta]:
    logprobs, token_ids = choice.get("logprobs"), choice.get("token_ids")
    if not (text or logprobs or token_ids):
        return []
    return [TextDelta(index, text, _decode_logprobs(logprobs) if logprobs else None, token_ids)]


def _decode_logprobs(logprobs: Json) -> list[Json]:
    """Read a chat's list of objects, or a completion's parallel lists."""
    if "token_logprobs" not in logprobs:
        return logprobs.get("content") or []

    def describe(token: str, logprob: float) -> Json:
        data = token.encode()
        if _PARTIAL_CHARACTER.fullmatch(token):
            data = bytes.fromhex(token.removeprefix("bytes:").replace("\\x", ""))
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    columns = (logprobs.get(key) or () for key in ("tokens", "token_logprobs", "top_logprobs"))
    return [
        describe(token or "", logprob) | {"top_logprobs": [*starmap(describe, (top or {}).items())]}
        for token, logprob, top in zip_longest(*columns)
    ]


def _decode_error(error: Json, status: int) -> ApiError:
    if error.get("code") == ContextLengthError.CODE and "n_ctx" in error:
        return ContextLengthError(error["param"], error["n_prompt_tokens"], error["n_ctx"])
    # vLLM and llama.cpp put the HTTP status in `code`, where OpenAI has a string.
    code = error["code"] if isinstance(error.get("code"), str) else None
    return ApiError(str(error.get("message")), param=error.get("param"), status=status, code=code)

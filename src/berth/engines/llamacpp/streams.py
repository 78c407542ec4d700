"""Reads a chat's stream from llama-server, to get what it leaves out of a whole response.

It never says which stop string ended a chat, and may write text where a call is required. And only
its stream holds just the continuation of a final assistant message: some builds repeat that message
in a whole response, and some do not.
"""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from pydantic_core import from_json, to_json

from berth.engines.base.translate import ResendJson
from berth.engines.llamacpp.responses import build_usage
from berth.engines.llamacpp.second_attempt import SecondAttempt
from berth.protocol.errors import ApiError
from berth.protocol.sse import DONE_EVENT, encode_event, parse_events
from berth.utils.validation import Json

_TEXT_FIELDS = ("reasoning_content", "content")


@dataclass(frozen=True)
class ChatStreamReader:
    """The `read_stream` of a translated chat request.

    Attributes:
        stop: The stop strings that Berth applies in place of the engine, to a single choice. The
            request must set `timings_per_token`, which gives the token counts at the cut.
        includes_stop: The stop string stays in the text.
        includes_usage: A stream that is cut still ends with its token counts.
        joins: The client wants a whole response.
        second_attempt: What to ask if the first answer cannot be used.
    """

    stop: Sequence[str]
    includes_stop: bool
    includes_usage: bool
    joins: bool
    second_attempt: SecondAttempt | None = None

    async def __call__(
        self, stream: AsyncIterator[bytes], resend: ResendJson
    ) -> bytes | AsyncIterator[bytes]:
        async def resend_and_decode(body: Json, delay_seconds: float) -> AsyncIterator[Json]:
            return _decode(await resend(body, delay_seconds))

        chunks = _decode(stream)
        if self.second_attempt:
            chunks = self.second_attempt.follow(chunks, resend_and_decode)
        if self.stop:
            chunks = self._cut(chunks)
        return to_json(await _join(chunks)) if self.joins else _encode(chunks)

    async def _cut(self, chunks: AsyncIterator[Json]) -> AsyncIterator[Json]:
        """End the stream at the first stop string. Closing the connection then stops the engine."""
        held = dict.fromkeys(_TEXT_FIELDS, "")  # text that may be the start of a stop string
        timings: Json = {}
        async for chunk in chunks:
            timings = chunk.get("timings") or timings
            for choice in chunk.get("choices") or ():
                if found := self._edit_choice(choice, held):
                    choice |= {"finish_reason": "stop", "stop_reason": found}
                    yield chunk
                    if self.includes_usage:
                        usage = build_usage(timings)
                        yield chunk | {"choices": [], "usage": usage, "timings": timings}
                    return
            yield chunk

    def _edit_choice(self, choice: Json, held: dict[str, str]) -> str | None:
        """Leave in a delta only the text that is safe to send. Return any stop string in it."""
        delta = choice["delta"]
        has_moved_on = choice.get("finish_reason") or delta.get("tool_calls")
        for field in _TEXT_FIELDS:
            if not (text := held[field] + (delta.get(field) or "")):
                continue
            if matches := [(text.index(stop), stop) for stop in self.stop if stop in text]:
                start, found = min(matches, key=lambda match: match[0])
                delta[field] = text[:start] + (found if self.includes_stop else "")
                return found
            is_over = has_moved_on or (field != "content" and delta.get("content"))
            end = len(text) if is_over else self._find_partial_stop(text)
            delta[field], held[field] = text[:end], text[end:]
        return None

    def _find_partial_stop(self, text: str) -> int:
        """Return where the longest end of `text` that begins a stop string starts."""
        for start in range(max(0, len(text) - max(map(len, self.stop))), len(text)):
            if any(stop.startswith(text[start:]) for stop in self.stop):
                return start
        return len(text)


async def _decode(stream: AsyncIterator[bytes]) -> AsyncIterator[Json]:
    async for events in stream:
        for data in parse_events(events):
            if not data.startswith(b"{"):
                continue
            if error := (chunk := from_json(data)).get("error"):
                raise ApiError(f"The engine says: {error.get('message')}", status=500)
            yield chunk


async def _encode(chunks: AsyncIterator[Json]) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        yield encode_event(to_json(chunk))
    yield DONE_EVENT


async def _join(chunks: AsyncIterator[Json]) -> Json:
    """Build a whole response from its chunks. Each choice has a `usage` of its own."""
    response: Json = {}
    choices: dict[int, Json] = {}
    num_tokens = 0
    async for chunk in chunks:
        response |= chunk
        num_tokens += (chunk.get("usage") or {}).get("completion_tokens", 0)
        for choice in chunk["choices"]:
            start = {"index": choice["index"], "message": {"role": "assistant", "content": ""}}
            _add_choice(choices.setdefault(choice["index"], start), choice)
    for message in (choice["message"] for choice in choices.values()):
        if "tool_calls" in message:
            message["content"] = message["content"] or None
    if usage := response.get("usage"):
        usage |= {
            "completion_tokens": num_tokens,
            "total_tokens": usage["prompt_tokens"] + num_tokens,
        }
    return response | {
        "object": "chat.completion",
        "choices": [choices[i] for i in sorted(choices)],
    }


def _add_choice(whole: Json, choice: Json) -> None:
    message, delta = whole["message"], choice["delta"]
    for field in filter(delta.get, _TEXT_FIELDS):
        message[field] = message.get(field, "") + delta[field]
    for call in delta.get("tool_calls") or ():
        calls, function = message.setdefault("tool_calls", []), call.get("function") or {}
        if call["index"] == len(calls):
            calls.append({"id": "", "type": "function", "function": {"name": "", "arguments": ""}})
        joined = calls[call["index"]]
        joined["id"] = call.get("id") or joined["id"]
        joined["function"]["name"] = function.get("name") or joined["function"]["name"]
        joined["function"]["arguments"] += function.get("arguments") or ""
    if logprobs := choice.get("logprobs"):
        whole.setdefault("logprobs", {"content": []})["content"] += logprobs["content"]
    whole |= {key: choice[key] for key in ("finish_reason", "stop_reason") if choice.get(key)}

"""Applies a translator's rewrite to an engine's response. Other responses are never parsed."""

import contextlib
from collections.abc import AsyncIterator, Callable

from pydantic_core import from_json, to_json

from berth.engines.base import TranslatedRequest
from berth.protocol.reply import AnyRequest, Reply
from berth.protocol.requests import GenerationRequest
from berth.protocol.sse import DONE_EVENT, encode_event, parse_events
from berth.utils.validation import Json


def rewrite_reply(reply: Reply, request: AnyRequest, translated: TranslatedRequest) -> Reply:
    """Turn the engine's reply to `translated` into the reply that `request` expects.

    A rewrite takes an object, so it gets a response that is an array as `{"results": [...]}`.
    """
    if not (translated.rewrite or translated.emulate_stream) or reply.status != 200:
        return reply
    rewrite = translated.rewrite or (lambda response: response)
    if not isinstance(reply.body, bytes):
        return Reply(_rewrite_stream(reply.body, rewrite))
    content = b'{"results":%b}' % reply.body if reply.body.startswith(b"[") else reply.body
    if not (response := parse_json_object(content)):
        return reply
    response = rewrite(response)
    if translated.emulate_stream and isinstance(request, GenerationRequest):
        return Reply(_to_stream(response, request.stream_options.include_usage))
    return Reply(to_json(response))


def parse_json_object(content: bytes) -> Json | None:
    with contextlib.suppress(ValueError):
        if isinstance(parsed := from_json(content), dict):
            return parsed
    return None


async def _rewrite_stream(
    stream: AsyncIterator[bytes], rewrite: Callable[[Json], Json]
) -> AsyncIterator[bytes]:
    def rewrite_event(data: bytes) -> bytes:
        chunk = parse_json_object(data)
        return encode_event(to_json(rewrite(chunk)) if chunk else data)

    async for events in stream:
        yield b"".join(map(rewrite_event, parse_events(events)))


async def _to_stream(response: Json, include_usage: bool) -> AsyncIterator[bytes]:
    """Send a whole response as a stream, with one event for each choice."""
    usage, choices = response.pop("usage", None), response.pop("choices")
    if response.get("object") == "chat.completion":
        response["object"] = "chat.completion.chunk"
    for choice in choices:
        if "message" in choice:
            choice["delta"] = choice.pop("message")
            for index, call in enumerate(choice["delta"].get("tool_calls") or ()):
                call["index"] = index
        yield encode_event(to_json(response | {"choices": [choice]}))
    if include_usage:
        yield encode_event(to_json(response | {"choices": [], "usage": usage}))
    yield DONE_EVENT

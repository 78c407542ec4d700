"""A conversation with a model on a running server."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from berth.client.connection import Connection, read_events
from berth.utils.validation import Json

DeltaCallback = Callable[[str, bool], None]
"""Receives each piece of streamed text, and whether it is reasoning."""


@dataclass
class StreamedBeam:
    """One of the ranked replies to a message. It has a score only under beam search."""

    text: str = ""
    score: float | None = None


@dataclass
class ChatSession:
    """The messages so far, and the settings for the next request. None is the server's default."""

    connection: Connection
    model: str | None
    system_prompt: str | None = None
    num_beams: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    messages: list[dict[str, str]] = field(default_factory=list)
    last_beams: list[StreamedBeam] = field(default_factory=list)

    def send(self, text: str, on_delta: DeltaCallback) -> None:
        """Send a user message and stream the best reply. A failed exchange is not remembered."""
        messages = [*self.messages, {"role": "user", "content": text}]
        self.last_beams = asyncio.run(self._stream_reply(self._build_body(messages), on_delta))
        self.messages = [*messages, {"role": "assistant", "content": self.last_beams[0].text}]

    def _build_body(self, messages: list[dict[str, str]]) -> Json:
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        body = {
            "model": self.model,
            "messages": [*system, *messages],
            "num_beams": self.num_beams,
            "n": self.num_beams or 1,
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "stream": True,
        }
        return {key: value for key, value in body.items() if value is not None}

    async def _stream_reply(self, body: Json, on_delta: DeltaCallback) -> list[StreamedBeam]:
        beams = [StreamedBeam() for _ in range(body["n"])]
        async with self.connection.request("/v1/chat/completions", body) as response:
            async for event in read_events(response):
                for choice in event.get("choices") or ():
                    beam, delta = beams[choice["index"]], choice.get("delta") or {}
                    beam.text += delta.get("content") or ""
                    beam.score = choice.get("score")
                    for key in ("reasoning_content", "content"):
                        if choice["index"] == 0 and delta.get(key):
                            on_delta(delta[key], key == "reasoning_content")
        return beams

"""A conversation with a running server."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from berth.client.connection import Connection


@dataclass
class ChatSession:
    connection: Connection
    model: str | None
    system: str | None = None
    num_beams: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    turns: list[dict[str, str]] = field(default_factory=list)
    beams: list[tuple[float | None, str]] = field(default_factory=list)  # of the last answer

    def send(self, text: str) -> Iterator[tuple[str, bool]]:
        """The answer's pieces, and whether each is reasoning. A turn that fails is forgotten."""
        turns = [*self.turns, {"role": "user", "content": text}]
        system = [{"role": "system", "content": self.system}] if self.system else []
        count = self.num_beams or 1
        settings = {"model": self.model, "num_beams": self.num_beams, "n": count}
        settings |= {"max_tokens": self.max_tokens}
        body = {**settings, "temperature": self.temperature, "messages": [*system, *turns]}
        given = {key: value for key, value in body.items() if value is not None}
        texts, scores = [""] * count, dict[int, float | None]()
        for event in self.connection.stream_events(
            "/v1/chat/completions", {**given, "stream": True}
        ):
            for choice in event.get("choices") or ():
                index, delta = choice["index"], choice.get("delta") or {}
                texts[index] += delta.get("content") or ""
                scores[index] = choice.get("score")
                for key in ("reasoning_content", "content"):
                    if not index and delta.get(key):
                        yield delta[key], key != "content"
        self.turns = [*turns, {"role": "assistant", "content": texts[0]}]
        self.beams = [(scores.get(index), each) for index, each in enumerate(texts)]

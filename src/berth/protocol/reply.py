"""What stands behind the routes: the gateway's replicas, or the built-in engine itself."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from berth.protocol.embeddings import EmbeddingRequest
from berth.protocol.requests import GenerationRequest
from berth.protocol.speech import SpeechRequest

AnyRequest = GenerationRequest | SpeechRequest | EmbeddingRequest
Health = Callable[[], dict[str, Any]]


@dataclass(frozen=True)
class Reply:
    """A whole body, or a stream of whole events. A stream that raises ApiError ends in an error
    event."""

    body: bytes | AsyncIterator[bytes]
    status: int = 200
    media_type: str = "application/json"
    headers: dict[str, str] | None = None
    queued_seconds: float = 0


@dataclass(frozen=True)
class ModelCard:
    name: str
    context: int


class Upstream(Protocol):
    def generate(self, request: GenerationRequest) -> AbstractAsyncContextManager[Reply]:
        """Leaving the context, at any point, cancels whatever work remains."""


class Backend(Upstream, Protocol):
    """`health` and `models` raise a 503 until a request would be served."""

    def health(self) -> dict[str, Any]: ...

    def models(self) -> list[ModelCard]: ...

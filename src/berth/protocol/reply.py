"""An engine's reply to a request, still in the bytes that the engine wrote."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from berth.protocol.embedding_request import EmbeddingRequest
from berth.protocol.requests import GenerationRequest
from berth.protocol.speech import SpeechRequest
from berth.protocol.tokenization import DetokenizeRequest, TokenizeRequest

AnyRequest = (
    GenerationRequest | SpeechRequest | EmbeddingRequest | TokenizeRequest | DetokenizeRequest
)


class Reply(NamedTuple):
    """A whole response body, or a stream in which each item holds one or more whole events.

    If a stream raises ApiError, the client receives it as a final error event.
    """

    body: bytes | AsyncIterator[bytes]
    status: int = 200
    media_type: str = "application/json"  # of a whole body; a stream has its front end's
    headers: dict[str, str] | None = None
    queued_seconds: float = 0  # how long the request waited for a replica
    load_seconds: float = 0  # how long it waited, before that, for its model to load

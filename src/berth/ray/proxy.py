"""The way to an engine from another node. The engine itself listens only on loopback.

Each request needs a key of its own, which only a lease gives out, and which works once.
"""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from berth.audio.framing import decode_recording
from berth.controller.engine_client import EngineUnavailable
from berth.controller.replica import LocalReplica
from berth.engines.base.translate import RequestTranslator, TranslatedRequest
from berth.http.bodies import BodyReader
from berth.http.endpoint import CancellableEndpoint, ReplyContext
from berth.protocol.embeddings import EmbeddingRequest
from berth.protocol.errors import ApiError
from berth.protocol.limits import NO_LIMITS
from berth.protocol.reply import AnyRequest, Reply
from berth.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest
from berth.protocol.speech import SpeechRequest

_KINDS: dict[str, type[GenerationRequest]] = {k.route: k for k in (ChatRequest, CompletionRequest)}


@dataclass(frozen=True)
class RequestToken:
    key: str = field(default_factory=secrets.token_urlsafe)
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    over: asyncio.Event = field(default_factory=asyncio.Event)


class ReplicaProxy:
    def __init__(self, replica: LocalReplica, dialect: RequestTranslator) -> None:
        self._dialect = dialect
        self._replica = replica
        self._expected: dict[bytes, RequestToken] = {}  # by hash, so a look-up's time tells nothing
        self._bodies = BodyReader(NO_LIMITS)
        self._answering = CancellableEndpoint(self._accept)

    @contextlib.contextmanager
    def expecting(self) -> Iterator[RequestToken]:
        visit = RequestToken()
        digest = hashlib.sha256(f"Bearer {visit.key}".encode()).digest()
        self._expected[digest] = visit
        try:
            yield visit
        finally:
            self._expected.pop(digest, None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope["headers"]).get(b"authorization", b"")
        visit = self._expected.pop(hashlib.sha256(given).digest(), None)
        try:
            if not visit:
                raise ApiError("This port is for Berth's gateway alone.", status=401)
            visit.begun.set()
            await self._answering(scope, receive, send)
        except ApiError as error:
            response = Response(error.to_json(), error.status, media_type="application/json")
            await response(scope, receive, send)
        finally:
            if visit:
                visit.over.set()

    async def _accept(self, http: Request) -> ReplyContext:
        if kind := _KINDS.get(http.scope["path"]):
            request = await self._bodies.parse(kind, http)
            return self._answer(request, self._dialect.translate(request))
        if http.scope["path"] == EmbeddingRequest.route:
            texts = await self._bodies.parse(EmbeddingRequest, http)
            return self._answer(texts, self._dialect.translate_embedding(texts))
        head, recording = await decode_recording(http.stream())
        speech = SpeechRequest.model_validate_json(head)
        return self._answer(speech, TranslatedRequest(speech.model_dump(), audio=recording))

    @contextlib.asynccontextmanager
    async def _answer(self, request: AnyRequest, asked: TranslatedRequest) -> AsyncIterator[Reply]:
        if not (client := self._replica.client):
            raise EngineUnavailable
        async with client.generate(request, asked) as reply:
            yield reply

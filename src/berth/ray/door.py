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

from berth.api.answering import Answering, Work
from berth.api.backend import AnyRequest, Reply
from berth.api.bodies import Bodies
from berth.api.embeddings import EmbeddingRequest
from berth.api.errors import ApiError
from berth.api.limits import NO_LIMITS
from berth.api.requests import ChatRequest, CompletionRequest, GenerationRequest
from berth.api.speech import SpeechRequest
from berth.audio.framing import unframed
from berth.engines.dialects.dialect import Dialect, Translation
from berth.fleet.replica import Replica
from berth.fleet.upstream import EngineLost

_KINDS: dict[str, type[GenerationRequest]] = {k.route: k for k in (ChatRequest, CompletionRequest)}


@dataclass(frozen=True)
class Visit:
    key: str = field(default_factory=secrets.token_urlsafe)
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    over: asyncio.Event = field(default_factory=asyncio.Event)


class Door:
    def __init__(self, replica: Replica, dialect: Dialect) -> None:
        self._dialect = dialect
        self._replica = replica
        self._expected: dict[bytes, Visit] = {}  # by hash, so a look-up's time tells nothing
        self._bodies = Bodies(NO_LIMITS)
        self._answering = Answering(self._accept)

    @contextlib.contextmanager
    def expecting(self) -> Iterator[Visit]:
        visit = Visit()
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
            response = Response(error.body(), error.status, media_type="application/json")
            await response(scope, receive, send)
        finally:
            if visit:
                visit.over.set()

    async def _accept(self, http: Request) -> Work:
        if kind := _KINDS.get(http.scope["path"]):
            request = await self._bodies.parse(kind, http)
            return self._answer(request, self._dialect.translate(request))
        if http.scope["path"] == EmbeddingRequest.route:
            texts = await self._bodies.parse(EmbeddingRequest, http)
            return self._answer(texts, self._dialect.translate_embedding(texts))
        head, recording = await unframed(http.stream())
        speech = SpeechRequest.model_validate_json(head)
        return self._answer(speech, Translation(speech.model_dump(), audio=recording))

    @contextlib.asynccontextmanager
    async def _answer(self, request: AnyRequest, asked: Translation) -> AsyncIterator[Reply]:
        if not (client := self._replica.client):
            raise EngineLost
        async with client.generate(request, asked) as reply:
            yield reply

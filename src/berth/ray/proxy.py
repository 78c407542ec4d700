"""Lets the gateway reach an engine on another node. The engine itself listens only on loopback."""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from berth.controller.engine_client import EngineClient, EngineUnavailable, receive_payload
from berth.controller.replica import LocalReplica
from berth.http.endpoint import CancellableEndpoint
from berth.http.frontend import ReplyContext
from berth.protocol.errors import ApiError


@dataclass(frozen=True)
class RequestToken:
    """A bearer key that admits one request, and the progress of that request."""

    key: str = field(default_factory=secrets.token_urlsafe)
    started: asyncio.Event = field(default_factory=asyncio.Event)
    finished: asyncio.Event = field(default_factory=asyncio.Event)


class ReplicaProxy:
    """An ASGI application that forwards requests, already translated, to a replica's engine.

    Each request needs its own `RequestToken`, which the gateway can get only through Ray.
    """

    def __init__(self, replica: LocalReplica) -> None:
        self._replica = replica
        self._tokens: dict[bytes, RequestToken] = {}  # by hash, so that timing reveals no key
        self._endpoint = CancellableEndpoint(self._forward)

    @contextlib.contextmanager
    def issue_token(self) -> Iterator[RequestToken]:
        """Make a token that is valid until it is used, or until the context exits."""
        token = RequestToken()
        digest = hashlib.sha256(f"Bearer {token.key}".encode()).digest()
        self._tokens[digest] = token
        try:
            yield token
        finally:
            self._tokens.pop(digest, None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        authorization = dict(scope["headers"]).get(b"authorization", b"")
        token = self._tokens.pop(hashlib.sha256(authorization).digest(), None)
        try:
            if not token:
                raise ApiError("Only Berth's gateway may use this port.", status=401)
            token.started.set()
            await self._endpoint(scope, receive, send)
        except ApiError as error:
            response = Response(error.to_json(), error.status, media_type="application/json")
            await response(scope, receive, send)
        finally:
            if token:
                token.finished.set()

    async def _forward(self, request: Request) -> ReplyContext:
        route = request.scope["path"]
        payload = await receive_payload(route, request.stream())
        if not isinstance(client := self._replica.client, EngineClient):
            raise EngineUnavailable
        if route not in client.translator.routes:
            raise ApiError("This port forwards only inference requests.", status=404)
        return client.post_payload(route, payload)

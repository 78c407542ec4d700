"""The routes, as an ASGI application."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from berth.api.backend import Backend, ServedModel
from berth.api.errors import ApiError, excerpt
from berth.api.events import EVENT_STREAM, event
from berth.api.parsing import parse_request
from berth.api.requests import ChatRequest, CompletionRequest, GenerationRequest

MAX_BODY_BYTES = 32 * 2**20
_JSON = "application/json"


def build_app(backend: Backend, api_key: str | None, more: Sequence[Route] = ()) -> Starlette:
    created = int(time.time())

    def card(model: ServedModel) -> dict[str, Any]:
        owner = {"object": "model", "created": created, "owned_by": "berth"}
        return {"id": model.name, **owner, "max_model_len": model.context}

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok", **backend.health()})

    async def list_models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card(m) for m in backend.models()]})

    async def get_model(request: Request) -> Response:
        return JSONResponse(card(find_model(backend.models(), request.path_params["name"])))

    openai_routes: list[tuple[str, Any, str]] = [
        ("/v1/models", list_models, "GET"),
        ("/v1/models/{name:path}", get_model, "GET"),
        *((k.route, _Generate(backend, k), "POST") for k in (CompletionRequest, ChatRequest)),
    ]
    return Starlette(
        routes=[
            *(
                Route(path.removeprefix(prefix), endpoint, methods=[method])
                for prefix in ("", "/v1")  # a base URL works with or without it
                for path, endpoint, method in openai_routes
            ),
            Route("/health", health),
            *more,
        ],
        middleware=[Middleware(_RequireKey, api_key)] if api_key else [],
        exception_handlers={ApiError: _on_error, HTTPException: _on_error, Exception: _on_error},
    )


def find_model(models: list[ServedModel], name: str | None) -> ServedModel:
    """With no name, the first."""
    for model in models:
        if name in (None, model.name):
            return model
    served = ", ".join(repr(model.name) for model in models)
    raise ApiError(
        f"model: {excerpt(name or '')!r} is not served here. Use {served}.",
        param="model",
        status=404,
        code="model_not_found",
    )


class _Generate:
    """Answers one kind of request, and drops the work the moment its client leaves."""

    def __init__(self, backend: Backend, kind: type[GenerationRequest]) -> None:
        self._backend = backend
        self._kind = kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            request = parse_request(self._kind, await _read_body(Request(scope, receive)))
        except ClientDisconnect:
            return
        answering = asyncio.ensure_future(self._answer(request, scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
            await asyncio.wait([answering])
        if not answering.cancelled():
            answering.result()

    async def _answer(
        self, request: GenerationRequest, scope: Scope, receive: Receive, send: Send
    ) -> None:
        async with self._backend.generate(request) as reply:
            if isinstance(reply.body, bytes):
                await Response(reply.body, reply.status, media_type=_JSON)(scope, receive, send)
                return
            await _send_events(reply.body, send)
        # Last, since finishing a response looks like a disconnect and cancels this task.
        await send({"type": "http.response.body"})


async def _send_events(events: AsyncIterator[bytes], send: Send) -> None:
    headers = [
        (b"content-type", EVENT_STREAM.encode() + b"; charset=utf-8"),
        (b"cache-control", b"no-cache"),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    try:
        async for data in events:
            await send({"type": "http.response.body", "body": data, "more_body": True})
    except ApiError as error:
        await send({"type": "http.response.body", "body": event(error.body()), "more_body": True})


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", status=413)
    return bytes(body)


class _RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] != "/health":
            scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(key, self._key):
                message = "This server needs its API key, as `Authorization: Bearer KEY`."
                app = _error_response(ApiError(message, status=401, code="invalid_api_key"))
        await app(scope, receive, send)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return _error_response(error)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {excerpt(request.scope['path'])}"
        response = _error_response(ApiError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response
    return _error_response(ApiError("The server failed; its log has the cause.", status=500))


def _error_response(error: ApiError) -> Response:
    return Response(error.body(), error.status, error.headers, media_type=_JSON)

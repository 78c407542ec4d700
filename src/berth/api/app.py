"""The routes, as an ASGI application."""

import hmac
import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from berth.api.answering import Accept, Answering, read_body
from berth.api.backend import Backend, Reply, ServedModel
from berth.api.errors import ApiError, excerpt
from berth.api.parsing import parse_request
from berth.api.requests import ChatRequest, CompletionRequest, GenerationRequest

_OPEN_ROUTES = ("/health", "/v2/health/live", "/v2/health/ready")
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

    def generating(kind: type[GenerationRequest]) -> Accept:
        async def accept(request: Request) -> AbstractAsyncContextManager[Reply]:
            return backend.generate(parse_request(kind, await read_body(request)))

        return accept

    openai_routes: list[tuple[str, Any, str]] = [
        ("/v1/models", list_models, "GET"),
        ("/v1/models/{name:path}", get_model, "GET"),
        *((k.route, Answering(generating(k)), "POST") for k in (CompletionRequest, ChatRequest)),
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


def has_key(authorization: bytes, key: str) -> bool:
    scheme, _, given = authorization.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(given, key.encode())


def _routed_path(scope: Scope) -> str:
    """Without the prefix that Ray Serve may have put the application under."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


class _RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        guarded = scope["type"] == "http" and _routed_path(scope) not in _OPEN_ROUTES
        if guarded and not has_key(dict(scope["headers"]).get(b"authorization", b""), self._key):
            message = "This server needs its API key, as `Authorization: Bearer KEY`."
            app = _error_response(scope, ApiError(message, status=401, code="invalid_api_key"))
        await app(scope, receive, send)


async def _on_error(request: Request, error: Exception) -> Response:
    scope = request.scope
    if isinstance(error, ApiError):
        return _error_response(scope, error)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {excerpt(scope['path'])}"
        response = _error_response(scope, ApiError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response
    return _error_response(scope, ApiError("The server failed; its log has the cause.", status=500))


def _error_response(scope: Scope, error: ApiError) -> Response:
    body = error.plain_body() if _routed_path(scope).startswith("/v2") else error.body()
    return Response(body, error.status, error.headers, media_type=_JSON)

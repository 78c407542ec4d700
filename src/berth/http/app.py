"""The routes, as an ASGI application."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from berth.http.access import AccessMiddleware, AccessPolicy, error_response
from berth.http.bodies import BodyReader
from berth.http.endpoint import Accept, CancellableEndpoint, ReplyContext
from berth.protocol.embeddings import EmbeddingRequest
from berth.protocol.errors import ApiError, shorten
from berth.protocol.reply import Backend, ModelCard, Reply
from berth.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest


def build_app(
    backend: Backend, access: AccessPolicy, bodies: BodyReader, more: Sequence[Route]
) -> Starlette:
    created = int(time.time())

    def card(model: ModelCard) -> dict[str, Any]:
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
            return backend.generate(await bodies.parse(kind, request))

        return accept

    openai_routes: list[tuple[str, Any, str]] = [
        ("/v1/models", list_models, "GET"),
        ("/v1/models/{name:path}", get_model, "GET"),
        *(
            (k.route, CancellableEndpoint(generating(k)), "POST")
            for k in (CompletionRequest, ChatRequest)
        ),
    ]
    sharing = Middleware(CORSMiddleware, access.origins, allow_methods=["*"], allow_headers=["*"])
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
        middleware=[*[sharing] * bool(access.origins), Middleware(AccessMiddleware, access)],
        exception_handlers=dict.fromkeys(
            (ApiError, HTTPException, ClientDisconnect, Exception), _on_error
        ),
    )


def embedding_routes(
    embed: Callable[[EmbeddingRequest], ReplyContext], bodies: BodyReader
) -> list[Route]:
    async def accept(request: Request) -> ReplyContext:
        return embed(await bodies.parse(EmbeddingRequest, request))

    paths = (EmbeddingRequest.route, EmbeddingRequest.route.removeprefix("/v1"))
    return [Route(path, CancellableEndpoint(accept), methods=["POST"]) for path in paths]


def find_model(models: list[ModelCard], name: str | None) -> ModelCard:
    """With no name, the first."""
    for model in models:
        if name in (None, model.name):
            return model
    served = ", ".join(repr(model.name) for model in models)
    raise ApiError(
        f"model: {shorten(name or '')!r} is not served here. Use {served}.",
        param="model",
        status=404,
        code="model_not_found",
    )


async def _on_error(request: Request, error: Exception) -> Response:
    scope = request.scope
    if isinstance(error, ApiError):
        return error_response(scope, error)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {shorten(scope['path'])}"
        response = error_response(scope, ApiError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response
    return error_response(scope, ApiError("The server failed; its log has the cause.", status=500))

"""Assembles front ends into one ASGI application, behind the access check."""

from collections.abc import Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from berth.http.access import AccessPolicy
from berth.http.endpoint import CancellableEndpoint
from berth.http.frontend import Frontend
from berth.protocol.errors import ApiError, shorten


def create_app(frontends: Sequence[Frontend], access: AccessPolicy) -> Starlette:
    """Serve the routes of `frontends`. The first one also reports the errors for unknown paths."""
    table = _RouteTable(frontends)
    middleware = [Middleware(_AccessMiddleware, access, table)]
    if access.origins:
        cors = Middleware(
            CORSMiddleware,
            access.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
        middleware.insert(0, cors)
    error_types = (ApiError, HTTPException, Exception)
    return Starlette(
        routes=[route for route, _ in table.routes],
        middleware=middleware,
        exception_handlers=dict.fromkeys(error_types, partial(_handle_error, table)),
    )


class _RouteTable:
    """Every route, with the front end that declared it."""

    def __init__(self, frontends: Sequence[Frontend]) -> None:
        self._frontends = frontends
        self._rewrites = {old: new for f in frontends for old, new in f.path_rewrites.items()}
        self._rewritten_prefixes = tuple(self._rewrites)
        self.public_paths: set[str] = set()
        self.routes: list[tuple[Route, Frontend]] = []
        for frontend in frontends:
            for spec in frontend.list_routes():
                endpoint = CancellableEndpoint(partial(spec.handler, frontend), frontend)
                self.routes.append((Route(spec.path, endpoint, methods=[spec.method]), frontend))
                if spec.public:
                    self.public_paths.add(spec.path)

    def rewrite_path(self, path: str) -> str:
        """Apply the first of the front ends' `path_rewrites` that matches."""
        if not path.startswith(self._rewritten_prefixes):
            return path
        prefix = next(prefix for prefix in self._rewrites if path.startswith(prefix))
        return self._rewrites[prefix] + path.removeprefix(prefix)

    def find_frontend(self, path: str) -> Frontend:
        """Return the front end whose key header and error shape apply to a path."""
        for route, frontend in self.routes:
            if route.path_regex.match(path):
                return frontend
        by_prefix = (f for f in self._frontends if f.path_prefix and path.startswith(f.path_prefix))
        return next(by_prefix, self._frontends[0])


class _AccessMiddleware:
    """Checks access before routing, so a client with no key cannot learn which routes exist."""

    def __init__(self, app: ASGIApp, access: AccessPolicy, table: _RouteTable) -> None:
        self._app = app
        self._access = access
        self._table = table

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            original = _get_route_path(scope)
            path = self._table.rewrite_path(original)
            if path != original:
                scope = {**scope, "path": scope["path"].removesuffix(original) + path}
            if path not in self._table.public_paths:
                frontend = self._table.find_frontend(path)
                try:
                    self._access.check(Headers(scope=scope), frontend)
                except ApiError as error:
                    app = frontend.build_error_response(error, path)
        await app(scope, receive, send)


def _get_route_path(scope: Scope) -> str:
    """Return the path without the prefix under which Ray Serve may have mounted the app."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


async def _handle_error(table: _RouteTable, request: Request, exception: Exception) -> Response:
    if isinstance(exception, ApiError):
        error = exception
    elif isinstance(exception, HTTPException):  # no such route, or the wrong method for it
        message = f"{exception.detail}: {request.method} {shorten(request.scope['path'])}"
        error = ApiError(message, status=exception.status_code)
        error.headers.update(exception.headers or {})
    else:
        error = ApiError("The server failed unexpectedly. Its log has the cause.", status=500)
    path = _get_route_path(request.scope)
    return table.find_frontend(path).build_error_response(error, path)

"""Who may send a request: its key, and the page and the name that it came by."""

import hashlib
import hmac
import ipaddress
import socket
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from berth.protocol.errors import ApiError, shorten

_OPEN_ROUTES = ("/health", "/live", "/v2/health/live", "/v2/health/ready")
_OTHER_PREFIXES = ("/api/v1/", "/api/v0/", "/v0/")  # Lemonade's
# No one can register a name under these.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa", ".svc")

# The number of the key that the present request came with.
caller: ContextVar[int | None] = ContextVar("caller", default=None)


@dataclass(frozen=True)
class AccessPolicy:
    keys: Sequence[str] = field(default=(), repr=False)  # any will do; with none, all may come
    origins: Sequence[str] = ()  # of other sites' pages
    hosts: Sequence[str] = ()  # the public names that lead here
    front_page: Callable[[int], Response] | None = None  # it holds no data, and asks for the key


def has_key(authorization: bytes, key: str) -> bool:
    return _key_number(authorization, [key]) is not None


def _key_number(authorization: bytes, keys: Sequence[str]) -> int | None:
    """Its time tells nothing of any key, not even its length."""
    scheme, _, given = authorization.partition(b" ")
    digest = hashlib.sha256(given).digest()
    matches = [hmac.compare_digest(digest, hashlib.sha256(key.encode()).digest()) for key in keys]
    return matches.index(True) if scheme.lower() == b"bearer" and any(matches) else None


def admits(authorization: bytes, keys: Sequence[str]) -> bool:
    """Notes the caller, too."""
    if keys:
        caller.set(_key_number(authorization, keys))
    return not keys or caller.get() is not None


def routed_path(scope: Scope) -> str:
    """Without the prefix that Ray Serve may have put the application under."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def error_response(scope: Scope, error: ApiError) -> Response:
    body = error.plain_body() if routed_path(scope).startswith("/v2") else error.to_json()
    return Response(body, error.status, error.headers, media_type="application/json")


class AccessMiddleware:
    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        self._app = app
        self._access = access
        self._hosts = {*access.hosts, socket.gethostname().lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            path = routed_path(scope)
            if path.startswith(_OTHER_PREFIXES):
                rest = path.removeprefix("/api")[len("/v1") :]
                scope = {**scope, "path": f"{scope['path'].removesuffix(path)}/v1{rest}"}
            if path not in _OPEN_ROUTES and (refusal := self._refusal(Headers(scope=scope))):
                page = self._access.front_page
                asks = page and path == "/" and refusal.status == 401
                app = page(401) if page and asks else error_response(scope, refusal)
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        access, host, origin = self._access, headers.get("host", ""), headers.get("origin")
        # A stranger's page can reach a local server under a name of its own, pointed here.
        if "*" not in self._hosts and not self._is_ours(name := _host_name(host)):
            message = f"This server is not called {shorten(name)!r}. If it is, add --allow-host."
            return ApiError(message, status=403, code="host_not_allowed")
        is_own_page = origin is None or origin.partition("://")[2].lower() == host.lower()
        if not is_own_page and not {"*", str(origin).lower()} & {*access.origins}:
            message = f"Pages from {shorten(str(origin))!r} may not call this; see --allow-origin."
            return ApiError(message, status=403, code="origin_not_allowed")
        if not admits(headers.get("authorization", "").encode("latin-1"), access.keys):
            message = "This server needs its API key, as `Authorization: Bearer KEY`."
            return ApiError(message, status=401, code="invalid_api_key")
        return None

    def _is_ours(self, name: str) -> bool:
        if name in self._hosts or name.endswith(_PRIVATE_SUFFIXES):
            return True
        try:
            return "." not in name or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return f"{host}."

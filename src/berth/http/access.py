"""Decides whether a request is allowed, from its API key and its Host and Origin headers."""

import hashlib
import hmac
import ipaddress
import socket
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from urllib.parse import urlsplit

from berth.http.frontend import Frontend
from berth.protocol.errors import ApiError, shorten

# Nobody can register a public domain name with one of these suffixes.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa", ".svc")

# The index of the API key that the current request came with.
current_key_index: ContextVar[int | None] = ContextVar("current_key_index", default=None)


def find_key(given: str | None, keys: Sequence[str]) -> int | None:
    """Return the index of `given` in `keys`, in a time that reveals nothing about any key."""
    if given is None:
        return None
    digest = hashlib.sha256(given.encode()).digest()  # hashing hides the keys' lengths too
    matches = [hmac.compare_digest(digest, hashlib.sha256(key.encode()).digest()) for key in keys]
    return matches.index(True) if any(matches) else None


class AccessPolicy:
    """The rules for who may use a server.

    Any one of `keys` admits a request; if there are none, no key is needed. `origins` lists the
    other sites whose pages may call the server, and `hosts` its public names. Both accept `*`.
    """

    def __init__(
        self, keys: Sequence[str] = (), origins: Sequence[str] = (), hosts: Sequence[str] = ()
    ) -> None:
        self._keys = keys
        self.origins = origins
        self._hosts = {*hosts, socket.gethostname().lower()}

    def check(self, headers: Mapping[str, str], frontend: Frontend) -> None:
        """Raise a 401 or a 403 unless the request is allowed."""
        host, origin = headers.get("host", ""), headers.get("origin")
        # In DNS rebinding, another site's page reaches a local server under that site's own name.
        if "*" not in self._hosts and not self._is_allowed_host(name := _parse_host_name(host)):
            message = f"The host name {shorten(name)!r} is not allowed. Add it with --allow-host."
            raise ApiError(message, status=403, code="host_not_allowed")
        if origin is not None and not self._is_allowed_origin(origin.lower(), host.lower()):
            message = f"The origin {shorten(origin)!r} is not allowed. Add it with --allow-origin."
            raise ApiError(message, status=403, code="origin_not_allowed")
        self.authenticate(headers, frontend)

    def authenticate(self, headers: Mapping[str, str], frontend: Frontend) -> None:
        """Raise a 401 unless the headers have an accepted key, and record which key it is."""
        if not self._keys:
            return
        current_key_index.set(index := find_key(frontend.read_api_key(headers), self._keys))
        if index is None:
            message = f"This server needs its API key. Send it as {frontend.describe_key_header()}."
            raise ApiError(message, status=401, code="invalid_api_key")

    def _is_allowed_origin(self, origin: str, host: str) -> bool:
        """Allow the server's own page, and the listed origins."""
        return origin.partition("://")[2] == host or origin in self.origins or "*" in self.origins

    def _is_allowed_host(self, name: str) -> bool:
        """Allow the listed names, and any that public DNS cannot serve, such as an IP address."""
        if name in self._hosts or name.endswith(_PRIVATE_SUFFIXES):
            return True
        try:
            return "." not in name or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def _parse_host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return f"{host}."  # the dot makes a malformed name count as public, so it is refused

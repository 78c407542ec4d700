"""Where a server is, its key, and plain calls to it."""

import contextlib
import http.client
import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from berth.config.options import read_operator_sources
from berth.config.precedence import merge_settings
from berth.config.settings import ServerConfig
from berth.errors import BerthError, InputError

Json = dict[str, Any]

_SECONDS = 10


@dataclass(frozen=True)
class Connection:
    url: str
    api_key: str | None = field(repr=False)

    @classmethod
    def from_options(cls, url: str | None, **options: object) -> "Connection":
        """The variables that set a server's address find it too."""
        settings = merge_settings(read_operator_sources(options, os.environ))[0]
        given = {key: settings[key].value for key in options if key in settings}
        service = ServerConfig(**given)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(service.host, service.host)
        url = url or f"{f'[{host}]' if ':' in host else host}:{service.port[0]}"
        url = url if "://" in url else f"http://{url}"
        if not url.startswith(("http://", "https://")):
            raise InputError(f"--url is {url!r}; give one such as http://127.0.0.1:8000.")
        key = service.admin_key or next(iter(service.api_key), None)
        return cls(url.rstrip("/").removesuffix("/v1"), key)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def status(self) -> Json:
        with contextlib.suppress(_Unexpected):
            if {"models", "draining"} <= (report := self.call("/status")).keys():
                return report
        raise BerthError(f"What answers at {self.url} is not Berth. Check --port or --url.")

    def call(self, route: str, body: Mapping[str, object] | None = None) -> Json:
        with self._opened(route, body) as response:
            if not isinstance(content := json.load(response), dict):
                raise ValueError("it is not an object")
            return content

    def stream_events(self, route: str, body: Mapping[str, object]) -> Iterator[Json]:
        with self._opened(route, body) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    if "error" in (event := json.loads(line.removeprefix(b"data:"))):
                        raise BerthError(str(parse_error_message(line.removeprefix(b"data:"))))
                    yield event
        raise BerthError("The server stopped before the end of its answer.")

    @contextlib.contextmanager
    def _opened(self, route: str, body: Mapping[str, object] | None) -> Iterator[Any]:
        """A request with a body may wait for a model, and so has no time limit."""
        try:
            data = None if body is None else json.dumps(body).encode()
            request = urllib.request.Request(self.url + route, data)
            for name, value in {**self.headers, "Content-Type": "application/json"}.items():
                request.add_unredirected_header(name, value)
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(request, timeout=None if data else _SECONDS) as response:
                yield response
        except urllib.error.HTTPError as error:
            if error.code == 401:
                raise InputError(
                    f"{self.url} needs its key, as --api-key or BERTH_API_KEY."
                ) from error
            if not (message := parse_error_message(error.read())) or route == "/status":
                raise _Unexpected(f"{self.url}{route} answered {error.code}.") from error
            raise (InputError if error.code < 500 else BerthError)(message) from error
        except OSError as error:
            reason = getattr(error, "reason", error)
            raise BerthError(f"Nothing answers at {self.url} ({reason}). Check --port.") from error
        except (ValueError, http.client.HTTPException) as error:
            raise _Unexpected(f"{self.url}{route} gave no answer that can be read.") from error


class _Unexpected(BerthError):
    pass


def parse_error_message(content: bytes | str) -> str | None:
    """From an error in OpenAI's shape."""
    try:
        return str(json.loads(content)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return None

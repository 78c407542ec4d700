"""Where a server is, and its key."""

import http.client
import json
import os
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from typing import Any

from berth.errors import BerthError, InputError
from berth.settings.layers import overlay
from berth.settings.options import operator_layers
from berth.settings.runtime import Service

_SECONDS = 10


@dataclass(frozen=True)
class Connection:
    url: str
    api_key: str | None = field(repr=False)

    @classmethod
    def from_options(cls, url: str | None, **options: object) -> "Connection":
        """The variables that set a server's address find it too."""
        settings = overlay(operator_layers(options, os.environ))[0]
        given = {key: settings[key].value for key in options if key in settings}
        service = Service(**given)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(service.host, service.host)
        url = url or f"{f'[{host}]' if ':' in host else host}:{service.port[0]}"
        url = url if "://" in url else f"http://{url}"
        if not url.startswith(("http://", "https://")):
            raise InputError(f"--url is {url!r}; give one such as http://127.0.0.1:8000.")
        return cls(url.rstrip("/").removesuffix("/v1"), service.api_key)

    def status(self) -> dict[str, Any]:
        try:
            request = urllib.request.Request(f"{self.url}/status")
            if self.api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(request, timeout=_SECONDS) as response:
                report = json.load(response)
        except urllib.error.HTTPError as error:
            if error.code == 401:
                raise InputError(
                    f"{self.url} needs its key, as --api-key or BERTH_API_KEY."
                ) from error
            report = None
        except OSError as error:
            reason = getattr(error, "reason", error)
            raise BerthError(f"Nothing answers at {self.url} ({reason}). Check --port.") from error
        except (ValueError, http.client.HTTPException):
            report = None
        if not isinstance(report, dict) or not {"models", "draining"} <= report.keys():
            raise BerthError(f"What answers at {self.url} is not Berth. Check --port or --url.")
        return report

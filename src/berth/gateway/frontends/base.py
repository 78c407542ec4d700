"""The base class of the gateway's front ends."""

from functools import cache
from importlib.metadata import version

from berth.config.settings import ServerConfig
from berth.gateway.router import Router
from berth.http.bodies import BodyReader
from berth.http.frontend import Frontend


class GatewayFrontend(Frontend):
    """A front end that parses bodies with `bodies`, and sends the requests to `router`.

    Authentication, size limits, queueing, retries, cancellation and metrics then apply to it.
    """

    def __init__(self, router: Router, config: ServerConfig, bodies: BodyReader) -> None:
        self.router = router
        self.config = config
        self.bodies = bodies


@cache
def get_version() -> str:
    """Return the version of the installed package, which several APIs report."""
    return version("berth")

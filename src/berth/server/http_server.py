"""What clients reach: the routes, on their ports. Its owner supplies the replicas."""

import asyncio
import contextlib
import ipaddress
import resource
import socket
from collections.abc import Callable

from starlette.responses import JSONResponse
from starlette.routing import Route

from berth.config.settings import ServerConfig
from berth.controller.manager import ManagedModel
from berth.errors import InputError
from berth.gateway.frontends.kserve.frontend import kserve_routes
from berth.gateway.frontends.kserve.service import KServeService
from berth.gateway.frontends.lemonade import Admin
from berth.gateway.frontends.openai.audio import audio_routes
from berth.gateway.frontends.status import status_routes
from berth.gateway.openapi import build_openapi_document
from berth.gateway.page import front_page
from berth.gateway.router import Router
from berth.http.access import AccessPolicy
from berth.http.app import build_app, embedding_routes
from berth.http.bodies import BodyReader
from berth.http.server import PortInUseError, listen, serve_app
from berth.utils.text import sanitize_line
from berth.utils.units import format_ranges

Report = Callable[[str], None]

_USUAL_GRPC_PORT = 8001
_DESCRIPTORS = 2**16


class HttpServer:
    def __init__(
        self, service: ServerConfig, report: Report, *, behind_proxy: bool = False
    ) -> None:
        self._service = service
        self._report = report
        self.router = router = Router(service)
        self._kserve, bodies = KServeService(router, service), BodyReader(service)
        routes = [
            *status_routes(router),
            *audio_routes(router, service),
            *kserve_routes(self._kserve, bodies),
            *embedding_routes(router.embed, bodies),
            *Admin(router, service).routes(),
            Route("/", lambda _: front_page(200)),
            Route("/openapi.json", lambda _: JSONResponse(build_openapi_document())),
        ]
        # Where it has many names and a key, the key alone keeps strangers' pages out.
        is_public = service.api_key and (behind_proxy or not service.is_loopback)
        hosts = service.allow_host or (["*"] if is_public else [])
        access = AccessPolicy(service.accepted_keys, service.allow_origin, hosts, front_page)
        self.app = build_app(router, access, bodies, routes)
        self.url = ""
        self.ports: list[int] = []
        self.grpc_port: int | None = None
        self._resources = contextlib.AsyncExitStack()

    def say(self, line: str) -> None:
        self._report(sanitize_line(line))

    async def listen(self) -> None:
        """On the HTTP ports."""
        service, stack = self._service, self._resources
        listeners = [stack.enter_context(self._bind(port)) for port in service.port]
        self.ports = [listener.getsockname()[1] for listener in listeners]
        self.url = _url(listeners[0])
        _allow_many_connections()
        await stack.enter_async_context(
            serve_app(self.app, *listeners, client_seconds=service.client_seconds)
        )

    def _bind(self, port: int) -> socket.socket:
        """A host's name may stand for any address, so it is the socket's own that counts."""
        service = self._service
        listener = listen(service.host, port)
        is_private = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        if not (is_private or service.api_key or service.allow_anonymous):
            listener.close()
            raise InputError(
                f"On {service.host}, anyone who can reach this machine could use the server. Set "
                "BERTH_API_KEY or --api-key, or add --allow-anonymous if that is what you want."
            )
        return listener

    async def open_grpc(self, *, for_speech: bool = False) -> None:
        """On the port that was asked for; or else `for_speech`, on the usual one if it is free."""
        port = self._service.grpc_port
        if isinstance(port, int) and self.grpc_port is None:
            await self._open_grpc(port)
        elif port is None and for_speech:
            try:
                await self._open_grpc(_USUAL_GRPC_PORT)
            except PortInUseError:
                self.say(f"Port {_USUAL_GRPC_PORT} is taken, so gRPC is off; see --grpc-port.")
            except InputError as error:
                self.say(f"gRPC is off. {error}")

    async def _open_grpc(self, port: int) -> None:
        from berth.gateway.frontends.kserve.grpc_server import (
            serving_grpc,  # seldom needed for text
        )

        with self._bind(port) as probe:  # gRPC would log its failure at length
            host = probe.getsockname()[0]
        server = serving_grpc(self._kserve, host, port, self._service)
        self.grpc_port = await self._resources.enter_async_context(server)
        self.say(f"gRPC is on port {self.grpc_port}.")

    def announce(self, model: ManagedModel, description: str) -> None:
        more = f", and on ports {format_ranges(self.ports[1:])}" if self.ports[1:] else ""
        self.say(f"Serving {', '.join(model.names)} at {self.url}/v1 ({description}){more}")

    async def drain(self) -> None:
        self.router.draining = True
        if not self.router.idle.is_set():
            seconds = self._service.drain_seconds
            self.say(f"Stopping when the requests in flight end, or in {seconds:g} s.")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.router.idle.wait(), seconds)

    async def close(self) -> None:
        await self._resources.aclose()


def _allow_many_connections() -> None:
    """At the usual 1,024 descriptors, idle clients would leave none to reach an engine with."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

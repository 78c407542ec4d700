"""What clients reach: the routes, on their ports. Its owner supplies the replicas."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from starlette.routing import Route

from berth.api.app import build_app, embedding_routes
from berth.api.guards import Access
from berth.api.server import listen, serving
from berth.errors import InputError
from berth.gateway.admin import Admin
from berth.gateway.kserve.http import kserve_routes
from berth.gateway.kserve.service import KServe
from berth.gateway.model import Model
from berth.gateway.page import front_page
from berth.gateway.router import Router
from berth.gateway.status import status_routes
from berth.gateway.transcriptions import audio_routes
from berth.settings.runtime import Service
from berth.text import printable
from berth.units import ranges_text

Report = Callable[[str], None]

_USUAL_GRPC_PORT = 8001


class Front:
    def __init__(self, service: Service, report: Report, *, behind_proxy: bool = False) -> None:
        self._service = service
        self._report = report
        self.router = router = Router()
        self._kserve = KServe(router)
        routes = [*status_routes(router), *audio_routes(router), *kserve_routes(self._kserve)]
        routes += [*embedding_routes(router.embed), *Admin(router, service).routes()]
        routes.append(Route("/", lambda _: front_page(200)))
        # Where it has many names and a key, the key alone keeps strangers' pages out.
        is_public = service.api_key and (behind_proxy or not service.is_loopback)
        hosts = service.allow_host or (["*"] if is_public else [])
        access = Access(service.keys, service.allow_origin, hosts, front_page)
        self.app = build_app(router, access, routes)
        self.url = ""
        self.ports: list[int] = []
        self.grpc_port: int | None = None
        self._resources = contextlib.AsyncExitStack()

    def say(self, line: str) -> None:
        self._report(printable(line))

    async def listen(self) -> None:
        """On the HTTP ports."""
        service, stack = self._service, self._resources
        listeners = [stack.enter_context(listen(service.host, port)) for port in service.port]
        self.ports = [listener.getsockname()[1] for listener in listeners]
        self.url = _url(listeners[0])
        await stack.enter_async_context(serving(self.app, *listeners))

    async def open_grpc(self, *, for_speech: bool = False) -> None:
        """On the port that was asked for; or else `for_speech`, on the usual one if it is free."""
        port = self._service.grpc_port
        if isinstance(port, int) and self.grpc_port is None:
            await self._open_grpc(port)
        elif port is None and for_speech:
            try:
                await self._open_grpc(_USUAL_GRPC_PORT)
            except InputError:
                self.say(f"Port {_USUAL_GRPC_PORT} is taken, so gRPC is off; see --grpc-port.")

    async def _open_grpc(self, port: int) -> None:
        from berth.gateway.kserve.grpc_server import serving_grpc  # seldom needed for text

        with listen(self._service.host, port) as probe:  # gRPC would log its failure at length
            host = probe.getsockname()[0]
        server = serving_grpc(self._kserve, host, port, self._service.keys)
        self.grpc_port = await self._resources.enter_async_context(server)
        self.say(f"gRPC is on port {self.grpc_port}.")

    def announce(self, model: Model, description: str) -> None:
        more = f", and on ports {ranges_text(self.ports[1:])}" if self.ports[1:] else ""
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


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

"""What clients reach: the routes, on their ports. Its owner supplies the replicas."""

from collections.abc import Callable

from starlette.responses import JSONResponse
from starlette.routing import Route

from berth.config.settings import ServerConfig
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

Report = Callable[[str], None]

_USUAL_GRPC_PORT = 8001
_DESCRIPTORS = 2**16


class Gateway:
    def __init__(self, service: ServerConfig, manager, *, behind_proxy: bool = False) -> None:
        self._service = service
        self.router = router = Router(service)
        router.entries = router.lodging = _View(manager)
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

    def serve_grpc(self, host, port):
        from berth.gateway.frontends.kserve.grpc_server import serving_grpc

        return serving_grpc(self._kserve, host, port, self._service)


class _View:
    def __init__(self, manager):
        self.m = manager

    def __len__(self):
        return len(self.m.list())

    def __getitem__(self, i):
        return self.m.list()[i]

    def hold(self, model):
        return self.m.acquire(model.name)

    def presence(self, model):
        return self.m.status().models[model.name]

    def devices(self):
        return self.m.status().devices

    def residents(self, _):
        return self.m.status().resident

    def load(self, model, name, options):
        return self.m.load(getattr(model, "name", model), name, options)

    def unload(self, model):
        return self.m.unload(model.name)

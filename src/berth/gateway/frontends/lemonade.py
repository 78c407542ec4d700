"""Loading and unloading on a running server, and Lemonade's account of what is loaded."""

import time
from importlib.metadata import version
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from berth.config.importers.lemonade import parse_load_options
from berth.config.options import LOAD_OPTIONS
from berth.config.settings import ServerConfig
from berth.controller.manager import ManagedModel
from berth.gateway.router import Router
from berth.http.access import has_key
from berth.http.bodies import read_small
from berth.protocol.errors import ApiError, FieldError, shorten
from berth.protocol.parsing import parse_json_object

_OPTION_KEYS = tuple(option.key for option in LOAD_OPTIONS)
_PROXY_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via")
_LEMONADE_TYPES = {"text": "llm", "speech": "transcription", "embedding": "embedding"}


class Admin:
    def __init__(self, router: Router, service: ServerConfig) -> None:
        self._router = router
        self._service = service

    def routes(self) -> list[Route]:
        posts = {"load": self._load, "unload": self._unload}
        return [
            *(
                Route(f"{prefix}/{name}", endpoint, methods=["POST"])
                for prefix in ("/v1", "")
                for name, endpoint in posts.items()
            ),
            Route("/v1/health", self._health),
            Route("/live", lambda _: JSONResponse({"status": "ok"})),
        ]

    async def _load(self, request: Request) -> Response:
        asked, fields = await _fields(request)
        if not asked:
            raise FieldError("model", "is required.")
        name, options = _text(fields, "name"), parse_load_options(fields)
        if unknown := options.keys() - set(_OPTION_KEYS):
            raise FieldError(shorten(min(unknown)), f"is not one of {', '.join(_OPTION_KEYS)}.")
        try:
            model: ManagedModel | str = self._router.find(asked)[0]
        except ApiError as error:
            if error.status != 404:
                raise
            model = asked
        if isinstance(model, str) or options:
            self._require_admin(request, "load a model that is not configured, or with options")
        if name and isinstance(model, ManagedModel) and name not in model.names:
            raise FieldError("name", f"cannot be changed; unload {model.plan.name!r} first.")
        name = await self._router.lodging.load(model, name, options)
        return _success(f"Loaded model: {name}", model_name=name)

    async def _unload(self, request: Request) -> Response:
        asked, fields = await _fields(request)
        if fields:
            raise FieldError(shorten(min(fields)), "is not a known field; give model alone.")
        router = self._router
        models = [router.find(asked)[0]] if asked else list(router.entries)
        self._require_admin(request, "unload a model", unless=not self._service.admin_key)
        for model in models:
            await router.lodging.unload(model)
        return _success(f"Unloaded {models[0].plan.name if asked else 'every model'}")

    async def _health(self, request: Request) -> Response:
        router = self._router
        router.models()
        pairs = [(model, router.lodging.presence(model)) for model in router.entries]
        loaded = [
            {
                "model_name": model.plan.name,
                "checkpoint": _checkpoint(model),
                "last_use": time.time() - presence.idle_seconds,
                "type": _LEMONADE_TYPES[model.task],
                "device": "cpu"
                if model.plan.replicas[0].device_backend.backend == "cpu"
                else "gpu",
                "recipe": model.plan.engine,
                "recipe_options": {"ctx_size": model.plan.context},
                "pinned": model.config.is_pinned,
            }
            for model, presence in sorted(pairs, key=lambda pair: -pair[1].idle_seconds)
            if presence.state == "loaded" and not model.has_failed
        ]
        most = dict.fromkeys(_LEMONADE_TYPES.values(), self._service.max_loaded or -1)
        return JSONResponse(
            {
                "status": "ok",
                "version": version("berth"),
                "model_loaded": loaded[-1]["model_name"] if loaded else None,
                "all_models_loaded": loaded,
                "max_models": most,
            }
        )

    def _require_admin(self, request: Request, deed: str, *, unless: bool = False) -> None:
        service, given = self._service, request.headers.get("authorization", "").encode("latin-1")
        if service.admin_key and has_key(given, service.admin_key):
            return
        has_no_key = not (service.admin_key or service.api_key)
        if (has_no_key and _is_local(request)) or (unless and service.api_key):
            return
        fix = "Send it as" if service.admin_key else "Start the server with --admin-key, and send"
        message = f"It takes the admin key to {deed}. {fix} `Authorization: Bearer KEY`."
        raise ApiError(message, status=403, code="admin_key_required")


def _is_local(request: Request) -> bool:
    """Behind a proxy on this machine, everyone would seem to be."""
    if not request.client or any(name.startswith(_PROXY_HEADERS) for name in request.headers):
        return False
    names = (request.client.host.removeprefix("::ffff:"), request.url.hostname or "")
    return all(ServerConfig(host=name).is_loopback for name in names)


async def _fields(request: Request) -> tuple[str | None, dict[str, Any]]:
    """The model that is named, and the rest."""
    given = parse_json_object((await read_small(request)).strip() or b"{}")
    fields = {key: value for key, value in given.items() if value is not None}
    names = {_text(fields, "model"), _text(fields, "model_name")} - {None}
    if len(names) > 1:
        raise FieldError("model_name", "disagrees with model; they are one setting.")
    return next(iter(names), None), fields


def _text(fields: dict[str, Any], key: str) -> str | None:
    if not isinstance(value := fields.pop(key, ""), str) or "\0" in value:
        raise FieldError(key, "should be a string.")
    return value or None


def _checkpoint(model: ManagedModel) -> str:
    source = model.config.checkpoint
    return source.repository.name if source.repository else str(source.path)


def _success(message: str, **more: str) -> Response:
    return JSONResponse({"status": "success", "message": message, **more})

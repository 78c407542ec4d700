"""Applications for `serve.run`, `serve run` and KubeRay, where Ray's proxy is the way in."""

import contextlib
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from berth.config.documents import DocumentNode, document_from_python, normalize_key
from berth.config.options import MODEL_OPTIONS, SERVER_OPTIONS
from berth.config.serve_config import ServeConfig, read_serve_config
from berth.controller.prepare import PreparedPlan
from berth.errors import InputError
from berth.launch import require_ray
from berth.ray.configs import LLMConfig

if TYPE_CHECKING:
    from ray.serve import Application

_RETRY_SECONDS = 5


def build_openai_app(llm_serving_args: Mapping[str, Any]) -> "Application":
    """As Ray Serve LLM's. Each of `llm_configs` is an LLMConfig, a mapping, or a file's path."""
    if unknown := llm_serving_args.keys() - {"llm_configs"}:
        raise InputError(f"Berth does not support {min(unknown)}. Give llm_configs alone.")
    return build_app(llm_serving_args)


def build_app(args: Mapping[str, Any]) -> "Application":
    """`args` has `models` or `llm_configs`, and any option of `berth serve`.

    With `wait_for_nodes`, a cluster that is too small is tried again for `ray_seconds`.
    """
    options = {normalize_key(key): value for key, value in args.items()}
    models: list[str | DocumentNode] = []
    for model in _several(options.pop("models", options.pop("model", []))):
        models.append(
            model if isinstance(model, str) else document_from_python({"models": [model]}, "args")
        )
    if configs := _several(options.pop("llm_configs", [])):
        plain = [c.model_dump() if isinstance(c, LLMConfig) else c for c in configs]
        models.append(document_from_python({"llm_configs": plain}, "llm_configs"))
    if not models:
        raise InputError("The application's args need models, or llm_configs.")
    names = _several(options.pop("name", []))
    waits = str(options.pop("wait_for_nodes", "")).lower() in ("true", "yes", "1")
    known = {option.key for option in (*MODEL_OPTIONS, *SERVER_OPTIONS)} - {"port"}
    if unknown := options.keys() - known:
        raise InputError(f"The application's args have no key {min(unknown)!r}.")
    # Whoever can deploy an application can run code on the cluster already.
    order = read_serve_config(models, names, {"trust_files": True, **options})

    require_ray()
    from berth.ray.application import application
    from berth.ray.connection import borrowed

    with borrowed(order.server):
        placement = _plan(order, waits)
    print(placement, file=sys.stderr)
    return application(order, placement, own_ports=False)


def _plan(order: ServeConfig, waits: bool) -> PreparedPlan:
    """By what the nodes have in all, since the version that this one replaces holds a part."""
    from berth.ray.discovery import plan_cluster

    deadline = time.monotonic() + order.server.ray_seconds * waits
    while time.monotonic() < deadline:
        with contextlib.suppress(InputError):
            return plan_cluster(order, only_free=False)
        time.sleep(_RETRY_SECONDS)
    return plan_cluster(order, only_free=False)


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]

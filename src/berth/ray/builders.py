"""Applications for `serve.run`, `serve run` and KubeRay, where Ray's proxy is the way in."""

import contextlib
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from berth.errors import InputError
from berth.opening import require_ray
from berth.placement.place import Placement
from berth.ray.configs import LLMConfig
from berth.settings.documents import Value, from_python, key_of
from berth.settings.options import OPTIONS, SERVICE_OPTIONS
from berth.settings.order import Order, read_order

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
    options = {key_of(key): value for key, value in args.items()}
    models: list[str | Value] = []
    for model in _several(options.pop("models", options.pop("model", []))):
        models.append(model if isinstance(model, str) else from_python({"models": [model]}, "args"))
    if configs := _several(options.pop("llm_configs", [])):
        plain = [c.model_dump() if isinstance(c, LLMConfig) else c for c in configs]
        models.append(from_python({"llm_configs": plain}, "llm_configs"))
    if not models:
        raise InputError("The application's args need models, or llm_configs.")
    names = _several(options.pop("name", []))
    waits = str(options.pop("wait_for_nodes", "")).lower() in ("true", "yes", "1")
    known = {option.key for option in (*OPTIONS, *SERVICE_OPTIONS)} - {"port"}
    if unknown := options.keys() - known:
        raise InputError(f"The application's args have no key {min(unknown)!r}.")
    # Whoever can deploy an application can run code on the cluster already.
    order = read_order(models, names, {"trust_files": True, **options})

    require_ray()
    from berth.ray.application import application
    from berth.ray.joining import borrowed

    with borrowed(order.service):
        placement = _plan(order, waits)
    print(placement, file=sys.stderr)
    return application(order, placement, own_ports=False)


def _plan(order: Order, waits: bool) -> Placement:
    """By what the nodes have in all, since the version that this one replaces holds a part."""
    from berth.ray.survey import plan_cluster

    deadline = time.monotonic() + order.service.ray_seconds * waits
    while time.monotonic() < deadline:
        with contextlib.suppress(InputError):
            return plan_cluster(order, only_free=False)
        time.sleep(_RETRY_SECONDS)
    return plan_cluster(order, only_free=False)


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]

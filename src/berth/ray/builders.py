"""Application builders for `serve.run`, `serve run` and KubeRay, behind Ray's own proxy."""

import contextlib
import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from berth.config.documents import DocumentNode, document_from_python, normalize_key
from berth.config.options import MODEL_OPTIONS, SERVER_OPTIONS
from berth.config.serve_config import ServeConfig, read_serve_config
from berth.controller.prepare import PreparedPlan
from berth.errors import InputError
from berth.ray import require_ray
from berth.ray.configs import LLMConfig

if TYPE_CHECKING:
    from ray.serve import Application

_RETRY_SECONDS = 5


def build_openai_app(llm_serving_args: Mapping[str, Any]) -> "Application":
    """Build an application, as Ray Serve LLM's function of the same name does.

    The only key is `llm_configs`. Each of those is an `LLMConfig`, a mapping, or a file's path.
    """
    if unknown := llm_serving_args.keys() - {"llm_configs"}:
        raise InputError(f"Berth does not support {min(unknown)}. Give only llm_configs.")
    return build_app(llm_serving_args)


def build_app(args: Mapping[str, Any]) -> "Application":
    """Build an application from `models` or `llm_configs`, and any option of `berth serve`.

    With `wait_for_nodes`, a cluster that is too small is planned again for up to `ray_seconds`.
    """
    options = {normalize_key(key): value for key, value in args.items()}
    models: list[str | DocumentNode] = [
        model if isinstance(model, str) else document_from_python({"models": [model]}, "args")
        for model in _as_list(options.pop("models", options.pop("model", [])))
    ]
    if llm_configs := _as_list(options.pop("llm_configs", [])):
        plain = [c.model_dump() if isinstance(c, LLMConfig) else c for c in llm_configs]
        models.append(document_from_python({"llm_configs": plain}, "llm_configs"))
    if not models:
        raise InputError("The application's args name no model. Give models or llm_configs.")
    names = _as_list(options.pop("name", []))
    wait_for_nodes = str(options.pop("wait_for_nodes", "")).lower() in ("true", "yes", "1")
    known = {option.key for option in (*MODEL_OPTIONS, *SERVER_OPTIONS)} - {"port"}
    if unknown := options.keys() - known:
        raise InputError(f"The application's args have the unknown key {min(unknown)!r}.")
    # Whoever can deploy an application can already run code on the cluster.
    config = read_serve_config(models, names, {"trust_files": True, **options})

    require_ray()
    from berth.ray.application import build_application
    from berth.ray.connection import connect_or_start

    with connect_or_start(config.server):
        plan = _plan(config, config.server.ray_seconds if wait_for_nodes else 0)
    logging.getLogger("ray.serve").info("Berth's plan:\n%s", plan)  # Ray shows this log by default.
    return build_application(config, plan, behind_proxy=True)


def _plan(config: ServeConfig, wait_seconds: float) -> PreparedPlan:
    """Plan with the nodes' total resources, since the version being replaced holds some of them."""
    from berth.ray.discovery import plan_cluster

    deadline = time.monotonic() + wait_seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(InputError):
            return plan_cluster(config, only_free=False)
        time.sleep(_RETRY_SECONDS)
    return plan_cluster(config, only_free=False)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]

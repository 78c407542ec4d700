"""Berth: a model server that fits itself to the hardware it finds."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

# Each function imports what it needs, as every engine and keeper process imports this file.
if TYPE_CHECKING:
    from berth.config.serve_config import ServeConfig
    from berth.controller.prepare import PreparedPlan
    from berth.hardware.inventory import Inventory
    from berth.planner.cluster.nodes import Node
    from berth.server.runners import Server

__all__ = ["devices", "nodes", "plan", "serve"]


def devices(*, engine_path: str | Sequence[str] | None = None) -> "Inventory":
    """What `berth devices` shows."""
    from berth.config.options import read_deployment_config
    from berth.controller.prepare_machine import discover_local_machine

    runtime = read_deployment_config({"engine_path": engine_path}, os.environ)
    return discover_local_machine(dict.fromkeys(runtime.engine_paths, "llamacpp"), os.environ)[0]


def nodes(ray: str = "auto", **options: object) -> "list[Node]":
    """What `berth devices --ray` shows. It takes `engine_path` and `ray_seconds`."""
    from berth.config.serve_config import make_discovery_config
    from berth.launch import list_nodes

    return list_nodes(make_discovery_config({"ray": ray, **options}))


def plan(
    *models: str | os.PathLike[str],
    name: str | Sequence[str] = (),
    hardware: str | os.PathLike[str] | None = None,
    engine_version: str | None = None,
    **options: object,
) -> "PreparedPlan":
    """What `berth plan` shows, from the same options. Raises `berth.errors.InputError`."""
    from berth.launch import make_plan

    described = None if hardware is None else os.fspath(hardware)
    return make_plan(_order(models, name, options), described, engine_version)


def serve(
    *models: str | os.PathLike[str], name: str | Sequence[str] = (), **options: object
) -> "AbstractContextManager[Server]":
    """Serves for the length of a `with` block, which begins once each model is ready.

    What `berth serve` would print goes to the `berth` logger, as information.
    """
    import logging

    from berth.launch import open_server
    from berth.server.runners import run_in_background

    return run_in_background(
        open_server(_order(models, name, options), logging.getLogger("berth").info)
    )


def _order(
    models: Sequence[str | os.PathLike[str]], name: str | Sequence[str], options: dict[str, object]
) -> "ServeConfig":
    from berth.config.serve_config import read_serve_config

    return read_serve_config(
        [os.fspath(m) for m in models], [name] if isinstance(name, str) else name, options
    )

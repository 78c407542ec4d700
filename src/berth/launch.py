"""This machine, or a Ray cluster. Ray is imported only when it is asked for."""

import os
from contextlib import AbstractAsyncContextManager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from berth.config.serve_config import ServeConfig
from berth.controller.prepare import PreparedPlan, prepare_local
from berth.errors import InputError
from berth.planner.cluster.nodes import Node

if TYPE_CHECKING:
    from berth.server.http_server import Report
    from berth.server.runners import ServerBackend


def require_ray() -> None:
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # it logs SIGTERM as a crash
    if not find_spec("ray") or not find_spec("ray.serve"):
        raise InputError("Ray is not installed. In Berth's folder, run: pip install '.[ray]'")


def make_plan(order: ServeConfig, hardware: str | None, engine_version: str | None) -> PreparedPlan:
    if not order.server.ray:
        return prepare_local(order, hardware, engine_version)
    if hardware is not None or engine_version is not None:
        raise InputError(
            "--ray plans for the cluster as it is. Leave out --hardware and its version."
        )
    require_ray()
    from berth.ray.connection import joined
    from berth.ray.discovery import plan_cluster

    with joined(order.server):
        return plan_cluster(order)


def list_nodes(order: ServeConfig) -> list[Node]:
    require_ray()
    from berth.ray.connection import joined
    from berth.ray.discovery import cluster_nodes

    with joined(order.server):
        return cluster_nodes(order)


def open_server(
    order: ServeConfig, report: "Report"
) -> "AbstractAsyncContextManager[ServerBackend]":
    if order.server.ray:
        require_ray()
        from berth.ray.driver import open_on_cluster

        return open_on_cluster(order, report)
    from berth.server.local import open_local_server

    return open_local_server(order, report)

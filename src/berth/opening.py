"""This machine, or a Ray cluster. Ray is imported only when it is asked for."""

import os
from contextlib import AbstractAsyncContextManager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from berth.errors import InputError
from berth.placement.place import Placement, place
from berth.planner.offers import Node
from berth.settings.order import Order

if TYPE_CHECKING:
    from berth.gateway.front import Report
    from berth.gateway.lifetimes import Serving


def require_ray() -> None:
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # it logs SIGTERM as a crash
    if not find_spec("ray") or not find_spec("ray.serve"):
        raise InputError("Ray is not installed. In Berth's folder, run: pip install '.[ray]'")


def planned(order: Order, hardware: str | None, engine_version: str | None) -> Placement:
    if not order.service.ray:
        return place(order, hardware, engine_version)
    if hardware is not None or engine_version is not None:
        raise InputError(
            "--ray plans for the cluster as it is. Leave out --hardware and its version."
        )
    require_ray()
    from berth.ray.joining import joined
    from berth.ray.survey import plan_cluster

    with joined(order.service):
        return plan_cluster(order)


def surveyed(order: Order) -> list[Node]:
    require_ray()
    from berth.ray.joining import joined
    from berth.ray.survey import cluster_nodes

    with joined(order.service):
        return cluster_nodes(order)


def opened(order: Order, report: "Report") -> "AbstractAsyncContextManager[Serving]":
    if order.service.ray:
        require_ray()
        from berth.ray.driver import open_on_cluster

        return open_on_cluster(order, report)
    from berth.gateway.serve import open_gateway

    return open_gateway(order, report)

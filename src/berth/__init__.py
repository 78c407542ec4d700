"""Berth: a model server that fits itself to the hardware it finds."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

# Each function imports what it needs, as every engine and keeper process imports this file.
if TYPE_CHECKING:
    from berth.gateway.lifetimes import Server
    from berth.hardware.inventory import Inventory
    from berth.placement.place import Placement
    from berth.planner.offers import Node
    from berth.settings.order import Order

__all__ = ["devices", "nodes", "plan", "serve"]


def devices(*, engine_path: str | Sequence[str] | None = None) -> "Inventory":
    """What `berth devices` shows."""
    from berth.placement.machine import this_machine
    from berth.settings.options import runtime_from

    runtime = runtime_from({"engine_path": engine_path}, os.environ)
    return this_machine(dict.fromkeys(runtime.engine_paths, "llamacpp"), os.environ)[0]


def nodes(ray: str = "auto", **options: object) -> "list[Node]":
    """What `berth devices --ray` shows. It takes `engine_path` and `ray_seconds`."""
    from berth.opening import surveyed
    from berth.settings.order import bare_order

    return surveyed(bare_order({"ray": ray, **options}))


def plan(
    *models: str | os.PathLike[str],
    name: str | Sequence[str] = (),
    hardware: str | os.PathLike[str] | None = None,
    engine_version: str | None = None,
    **options: object,
) -> "Placement":
    """What `berth plan` shows, from the same options. Raises `berth.errors.InputError`."""
    from berth.opening import planned

    described = None if hardware is None else os.fspath(hardware)
    return planned(_order(models, name, options), described, engine_version)


def serve(
    *models: str | os.PathLike[str], name: str | Sequence[str] = (), **options: object
) -> "AbstractContextManager[Server]":
    """Serves for the length of a `with` block, which begins once each model is ready.

    What `berth serve` would print goes to the `berth` logger, as information.
    """
    import logging

    from berth.gateway.lifetimes import for_block
    from berth.opening import opened

    return for_block(opened(_order(models, name, options), logging.getLogger("berth").info))


def _order(
    models: Sequence[str | os.PathLike[str]], name: str | Sequence[str], options: dict[str, object]
) -> "Order":
    from berth.settings.order import read_order

    return read_order(
        [os.fspath(m) for m in models], [name] if isinstance(name, str) else name, options
    )

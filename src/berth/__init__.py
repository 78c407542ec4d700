"""Berth: a model server that fits itself to the hardware it finds."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

# Each function imports what it needs, as every engine and keeper process imports this file.
if TYPE_CHECKING:
    from berth.hardware.inventory import Inventory
    from berth.placement.place import Placement

__all__ = ["devices", "plan"]


def devices(*, engine_path: str | Sequence[str] | None = None) -> "Inventory":
    """What `berth devices` shows."""
    from berth.placement.machine import this_machine
    from berth.settings.options import runtime_from

    runtime = runtime_from({"engine_path": engine_path}, os.environ)
    return this_machine(runtime.engine_paths, runtime.engine or "llamacpp")[0]


def plan(
    *models: str | os.PathLike[str],
    name: str | Sequence[str] = (),
    hardware: str | os.PathLike[str] | None = None,
    engine_version: str | None = None,
    **options: object,
) -> "Placement":
    """What `berth plan` shows, from the same options. Raises `berth.errors.InputError`."""
    from berth.placement.place import Order, place
    from berth.settings.options import runtime_from

    return place(
        Order(
            [os.fspath(model) for model in models],
            [name] if isinstance(name, str) else name,
            runtime_from(options, os.environ),
            None if hardware is None else os.fspath(hardware),
            engine_version,
        )
    )

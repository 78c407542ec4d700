"""The engines on this machine, as `berth engines --json` writes them."""

import os
from collections.abc import Sequence
from typing import Any

from berth.config.options import read_deployment_config
from berth.config.settings import EngineName
from berth.controller.prepare_machine import discover_local_machine
from berth.engines import ADAPTERS
from berth.engines.installing import NO_KERNELS, install_advice
from berth.hardware.inventory import Inventory
from berth.planner.inputs import EngineInstall


def report_engines(engine_paths: Sequence[str] | None) -> dict[str, Any]:
    runtime = read_deployment_config({"engine_path": engine_paths}, os.environ)
    paths = dict.fromkeys(runtime.engine_paths, runtime.engine)
    inventory, builds = discover_local_machine(paths, os.environ, with_vllm=True)
    engines = [
        _engine(name, [b for b in builds if b.engine == name], inventory) for name in ADAPTERS
    ]
    lacks = [] if all(build.has_kernels for build in builds) else [NO_KERNELS]
    return {"engines": engines, "warnings": [*inventory.warnings, *lacks]}


def _engine(name: EngineName, builds: list[EngineInstall], inventory: Inventory) -> dict[str, Any]:
    reached = [_reached(build, inventory) for build in builds]
    covered = {device for devices in reached for device in devices}
    lacking = [device.backend for device in inventory.devices if device.id not in covered]
    lacking = lacking or ([] if covered else ["cpu"])
    return {
        "name": name,
        "runs": ADAPTERS[name].runs,
        "beams": ADAPTERS[name].beams,
        "builds": [
            {
                "program": build.program,
                "version": ".".join(map(str, build.version)) or None,
                "backends": list(build.backends),
                "devices": devices,
            }
            for build, devices in zip(builds, reached, strict=True)
        ],
        "missing": {backend: install_advice(name, backend) for backend in lacking},
    }


def _reached(build: EngineInstall, inventory: Inventory) -> list[str]:
    by_driver = [device.id for device in inventory.devices if device.backend in build.backends]
    cards = build.device_names.values() if build.engine == "llamacpp" else by_driver
    on_cpu = "cpu" in build.backends and (build.has_kernels or build.has_torch)
    return list(dict.fromkeys([*["cpu"] * on_cpu, *cards]))

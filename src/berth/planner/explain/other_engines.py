"""Names the engines that can run a model which another engine has refused."""

from collections.abc import Iterator
from dataclasses import replace

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.settings import DeploymentConfig
from berth.engines.base import EngineAdapter, Supported
from berth.hardware.inventory import Device
from berth.hardware.selectors import select_devices
from berth.planner.inputs import Machine
from berth.planner.memory_pool import usable_cpu


def suggest_other_engines(
    checkpoint: Checkpoint, config: DeploymentConfig, machine: Machine
) -> Iterator[str]:
    """Yields the way to each engine that --engine or --executor rules out, and that would do."""
    freed = replace(config, engine=None, executor=None)
    selection = select_devices(machine.inventory, config.devices, config.excluded, config.backend)
    cpus = [usable_cpu(machine.inventory.cpu)] if selection.cpu_allowed else []
    for engine in machine.adapters.values():
        devices = [
            device
            for device in (*selection.devices, *cpus)
            if isinstance(engine.supports(checkpoint, freed, device), Supported)
        ]
        if not devices:
            continue
        step = f"Use --engine {engine.name}" + (", without --executor" if config.executor else "")
        if not any(reaches(engine, machine, device) for device in devices):
            step += f", once it is installed. {engine.finder.install_advice(devices[0].backend)}"
        yield f"{describe_model_support(engine, checkpoint)} {step}."


def describe_model_support(engine: EngineAdapter, checkpoint: Checkpoint) -> str:
    """Says how sure it is that an engine can run a model which its adapter accepts."""
    if architecture := engine.find_known_architecture(checkpoint):
        return f"It can run on {engine.title}, which implements {architecture}."
    return f"It may run on {engine.title}, although Berth cannot confirm that."


def reaches(engine: EngineAdapter, machine: Machine, device: Device) -> bool:
    """Whether any installation of the engine reaches the device."""
    return any(i.engine == engine.name and i.backends_for(device) for i in machine.installs)

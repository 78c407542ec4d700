"""Chooses a model's engine by asking each adapter what it supports on each device."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.settings import DeploymentConfig
from berth.engines.base import DeviceBackend, EngineAdapter, EnginePriority, Supported, Unsupported
from berth.errors import InputError
from berth.hardware.inventory import VENDOR_BACKENDS, Device, Inventory
from berth.hardware.selectors import DeviceSelection, select_devices
from berth.planner.explain.other_engines import suggest_other_engines
from berth.planner.inputs import Machine, ModelRequest
from berth.planner.memory_pool import usable_cpu

_NO_DEVICE_INDEX = Unsupported("the driver gave the device no index to select it by")


@dataclass(frozen=True)
class EngineSupport:
    """Where the installs of one engine can run a model.

    Attributes:
        selection: What --device, --exclude-device and --backend allow.
        devices: The selected GPUs, and the CPU if the model may use it.
        backends: By device id, the backends that can run the model there, the best first.
        rejected: By device id, why an install that reaches the device cannot run the model there.
        priorities: Every priority that the engine reported.
    """

    selection: DeviceSelection
    devices: list[Device]
    backends: dict[str, list[DeviceBackend]] = field(default_factory=dict)
    rejected: dict[str, Unsupported] = field(default_factory=dict)
    priorities: set[EnginePriority] = field(default_factory=set)


def list_usable_engines(
    name: str, checkpoint: Checkpoint, config: DeploymentConfig, machine: Machine
) -> list[EngineAdapter]:
    """Lists the engines that could run the model, installed or not. Raises InputError if none."""
    problems = check_engines(checkpoint, config, machine)
    if engines := [engine for engine, problem in problems.items() if not problem]:
        return engines
    shown = [e for e in problems if checkpoint.format in e.capabilities.formats] or problems
    lines = [f"Model {name!r} cannot run on {e.title}, because {problems[e]}." for e in shown]
    with contextlib.suppress(InputError):  # A bad --device must not hide the refusal.
        lines += suggest_other_engines(checkpoint, config, machine)
    raise InputError("\n".join(lines), code="unsupported_model")


def choose_engine(requests: Sequence[ModelRequest], machines: Sequence[Machine]) -> EngineAdapter:
    """Returns the engine that reports the highest priority on any device that the model may use.

    `requests` are for one model, one for each usable engine. If no engine has a device, the first
    that accepts its merged flags is returned, and planning then explains what to install.
    """

    def highest_priority(request: ModelRequest) -> int:
        if request.engine.unsupported_reason(request.checkpoint, request.given_config):
            return -2
        priorities: list[int] = []
        for machine in machines:
            # Some nodes of a cluster may match no --device. Planning reports that.
            with contextlib.suppress(InputError):
                priorities += check_support(request, machine).priorities
        return max(priorities, default=-1)

    return (max(requests, key=highest_priority) if len(requests) > 1 else requests[0]).engine


def choose_engine_again(request: ModelRequest, machine: Machine) -> ModelRequest:
    """Returns the request with the engine that it would get on `machine`.

    A request's engine is final for the machine and the settings that it was made for. This is for
    asking about others: one node of a cluster, the memory beside pinned models, or a remedy.
    """
    engines = list_usable_engines(request.name, request.checkpoint, request.given_config, machine)
    engine = choose_engine([replace(request, engine=each) for each in engines], [machine])
    return replace(request, engine=engine)


def check_engines(
    checkpoint: Checkpoint, config: DeploymentConfig, machine: Machine
) -> dict[EngineAdapter, str | None]:
    """Maps each engine that --engine allows to why it cannot run the model anywhere, or to None."""
    allowed = [engine for name, engine in machine.adapters.items() if config.engine in (None, name)]
    return {engine: engine.unsupported_reason(checkpoint, config) for engine in allowed}


def _select_model_devices(inventory: Inventory, config: DeploymentConfig) -> DeviceSelection:
    """Applies --device, --exclude-device and --backend. Raises InputError if nothing is left."""
    ray_options = config.ray_options
    if ray_options.no_device_message and config.devices == ray_options.devices:
        # The selectors came from a Ray config, so the error must speak of that config's fields.
        try:
            select_devices(inventory, config.devices)
        except InputError as error:
            message = ray_options.no_device_message
            if products := dict.fromkeys(device.name for device in inventory.devices):
                message += f" This machine has these GPUs: {', '.join(products)}."
            raise InputError("\n".join([message, *inventory.warnings]), code=error.code) from error
    return select_devices(inventory, config.devices, config.excluded, config.backend)


def check_support(request: ModelRequest, machine: Machine) -> EngineSupport:
    """Asks the request's engine about each selected device, under each install that reaches it."""
    engine, config, checkpoint = request.engine, request.given_config, request.checkpoint
    selection = _select_model_devices(machine.inventory, config)
    cpus = [usable_cpu(machine.inventory.cpu)] if selection.cpu_allowed else []
    support = EngineSupport(selection, [*selection.devices, *cpus])
    installs = [install for install in machine.installs if install.engine == engine.name]
    has_several_gpus = len(selection.devices) + len(selection.excluded) > 1
    needs_mask = has_several_gpus and not engine.capabilities.selects_devices_by_name

    def rank(candidate: DeviceBackend) -> tuple[int, ...]:
        if candidate.backend == "cpu":  # prefer a CPU-only build, which initializes no GPU
            return (len(candidate.install.backends),)
        return (
            candidate.backend not in selection.named_backends,
            candidate.backend != config.preferred_backend,
            candidate.backend not in VENDOR_BACKENDS.values(),
        )

    verdicts: dict[object, Supported | Unsupported] = {}  # equal devices get the same answer
    for device in support.devices:
        candidates = [DeviceBackend(i, name) for i in installs for name in i.backends_for(device)]
        traits = (device.name, device.architecture, device.is_slice, device.free_bytes)
        for candidate in sorted(candidates, key=rank):
            if candidate.backend != "cpu" and selection.backend not in (None, candidate.backend):
                continue
            if (key := (candidate, traits)) not in verdicts:
                verdicts[key] = engine.supports(checkpoint, config, device, candidate.install)
            lacks_mask = needs_mask and candidate.backend != "cpu" and device.mask_entry is None
            verdict = _NO_DEVICE_INDEX if lacks_mask else verdicts[key]
            if verdict.priority is not None:
                support.priorities.add(verdict.priority)
            if isinstance(verdict, Supported):
                support.backends.setdefault(device.id, []).append(candidate)
            else:
                support.rejected.setdefault(device.id, verdict)
    if cpus and not config.devices and any(why.needs_gpu for why in support.rejected.values()):
        support.backends.pop(support.devices.pop().id, None)  # the settings need a GPU
    return support

"""Explains why a model cannot use a device that it was allowed, and what to install."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from berth.engines.base import EngineAdapter, Supported
from berth.hardware.inventory import Device
from berth.hardware.selectors import DeviceSelection
from berth.planner.engine_choice import check_support
from berth.planner.inputs import Machine, ModelRequest
from berth.planner.messages import Message, join_names


@dataclass(frozen=True)
class DeviceProblem:
    """Why a model cannot use a device."""

    reason: Message  # a clause that can follow "because"
    advice: str = ""  # whole sentences


def diagnose_devices(
    request: ModelRequest, machine: Machine, selection: DeviceSelection, devices: Sequence[Device]
) -> dict[str, DeviceProblem]:
    """Finds the problem of each of `devices`, by id.

    It considers every engine that could run the model, since installing another may be the fix.
    """
    checkpoint, config = request.checkpoint, request.config
    allowed = [a for a in machine.adapters.values() if config.engine in (None, a.name)]
    supports = {
        engine: check_support(replace(request, engine=engine), machine, selection)
        for engine in allowed
        if devices and not engine.unsupported_reason(checkpoint, config)
    }
    other_formats = " ".join(
        f"A copy of the model in {'/'.join(engine.capabilities.formats)} format may run there "
        f"on {engine.title}."
        for engine in allowed
        if checkpoint.shape.format not in engine.capabilities.formats
        and checkpoint.shape.task in engine.capabilities.tasks
    )

    def diagnose(device: Device) -> DeviceProblem:
        if_installed = {engine: engine.supports(checkpoint, config, device) for engine in supports}
        own = if_installed[request.engine]
        if not isinstance(own, Supported) and own.by_request:
            return DeviceProblem(Message("excluded_by_option", own.reason))
        rejections, missing = [], {}
        for engine, verdict in if_installed.items():
            verdict = supports[engine].rejected.get(device.id, verdict)
            if not isinstance(verdict, Supported):
                rejections.append(verdict.reason)
            elif device.id not in supports[engine].backends:
                missing[engine] = verdict.priority
        backend = selection.backend or device.backend
        engines = sorted(missing, key=lambda engine: -missing[engine])
        advice = " ".join(_advise_install(engine, backend) for engine in engines)
        if rejections:
            return DeviceProblem(
                Message("unsupported_device", rejections[0]), advice or other_formats
            )
        titles = " and ".join(engine.title for engine in engines)
        reason = f"{titles} {'is' if len(engines) == 1 else 'are'} not set up for {backend}"
        return DeviceProblem(Message("engine_not_installed", reason), advice)

    return {device.id: diagnose(device) for device in devices}


def _advise_install(engine: EngineAdapter, backend: str) -> str:
    advice = engine.install_advice(backend)
    return f"{advice}." if engine.title in advice else f"For {engine.title}: {advice}."


def describe_problems(subject: str, problems: dict[str, DeviceProblem]) -> list[Message]:
    """Writes a message for each distinct problem. `subject` names the model in a sentence."""
    device_ids: dict[DeviceProblem, list[str]] = defaultdict(list)
    for device_id, problem in problems.items():
        device_ids[problem].append(device_id)
    messages = []
    for problem, ids in device_ids.items():
        text = f"{subject} cannot use {join_names(ids)}, because {problem.reason}."
        messages.append(Message(problem.reason.code, f"{text} {problem.advice}".rstrip()))
    return messages


def explain_other_engines(request: ModelRequest, machine: Machine) -> Iterator[str]:
    """Says why each other engine that reads the model's format cannot run it instead."""
    if request.config.engine:
        return
    for engine in machine.adapters.values():
        why = engine.unsupported_reason(request.checkpoint, request.config)
        if why and request.checkpoint.format in engine.capabilities.formats:
            yield f"It cannot run on {engine.title}, because {why}."

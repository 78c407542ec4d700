"""Explains why a model cannot use a device that it was allowed, and what to install."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from berth.engines.base import FORMAT_TITLES, EngineAdapter, EngineInstall, Supported
from berth.engines.base.flags import has_command_line_flags
from berth.errors import InputError
from berth.hardware.inventory import Device
from berth.planner.engine_choice import EngineSupport, check_engines, check_support
from berth.planner.explain.other_engines import describe_model_support, reaches
from berth.planner.inputs import Machine, ModelRequest
from berth.planner.memory_pool import CPU_ID
from berth.planner.plan import Message, describe_backend, join_names


def explain_unusable_devices(
    request: ModelRequest, machine: Machine, support: EngineSupport
) -> tuple[dict[str, Message], list[Message]]:
    """Returns a reason for each device that the model cannot use, by id, and warnings about them.

    Raises InputError if the model has no device at all.
    """
    reasons = {key: Message("excluded", why) for key, why in support.selection.excluded.items()}
    devices = support.selection.devices if support.backends else support.devices
    if not (unusable := [device for device in devices if device.id not in support.backends]):
        return reasons, []
    # Installing another engine may be the best fix, so every engine that could help is asked.
    engines = check_engines(request.checkpoint, request.config, machine)
    usable = [engine for engine, problem in engines.items() if not problem]
    supports = {each: check_support(replace(request, engine=each), machine) for each in usable}
    shape = request.checkpoint.shape
    same_task = [engine for engine in engines if shape.task in engine.capabilities.tasks]
    same_format = [engine for engine in same_task if shape.format in engine.capabilities.formats]
    other_formats = " ".join(
        f"A {FORMAT_TITLES[engine.capabilities.formats[0]]} copy of the model may run there on "
        f"{engine.title}."
        for engine in same_task
        if engine not in same_format
    )
    ids_by_problem: dict[tuple[Message, str], list[str]] = defaultdict(list)
    for device in unusable:
        reasons[device.id], advice = _explain_unusable_device(request, device, supports)
        if reasons[device.id].code == "unsupported_device" and not advice:
            advice = other_formats
        ids_by_problem[reasons[device.id], advice].append(device.id)
    problems = [
        Message(why.code, f"cannot use {join_names(ids)}, because {why}. {advice}".rstrip())
        for (why, advice), ids in ids_by_problem.items()
    ]

    subject = f"Model {request.name!r}"
    if not support.backends:
        lines = [f"{subject} has no device to run on."]
        refusals = {e: why for e, why in engines.items() if why and e in same_format}
        lines += (f"It cannot run on {e.title}, because {why}." for e, why in refusals.items())
        if refusals:
            lines += (describe_model_support(engine, request.checkpoint) for engine in usable)
        lines += (f"It {text}" for text in problems)  # These end with what to install.
        lines += _suggest_installed_engines(request, machine)
        raise InputError("\n".join(lines), code="no_usable_device")
    problems = [problem for problem in problems if problem.code != "excluded_by_option"]
    if support.backends.keys() == {CPU_ID}:
        lead = f"{subject} RUNS ON THE CPU, although this machine has a GPU."
        return reasons, [Message("cpu_fallback", f"{lead} It {text}") for text in problems]
    return reasons, [Message(text.code, f"{subject} {text}") for text in problems]


def suggest_missing_engines(
    request: ModelRequest, machine: Machine, device: Device, install: EngineInstall
) -> Iterator[Message]:
    """Names each engine that would get the model on this device, if it were installed."""
    checkpoint, config = request.checkpoint, request.given_config
    current = request.engine.supports(checkpoint, config, device, install).priority or 0
    for engine, problem in check_engines(checkpoint, config, machine).items():
        if problem or engine is request.engine or reaches(engine, machine, device):
            continue
        verdict = engine.supports(checkpoint, config, device)
        if isinstance(verdict, Supported) and verdict.priority > current:
            yield Message(
                "better_engine",
                f"With {engine.title} installed, Berth would choose that, because "
                f"{verdict.reason}. {engine.finder.install_advice(device.backend)}.",
            )


def _suggest_installed_engines(request: ModelRequest, machine: Machine) -> Iterator[str]:
    """Names each engine that could run the model now, if the settings did not ask for another."""
    if has_command_line_flags(flags := request.given_config.engine_args):
        return
    for name, engine in machine.adapters.items():
        other = replace(request, engine=engine).with_config(engine=name)
        if (
            not (flags and engine.capabilities.takes_flags)
            and check_support(other, machine).backends
        ):
            how = "anyway, without the engine flags" if flags else "instead"
            yield f"To run it on {engine.title} {how}, use --engine {name}."


def _explain_unusable_device(
    request: ModelRequest, device: Device, supports: dict[EngineAdapter, EngineSupport]
) -> tuple[Message, str]:
    """Returns a clause that can follow "because", and sentences that say what to install."""
    rejections, missing = [], {}
    for engine, support in supports.items():
        if_installed = engine.supports(request.checkpoint, request.config, device)
        verdict = support.rejected.get(device.id, if_installed)
        if isinstance(verdict, Supported):
            if device.id not in support.backends:
                missing[engine] = verdict.priority
        elif verdict.by_request and engine is request.engine:
            return Message("excluded_by_option", verdict.reason), ""
        else:
            rejections.append(verdict.reason)
    backend = supports[request.engine].selection.backend or device.backend
    best_first = sorted(missing, key=lambda engine: -missing[engine])
    steps = {engine.title: engine.finder.install_advice(backend) for engine in best_first}
    advice = " ".join(f"For {e}: {s}." if len(steps) > 1 else f"{s}." for e, s in steps.items())
    if rejections:
        return Message("unsupported_device", rejections[0]), advice
    verb = "is" if len(steps) == 1 else "are"
    reason = f"{' and '.join(steps)} {verb} not set up for {describe_backend(backend)}"
    return Message("engine_not_installed", reason), advice

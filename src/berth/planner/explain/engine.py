"""Says why a model has its engine, and what it loses there that another engine would give it."""

from collections.abc import Iterator
from dataclasses import replace

from berth.engines.base import EngineAdapter, EnginePriority, Supported, Unsupported
from berth.hardware.inventory import Device
from berth.planner.candidates import ModelCandidates
from berth.planner.explain.other_engines import reaches
from berth.planner.explain.unusable import suggest_missing_engines
from berth.planner.memory_pool import ReplicaPlacement, usable_cpu
from berth.planner.plan import Message, describe_backend


def explain_engine(model: ModelCandidates, replica: ReplicaPlacement) -> Iterator[Message]:
    """An engine of last resort is explained by what is wrong with the engine before it."""
    verdict, device = _ask_own_engine(model, replica), _get_device(model, replica)
    why = verdict.reason
    if verdict.priority == EnginePriority.LAST_RESORT and not model.config.engine:
        why = next(_list_objections(model, device), why)
    engine = model.engine.describe_install(replica.backend.install)
    backend = describe_backend(replica.backend.backend)
    where = f"the CPU with {engine}" if replica.on_cpu else f"{engine} with the {backend} backend"
    yield Message("engine", f"The model runs on {where}, because {why}.")
    if verdict.priority != EnginePriority.LIMITED:  # Otherwise the warning says what to install.
        install = replica.backend.install
        yield from suggest_missing_engines(model.request, model.machine, device, install)


def warn_of_drawback(model: ModelCandidates, replica: ReplicaPlacement) -> Iterator[Message]:
    """Yields a warning if the chosen engine has a drawback, with the way to another engine."""
    verdict, device = _ask_own_engine(model, replica), _get_device(model, replica)
    if not isinstance(verdict, Supported) or not verdict.drawback:
        return
    if verdict.priority == EnginePriority.INCOMPLETE:  # The plan has the engine's own advice.
        return
    text = f"Model {model.name!r} is limited, because {verdict.drawback}."
    config = replace(model.request.given_config, engine=None, executor=None)
    for engine in _list_other_engines(model):
        if isinstance(engine.supports(model.request.checkpoint, config, device), Supported):
            is_installed = reaches(engine, model.machine, device)
            advice = engine.finder.install_advice(device.backend)
            step = f"Use --engine {engine.name}" if is_installed else advice
            text += f" {engine.title} has no such limit. {step}."
            break
    yield Message("engine_drawback", text)


def _ask_own_engine(model: ModelCandidates, replica: ReplicaPlacement) -> Supported | Unsupported:
    checkpoint, device = model.request.checkpoint, _get_device(model, replica)
    return model.engine.supports(checkpoint, model.config, device, replica.backend.install)


def _list_objections(model: ModelCandidates, device: Device) -> Iterator[str]:
    """Yields a clause for each other installed engine that reads the format and lost the model."""
    request = model.request
    for engine in _list_other_engines(model):
        for install in model.machine.installs:
            if install.engine == engine.name and install.backends_for(device):
                verdict = engine.supports(request.checkpoint, request.given_config, device, install)
                if isinstance(verdict, Unsupported):
                    yield f"{engine.title} cannot run it: {verdict.reason}"
                elif verdict.drawback:
                    yield verdict.drawback


def _list_other_engines(model: ModelCandidates) -> list[EngineAdapter]:
    others = (engine for engine in model.machine.adapters.values() if engine is not model.engine)
    return [engine for engine in others if model.shape.format in engine.capabilities.formats]


def _get_device(model: ModelCandidates, replica: ReplicaPlacement) -> Device:
    """The device that the engines were asked about, which on a CPU is never just a NUMA node."""
    return usable_cpu(model.machine.inventory.cpu) if replica.on_cpu else replica.devices[0]

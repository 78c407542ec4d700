"""Completes a model's plan: checks it against the chosen installs, and writes the commands."""

from collections.abc import Iterator
from dataclasses import replace

from berth.controller.prepare_settings import ResolvedModel, check_flags
from berth.engines.registry import ADAPTERS
from berth.errors import InputError
from berth.planner.messages import Message
from berth.planner.plan import ModelPlan
from berth.protocol.speech import invalid_speech_defaults_reason


def add_commands(model: ResolvedModel, plan: ModelPlan) -> tuple[ModelPlan, list[str]]:
    """Returns the plan with its commands and the origins of its settings, and any warnings."""
    engine, served = ADAPTERS[plan.engine], model.served
    for install in dict.fromkeys(replica.install for replica in plan.replicas):
        check_flags(model, engine, install)
    if served.checkpoint.shape.is_speech:
        problem = invalid_speech_defaults_reason(served.sampling)
    else:
        problem = engine.translator().unsupported_reason(served.sampling)
    if problem:
        message = f"The sampling defaults of model {plan.name!r} cannot be used: {problem}"
        raise InputError(message, code="invalid_sampling_defaults")

    environ = model.context.environ if model.context.is_local else {}
    launches = [engine.build_command(served, replica, environ) for replica in plan.replicas]
    replicas = tuple(
        replace(replica, command=tuple(launch.command), env=launch.env)
        for replica, launch in zip(plan.replicas, launches, strict=True)
    )
    notes = dict.fromkeys(Message("command", note) for launch in launches for note in launch.notes)
    size = f"The model's size was read from {served.checkpoint.shape_source}."
    reasons = (*plan.reasons, *notes, Message("model_size", size))
    plan = replace(plan, replicas=replicas, reasons=reasons, origins=model.origins)
    warnings = [warning for launch in launches for warning in launch.warnings]
    return plan, [*warnings, *model.warnings, *_list_warnings(model, plan)]


def find_install_problem(plan: ModelPlan) -> str | None:
    """Why an install cannot start the replicas that were planned for it, if one cannot."""
    problems = (ADAPTERS[plan.engine].install_problem(r.install, r) for r in plan.replicas)
    return next(filter(None, problems), None)


def _list_warnings(model: ResolvedModel, plan: ModelPlan) -> Iterator[Message]:
    checkpoint = model.served.checkpoint
    if problem := find_install_problem(plan):
        yield Message("incomplete_install", problem)
    yield from (Message("checkpoint", f"{plan.name}: {text}") for text in checkpoint.warnings)
    backends = sorted({replica.backend for replica in plan.replicas})
    if (preferred := model.request.config.preferred_backend) not in (None, *backends):
        origin = next(each.origin for each in model.origins if each.setting == "preferred_backend")
        yield Message(
            "other_backend",
            f"{origin} names the backend {preferred}, but model {plan.name!r} runs on "
            f"{' and '.join(backends)}.",
        )
    if checkpoint.repository and checkpoint.repository.offline_reason:
        text = f"Using the cached copy of {checkpoint.repository.name} without asking the hub."
        yield Message("offline", text)

"""Reads the models and the machine, plans, and writes each replica's command."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from berth.checkpoints.source import locate
from berth.engines import ADAPTERS
from berth.engines.adapter import Served
from berth.engines.builds import parse_version
from berth.engines.builtin import builtin_objection
from berth.errors import InputError
from berth.placement.document import plan_json
from berth.placement.explanation import explain
from berth.placement.machine import described_machine, this_machine
from berth.planner.inputs import ModelRequest
from berth.planner.plan import ModelPlan, Plan
from berth.planner.planning import make_plan
from berth.settings.runtime import Runtime


@dataclass(frozen=True)
class Order:
    models: Sequence[str]
    names: Sequence[str]
    runtime: Runtime
    hardware: str | None = None
    engine_version: str | None = None


@dataclass(frozen=True)
class Placement(Plan):
    """A plan, with the files that it is for. `str()` gives its explanation."""

    served: tuple[Served, ...]  # for each of `models`

    def __str__(self) -> str:
        return explain(self)

    def to_json(self) -> dict[str, Any]:
        return plan_json(self)

    def complete(self, *, remote: bool) -> None:
        """Checks the models that are on this machine, or downloads those that are not."""
        for model, served in zip(self.models, self.served, strict=True):
            if bool(served.source.repository) == remote:
                ADAPTERS[model.engine].complete(served.source)


def place(order: Order) -> Placement:
    runtime = order.runtime
    given = runtime.engine_args.text("-mm", "--mmproj")
    projector = Path(given).absolute() if given else None
    served = [
        Served(names, locate(model, projector))
        for model, names in zip(order.models, _names(order), strict=True)
    ]
    if order.hardware is not None:
        inventory, builds = described_machine(order.hardware, order.engine_version)
    else:
        has_safetensors = any(each.source.shape.format == "safetensors" for each in served)
        with_vllm = has_safetensors and runtime.engine in (None, "vllm")
        inventory, builds = this_machine(runtime.engine_paths, runtime.engine, with_vllm=with_vllm)
        if order.engine_version is not None:
            version = parse_version(order.engine_version)
            builds = [replace(b, version=version) if b.engine == "vllm" else b for b in builds]

    requests = [
        ModelRequest(each.names[0], each.source.shape, runtime, builtin_objection(each.source))
        for each in served
    ]
    plan = make_plan(requests, inventory, builds)
    models = [_with_commands(model, each) for model, each in zip(plan.models, served, strict=True)]
    warnings = [*plan.warnings, *(warning for each in served for warning in _cautions(each))]
    return Placement(inventory, tuple(models), plan.unused, tuple(warnings), tuple(served))


def _names(order: Order) -> list[tuple[str, ...]]:
    models, names = order.models, order.names or order.models
    if not models:
        raise InputError("Name a model.")
    if any(not name.strip() for name in order.names):
        raise InputError("--name is empty. Give a name, or leave the option out.")
    if len(models) == 1:
        return [tuple(dict.fromkeys(names))]
    if len(names) != len(models):
        raise InputError(f"With {len(models)} models, give --name once for each, or not at all.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(
            f"Two models are called {repeated[0]!r}. Give each a --name, or use --replicas."
        )
    return [(name,) for name in names]


def _with_commands(model: ModelPlan, served: Served) -> ModelPlan:
    launches = [ADAPTERS[model.engine].launch(served, replica) for replica in model.replicas]
    replicas = [
        replace(replica, command=tuple(launch.command), env=launch.env)
        for replica, launch in zip(model.replicas, launches, strict=True)
    ]
    notes = dict.fromkeys(note for launch in launches for note in launch.notes)
    reasons = (*model.reasons, *notes, f"Its size is from {served.source.basis}.")
    return replace(model, replicas=tuple(replicas), reasons=reasons)


def _cautions(served: Served) -> list[str]:
    repository = served.source.repository
    cautions = [f"{served.names[0]}: {warning}" for warning in served.source.warnings]
    if repository and repository.unreachable:
        cautions.append(
            f"Using the cached copy of {repository.name} without asking the hub for a newer one."
        )
    return cautions

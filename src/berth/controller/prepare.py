"""Turns a `ServeConfig` into a plan whose replicas have commands. It downloads no weights.

`prepare_local` shows the steps in order. The incremental planner and Ray run the same steps, with
their own machines and their own call to the planner.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from berth.checkpoints.checkpoint import Checkpoint
from berth.checkpoints.store import ModelStore
from berth.config.flags import Flags
from berth.config.recipes import Recipe
from berth.config.serve_config import ServeConfig
from berth.controller import prepare_settings
from berth.controller.prepare_commands import add_commands, find_install_problem
from berth.controller.prepare_settings import EngineContext, ResolvedModel, preview_config
from berth.engines import discovery
from berth.engines.base import EngineInstall, ServedModelConfig
from berth.engines.registry import ADAPTERS
from berth.errors import InputError
from berth.hardware.hardware_file import load_hardware
from berth.planner.engine_choice import choose_engine
from berth.planner.explain.plan_json import plan_to_json
from berth.planner.explain.plan_text import format_plan
from berth.planner.inputs import Machine, ModelRequest
from berth.planner.messages import Message
from berth.planner.on_demand import plan_with_swapping
from berth.planner.plan import Plan


@dataclass(frozen=True)
class PreparedPlan(Plan):
    """A plan that is ready to launch. `berth.plan()` returns one, and `str()` explains it."""

    served: tuple[ServedModelConfig, ...]  # one for each of `models`
    builds: tuple[EngineInstall, ...]  # the engine installs that were considered

    def __str__(self) -> str:
        return format_plan(self)

    @property
    def has_speech(self) -> bool:
        return any(served.checkpoint.shape.is_speech for served in self.served)

    def to_json(self) -> dict[str, Any]:
        return plan_to_json(self)

    def complete(self, *, remote: bool) -> None:
        """Downloads the hub's models if `remote` is true, and otherwise checks the local ones."""
        _pull_models(self, remote)


def prepare_local(
    config: ServeConfig, hardware: str | None = None, engine_version: str | None = None
) -> PreparedPlan:
    """Plans for this machine, or for the one that `hardware` describes."""
    checkpoints = [resolve_checkpoint(recipe) for recipe in config.recipes]
    if hardware is None:
        machine = discover_machine(config, checkpoints)
        if engine_version is not None:
            installs = discovery.override_version(machine.installs, engine_version)
            machine = replace(machine, installs=installs)
    else:
        inventory, installs = discovery.assume_installs(load_hardware(hardware), engine_version)
        machine = Machine(inventory, installs, ADAPTERS)
    models = configure_models(config, checkpoints, [machine], is_local=hardware is None)
    requests = [_fix_replica_count(model.request) for model in models]
    plan = plan_with_swapping(requests, machine, config.server.max_loaded)
    plan = replace(plan, warnings=(*plan.warnings, *_warn_of_ray_settings(requests)))
    return build_commands(models, plan, machine.installs)


def resolve_checkpoint(recipe: Recipe) -> Checkpoint:
    """Finds a model's files and reads its shape. The operator's --mmproj beats the recipe's."""
    operator_flags = sum((s.flags for s in recipe.config_sources if not s.is_file), Flags())
    projector = operator_flags.text("-mm", "--mmproj")
    projector = str(Path(projector).absolute()) if projector else recipe.projector
    return ModelStore().resolve(recipe.source, projector)


def discover_machine(
    config: ServeConfig, checkpoints: Sequence[Checkpoint], *, skip_missing_paths: bool = False
) -> Machine:
    """Probes this machine's devices, and the engines that could run the models.

    `skip_missing_paths` is for a cluster, where an --engine-path may be meant for another node.
    """
    configs = [preview_config(recipe) for recipe in config.recipes]
    paths = {path: each.engine for each in configs for path in each.engine_paths}
    if skip_missing_paths:
        paths = {path: name for path, name in paths.items() if Path(path).expanduser().exists()}
    models = [(checkpoint, each) for checkpoint in checkpoints for each in configs]
    return Machine(*discovery.discover_machine(paths, config.environ, models), ADAPTERS)


def configure_models(
    config: ServeConfig,
    checkpoints: Sequence[Checkpoint],
    machines: Sequence[Machine],
    *,
    is_local: bool,
) -> list[ResolvedModel]:
    """Chooses each model's engine, and then merges its settings and flags for that engine.

    Engine programs are run, to list their flags, only if the machine `is_local`.
    """
    installs = [install for machine in machines for install in machine.installs]
    context = EngineContext(installs, config.environ, is_local, config.trusts_files)
    models = []
    for recipe, checkpoint in zip(config.recipes, checkpoints, strict=True):
        engine = choose_engine(recipe.names[0], checkpoint, preview_config(recipe), machines)
        models.append(prepare_settings.resolve_settings(recipe, checkpoint, engine, context))
    return models


def build_commands(
    models: Sequence[ResolvedModel], plan: Plan, installs: Sequence[EngineInstall]
) -> PreparedPlan:
    """Gives every replica its command and environment. `models` are in the order of the plan's."""
    model_plans, warnings = [], list(plan.warnings)
    for model, model_plan in zip(models, plan.models, strict=True):
        model_plan, model_warnings = add_commands(model, model_plan)
        model_plans.append(model_plan)
        warnings += model_warnings
    plan = replace(plan, models=tuple(model_plans), warnings=tuple(dict.fromkeys(warnings)))
    served = tuple(model.served for model in models)
    return PreparedPlan(**vars(plan), served=served, builds=tuple(installs))


def check_local_models(plan: PreparedPlan) -> None:
    """Raises InputError if an engine cannot start, or if a local model's files are incomplete."""
    _pull_models(plan, remote=False)


def download_models(plan: PreparedPlan) -> None:
    """Downloads the hub's models that load at the start."""
    _pull_models(plan, remote=True)


def _pull_models(plan: PreparedPlan, remote: bool) -> None:
    for model, served in zip(plan.models, plan.served, strict=True):
        if problem := find_install_problem(model):
            raise InputError(problem, code="incomplete_install")
        if served.checkpoint.is_remote == remote and not (remote and model.on_demand):
            engine_downloads = ADAPTERS[model.engine].capabilities.downloads_weights
            ModelStore().pull(served.checkpoint, engine_downloads=engine_downloads)


def _fix_replica_count(request: ModelRequest) -> ModelRequest:
    """Nothing autoscales on one machine, so a model with replica bounds gets the minimum."""
    if not request.config.max_replicas:
        return request
    return request.with_config(replicas=request.config.min_replicas or 1)


def _warn_of_ray_settings(requests: Sequence[ModelRequest]) -> Iterator[Message]:
    for request in requests:
        config, model = request.config, f"Model {request.name!r}"
        if config.max_replicas not in (None, config.min_replicas):
            text = f"{model} keeps a fixed number of replicas, because autoscaling needs --ray."
            yield Message("autoscaling_needs_ray", text)
        for key in sorted(config.ray_options.runtime_env.keys() - {"env_vars"}):
            text = f"{model} has {key} in its runtime_env, which has no effect without --ray."
            yield Message("runtime_env_needs_ray", text)

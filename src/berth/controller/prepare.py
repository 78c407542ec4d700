"""Reads the models and the machine, plans, and writes each replica's command."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from berth.checkpoints.checkpoint import Checkpoint, locate
from berth.config.flags import Flags
from berth.config.precedence import merge_settings, to_deployment_config
from berth.config.recipes import Recipe
from berth.config.serve_config import ServeConfig
from berth.config.settings import EngineName
from berth.controller.prepare_machine import discover_local_machine, read_described_machine
from berth.controller.prepare_settings import Resolved, check_harmless, check_installed, resolve
from berth.engines import ADAPTERS
from berth.engines.base.adapter import ServedModelConfig
from berth.engines.base.flags import FlagTable, installed_table
from berth.engines.builtin.adapter import builtin_objection
from berth.engines.discovery import parse_version
from berth.engines.installing import NO_KERNELS
from berth.errors import InputError
from berth.hardware.inventory import Inventory
from berth.planner.explain.plan_json import plan_to_json
from berth.planner.explain.plan_text import format_plan
from berth.planner.inputs import EngineInstall, Machine, ModelRequest
from berth.planner.on_demand import plan_with_swapping
from berth.planner.plan import ModelPlan, Plan, SettingOrigin
from berth.protocol.speech import invalid_speech_defaults_reason

Planner = Callable[[Sequence[ModelRequest]], Plan]


@dataclass(frozen=True)
class PreparedPlan(Plan):
    """A plan, with the files that it is for. `str()` gives its explanation."""

    served: tuple[ServedModelConfig, ...]  # for each of `models`
    builds: tuple[EngineInstall, ...] = ()

    def __str__(self) -> str:
        return format_plan(self)

    @property
    def has_speech(self) -> bool:
        return any(served.checkpoint.shape.speech for served in self.served)

    def to_json(self) -> dict[str, Any]:
        return plan_to_json(self)

    def complete(self, *, remote: bool) -> None:
        """Checks the models that are on this machine, or downloads those that load at the start."""
        for model, served in zip(self.models, self.served, strict=True):
            if _lacks_kernels(model):
                raise InputError(NO_KERNELS)
            is_remote = bool(served.checkpoint.downloads or served.checkpoint.repository)
            if is_remote == remote and not (remote and model.on_demand):
                ADAPTERS[model.engine].download(served.checkpoint)


def prepare_local(
    order: ServeConfig, hardware: str | None = None, engine_version: str | None = None
) -> PreparedPlan:
    sources = [resolve_checkpoint(recipe) for recipe in order.recipes]
    if hardware is not None:
        inventory, builds = read_described_machine(hardware, engine_version)
    else:
        inventory, builds = machine_for(order, sources)
        if engine_version is not None:
            version = parse_version(engine_version)
            builds = [replace(b, version=version) if b.engine == "vllm" else b for b in builds]

    def plan(requests: Sequence[ModelRequest]) -> Plan:
        made = plan_with_swapping(
            list(map(_unscaled, requests)), inventory, builds, order.server.max_loaded
        )
        notes = [
            f"{request.name} keeps one number of replicas, as only --ray follows the load."
            for request in requests
            if request.config.max_replicas not in (None, request.config.min_replicas)
        ]
        notes += [
            f"{request.name} has {key} in its runtime_env, which only --ray applies."
            for request in requests
            for key in request.config.ray_options.runtime_env.keys() - {"env_vars"}
        ]
        return replace(made, warnings=(*made.warnings, *notes))

    return place_with(order, sources, builds, plan, is_here=hardware is None)


def _unscaled(request: ModelRequest) -> ModelRequest:
    runtime = request.config
    if not runtime.max_replicas:
        return request
    return replace(request, config=replace(runtime, replicas=runtime.min_replicas or 1))


def place_with(
    order: ServeConfig,
    sources: Sequence[Checkpoint],
    builds: Sequence[EngineInstall],
    planner: Planner,
    *,
    is_here: bool = False,
) -> PreparedPlan:
    models = _configure(order, sources, builds, is_here)
    return build_commands(models, planner([model.request for model in models]), builds)


@dataclass(frozen=True)
class ResolvedModel:
    """The final configuration of one model."""

    request: ModelRequest
    served: ServedModelConfig
    recipe: Recipe
    settings: Resolved
    config: ServeConfig
    is_local: bool


def configure_models(
    config: ServeConfig,
    checkpoints: Sequence[Checkpoint],
    machines: Sequence[Machine],
    *,
    is_local: bool,
) -> list[ResolvedModel]:
    return _configure(config, checkpoints, [i for m in machines for i in m.installs], is_local)


def discover_machine(
    config: ServeConfig, checkpoints: Sequence[Checkpoint], *, skip_missing_paths: bool = False
) -> Machine:
    return Machine(*machine_for(config, checkpoints, lenient=skip_missing_paths), ADAPTERS)


def check_local_models(plan: PreparedPlan) -> None:
    plan.complete(remote=False)


def download_models(plan: PreparedPlan) -> None:
    plan.complete(remote=True)


def _configure(
    order: ServeConfig,
    sources: Sequence[Checkpoint],
    builds: Sequence[EngineInstall],
    is_here: bool,
) -> list[ResolvedModel]:
    table_of = cache(
        lambda b: installed_table(b, order.environ) if is_here else FlagTable(b.engine)
    )

    def resolved(recipe: Recipe, source: Checkpoint) -> Resolved:
        engine: EngineName = "llamacpp" if source.shape.format == "gguf" else "vllm"
        # Spellings seldom differ between builds. The one that is chosen checks the result.
        own = [build for build in builds if build.engine == engine]
        has_flags = any(layer.flags for layer in recipe.config_sources)
        table = table_of(own[0]) if own and has_flags else FlagTable(engine)
        return resolve(recipe.config_sources, engine, table, order.environ, order.trusts_files)

    settled = list(map(resolved, order.recipes, sources))
    requests = [
        ModelRequest(
            recipe.names[0], source.shape, each.runtime, source.builtin_objection, _searches(recipe)
        )
        for recipe, source, each in zip(order.recipes, sources, settled, strict=True)
    ]
    models = []
    for request, recipe, source, each in zip(
        requests, order.recipes, sources, settled, strict=True
    ):
        sampling = {key: setting.value for key, setting in recipe.sampling.items()}
        runtime = each.runtime
        terms = (runtime.splits_reasoning, runtime.pinned, runtime.idle_seconds)
        served = ServedModelConfig(recipe.names, source, sampling, runtime.ray_options, *terms)
        models.append(ResolvedModel(request, served, recipe, each, order, is_here))
    return models


def build_commands(
    resolved: Sequence[ResolvedModel], plan: Plan, builds: Sequence[EngineInstall]
) -> PreparedPlan:
    order, is_here = resolved[0].config, resolved[0].is_local
    table_of = cache(
        lambda b: installed_table(b, order.environ) if is_here else FlagTable(b.engine)
    )
    models, served, warnings = [], [], list(plan.warnings)
    for model, given in zip(plan.models, resolved, strict=True):
        recipe, source, each = given.recipe, given.served.checkpoint, given.settings
        if each.runtime.engine_args:
            for build in dict.fromkeys(
                replica.device_backend.install for replica in model.replicas
            ):
                check_installed(each.runtime.engine_args, table_of(build), build.program)
                if not order.trusts_files and model.engine != "builtin":
                    check_harmless(each.runtime.engine_args.items, model.engine, table_of(build))
        served.append(given.served)
        model, overrides = _with_commands(model, served[-1], order.environ if is_here else {})
        models.append(replace(model, origins=_origins(recipe, each)))
        warnings += [*overrides, *_cautions(model, recipe, source, each)]
    told = tuple(dict.fromkeys(warnings))
    return PreparedPlan(
        plan.inventory, tuple(models), plan.unused, told, tuple(served), tuple(builds)
    )


def _lacks_kernels(model: ModelPlan) -> bool:
    return any(
        not replica.device_backend.install.has_kernels
        and replica.flags.text("--executor") != "torch"
        for replica in model.replicas
    )


def _searches(recipe: Recipe) -> bool:
    width = recipe.sampling.get("num_beams")
    return bool(width and (width.value or 1) > 1)


def resolve_checkpoint(recipe: Recipe) -> Checkpoint:
    typed = [
        flag for layer in recipe.config_sources if not layer.is_file for flag in layer.flags.items
    ]
    given = Flags(tuple(typed)).text("-mm", "--mmproj")
    source = locate(recipe.source, str(Path(given).absolute()) if given else recipe.projector)
    return replace(source, builtin_objection=builtin_objection(source))


def machine_for(
    order: ServeConfig, sources: Sequence[Checkpoint], *, lenient: bool = False
) -> tuple[Inventory, list[EngineInstall]]:
    """If `lenient`, as on a cluster, an engine's path may be for another machine."""
    runtimes = [
        to_deployment_config(merge_settings(recipe.config_sources)[0], Flags())
        for recipe in order.recipes
    ]
    paths = {path: runtime.engine for runtime in runtimes for path in runtime.engine_paths}
    if lenient:
        paths = {path: kind for path, kind in paths.items() if Path(path).expanduser().exists()}
    with_vllm = any(runtime.engine in (None, "vllm") for runtime in runtimes) and any(
        source.shape.format == "safetensors" and not source.shape.speech for source in sources
    )
    return discover_local_machine(paths, order.environ, with_vllm=with_vllm)


def _with_commands(
    model: ModelPlan, served: ServedModelConfig, environ: Mapping[str, str]
) -> tuple[ModelPlan, list[str]]:
    adapter = ADAPTERS[model.engine]
    objection = (
        invalid_speech_defaults_reason
        if served.checkpoint.shape.speech
        else adapter.dialect.unsupported_reason
    )
    if problem := objection(served.sampling):
        raise InputError(f"The sampling defaults of {model.name} cannot be used: {problem}")
    launches = [adapter.build_command(served, replica, environ) for replica in model.replicas]
    replicas = [
        replace(replica, command=tuple(launch.command), env=launch.env)
        for replica, launch in zip(model.replicas, launches, strict=True)
    ]
    notes = dict.fromkeys(note for launch in launches for note in launch.notes)
    reasons = (*model.reasons, *notes, f"Its size is from {served.checkpoint.shape_source}.")
    warnings = [warning for launch in launches for warning in launch.warnings]
    return replace(model, replicas=tuple(replicas), reasons=reasons), warnings


def _origins(recipe: Recipe, resolved: Resolved) -> tuple[SettingOrigin, ...]:
    def shown(key: str, value: object) -> str:
        if key == "context" and value == 0:
            return "the model's own"
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, tuple):
            return ",".join(value)
        return "auto" if value is None else str(value)

    settings = {**resolved.origins, **recipe.sampling}
    return tuple(SettingOrigin(key, shown(key, s.value), s.origin) for key, s in settings.items())


def _cautions(
    model: ModelPlan, recipe: Recipe, source: Checkpoint, resolved: Resolved
) -> list[str]:
    cautions = [*recipe.warnings, *resolved.warnings, *[NO_KERNELS] * _lacks_kernels(model)]
    cautions += [f"{model.name}: {warning}" for warning in source.warnings]
    foreign = [
        f for layer in recipe.config_sources for f in layer.flags.items if f.engine == "vllm"
    ]
    if foreign and model.engine == "llamacpp" and resolved.runtime.ray_options.is_from_ray:
        names = ", ".join(flag.name for flag in foreign)
        cautions.append(f"{foreign[0].origin}: llama.cpp runs it, so these do not apply: {names}.")
    backends = {replica.device_backend.backend for replica in model.replicas}
    if (wish := resolved.origins.get("preferred_backend")) and wish.value not in (None, *backends):
        cautions.append(
            f"{wish.origin} names the back end {wish.value}, and {model.name} runs on "
            f"{' and '.join(sorted(backends))}."
        )
    if source.repository and source.repository.offline_reason:
        cautions.append(
            f"Using the cached copy of {source.repository.name} without asking the hub."
        )
    return cautions

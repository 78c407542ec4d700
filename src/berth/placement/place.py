"""Reads the models and the machine, plans, and writes each replica's command."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from berth.api.speech import speech_objection
from berth.checkpoints.source import Source, locate
from berth.engines import ADAPTERS
from berth.engines.adapter import Served
from berth.engines.builds import parse_version
from berth.engines.builtin import builtin_objection
from berth.engines.flags.table import FlagTable, installed_table
from berth.errors import InputError
from berth.hardware.inventory import Inventory
from berth.placement.document import plan_json
from berth.placement.explanation import explain
from berth.placement.machine import described_machine, this_machine
from berth.placement.resolving import Resolved, check_harmless, check_installed, resolve
from berth.planner.inputs import Build, ModelRequest
from berth.planner.installing import NO_KERNELS
from berth.planner.plan import ModelPlan, Origin, Plan
from berth.planner.turns import plan_in_turns
from berth.settings.flags import Flags
from berth.settings.layers import overlay, to_runtime
from berth.settings.order import Order
from berth.settings.recipes import Recipe
from berth.settings.runtime import Engine

Planner = Callable[[Sequence[ModelRequest]], Plan]


@dataclass(frozen=True)
class Placement(Plan):
    """A plan, with the files that it is for. `str()` gives its explanation."""

    served: tuple[Served, ...]  # for each of `models`
    builds: tuple[Build, ...] = ()

    def __str__(self) -> str:
        return explain(self)

    @property
    def has_speech(self) -> bool:
        return any(served.source.shape.speech for served in self.served)

    def to_json(self) -> dict[str, Any]:
        return plan_json(self)

    def complete(self, *, remote: bool) -> None:
        """Checks the models that are on this machine, or downloads those that load at the start."""
        for model, served in zip(self.models, self.served, strict=True):
            if _lacks_kernels(model):
                raise InputError(NO_KERNELS)
            is_remote = bool(served.source.downloads or served.source.repository)
            if is_remote == remote and not (remote and model.on_demand):
                ADAPTERS[model.engine].complete(served.source)


def place(
    order: Order, hardware: str | None = None, engine_version: str | None = None
) -> Placement:
    sources = [locate_recipe(recipe) for recipe in order.recipes]
    if hardware is not None:
        inventory, builds = described_machine(hardware, engine_version)
    else:
        inventory, builds = machine_for(order, sources)
        if engine_version is not None:
            version = parse_version(engine_version)
            builds = [replace(b, version=version) if b.engine == "vllm" else b for b in builds]

    def plan(requests: Sequence[ModelRequest]) -> Plan:
        made = plan_in_turns(
            list(map(_unscaled, requests)), inventory, builds, order.service.max_loaded
        )
        notes = [
            f"{request.name} keeps one number of replicas, as only --ray follows the load."
            for request in requests
            if request.runtime.max_replicas not in (None, request.runtime.min_replicas)
        ]
        notes += [
            f"{request.name} has {key} in its runtime_env, which only --ray applies."
            for request in requests
            for key in request.runtime.hosting.runtime_env.keys() - {"env_vars"}
        ]
        return replace(made, warnings=(*made.warnings, *notes))

    return place_with(order, sources, builds, plan, is_here=hardware is None)


def _unscaled(request: ModelRequest) -> ModelRequest:
    runtime = request.runtime
    if not runtime.max_replicas:
        return request
    return replace(request, runtime=replace(runtime, replicas=runtime.min_replicas or 1))


def place_with(
    order: Order,
    sources: Sequence[Source],
    builds: Sequence[Build],
    planner: Planner,
    *,
    is_here: bool = False,
) -> Placement:
    """Unless the builds are here, neither they nor this process's variables are consulted."""
    table_of = cache(
        lambda b: installed_table(b, order.environ) if is_here else FlagTable(b.engine)
    )

    def resolved(recipe: Recipe, source: Source) -> Resolved:
        engine: Engine = "llamacpp" if source.shape.format == "gguf" else "vllm"
        # Spellings seldom differ between builds. The one that is chosen checks the result.
        own = [build for build in builds if build.engine == engine]
        has_flags = any(layer.flags for layer in recipe.layers)
        table = table_of(own[0]) if own and has_flags else FlagTable(engine)
        return resolve(recipe.layers, engine, table, order.environ, order.trusts_files)

    settled = list(map(resolved, order.recipes, sources))
    requests = [
        ModelRequest(
            recipe.names[0], source.shape, each.runtime, source.builtin_objection, _searches(recipe)
        )
        for recipe, source, each in zip(order.recipes, sources, settled, strict=True)
    ]
    plan = planner(requests)

    models, served, warnings = [], [], list(plan.warnings)
    for model, recipe, source, each in zip(
        plan.models, order.recipes, sources, settled, strict=True
    ):
        if each.runtime.engine_args:
            for build in dict.fromkeys(replica.route.build for replica in model.replicas):
                check_installed(each.runtime.engine_args, table_of(build), build.program)
                if not order.trusts_files and model.engine != "builtin":
                    check_harmless(each.runtime.engine_args.items, model.engine, table_of(build))
        sampling = {key: setting.value for key, setting in recipe.sampling.items()}
        runtime = each.runtime
        terms = (runtime.splits_reasoning, runtime.pinned, runtime.idle_seconds)
        served.append(Served(recipe.names, source, sampling, runtime.hosting, *terms))
        model, overrides = _with_commands(model, served[-1], order.environ if is_here else {})
        models.append(replace(model, origins=_origins(recipe, each)))
        warnings += [*overrides, *_cautions(model, recipe, source, each)]
    told = tuple(dict.fromkeys(warnings))
    return Placement(plan.inventory, tuple(models), plan.unused, told, tuple(served), tuple(builds))


def _lacks_kernels(model: ModelPlan) -> bool:
    return any(
        not replica.route.build.has_kernels and replica.flags.text("--executor") != "torch"
        for replica in model.replicas
    )


def _searches(recipe: Recipe) -> bool:
    width = recipe.sampling.get("num_beams")
    return bool(width and (width.value or 1) > 1)


def locate_recipe(recipe: Recipe) -> Source:
    typed = [flag for layer in recipe.layers if not layer.is_file for flag in layer.flags.items]
    given = Flags(tuple(typed)).text("-mm", "--mmproj")
    source = locate(recipe.source, str(Path(given).absolute()) if given else recipe.projector)
    return replace(source, builtin_objection=builtin_objection(source))


def machine_for(
    order: Order, sources: Sequence[Source], *, lenient: bool = False
) -> tuple[Inventory, list[Build]]:
    """If `lenient`, as on a cluster, an engine's path may be for another machine."""
    runtimes = [to_runtime(overlay(recipe.layers)[0], Flags()) for recipe in order.recipes]
    paths = {path: runtime.engine for runtime in runtimes for path in runtime.engine_paths}
    if lenient:
        paths = {path: kind for path, kind in paths.items() if Path(path).expanduser().exists()}
    with_vllm = any(runtime.engine in (None, "vllm") for runtime in runtimes) and any(
        source.shape.format == "safetensors" and not source.shape.speech for source in sources
    )
    return this_machine(paths, order.environ, with_vllm=with_vllm)


def _with_commands(
    model: ModelPlan, served: Served, environ: Mapping[str, str]
) -> tuple[ModelPlan, list[str]]:
    adapter = ADAPTERS[model.engine]
    objection = speech_objection if served.source.shape.speech else adapter.dialect.objection
    if problem := objection(served.sampling):
        raise InputError(f"The sampling defaults of {model.name} cannot be used: {problem}")
    launches = [adapter.launch(served, replica, environ) for replica in model.replicas]
    replicas = [
        replace(replica, command=tuple(launch.command), env=launch.env)
        for replica, launch in zip(model.replicas, launches, strict=True)
    ]
    notes = dict.fromkeys(note for launch in launches for note in launch.notes)
    reasons = (*model.reasons, *notes, f"Its size is from {served.source.basis}.")
    warnings = [warning for launch in launches for warning in launch.warnings]
    return replace(model, replicas=tuple(replicas), reasons=reasons), warnings


def _origins(recipe: Recipe, resolved: Resolved) -> tuple[Origin, ...]:
    def shown(key: str, value: object) -> str:
        if key == "context" and value == 0:
            return "the model's own"
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, tuple):
            return ",".join(value)
        return "auto" if value is None else str(value)

    settings = {**resolved.origins, **recipe.sampling}
    return tuple(Origin(key, shown(key, s.value), s.origin) for key, s in settings.items())


def _cautions(model: ModelPlan, recipe: Recipe, source: Source, resolved: Resolved) -> list[str]:
    cautions = [*recipe.warnings, *resolved.warnings, *[NO_KERNELS] * _lacks_kernels(model)]
    cautions += [f"{model.name}: {warning}" for warning in source.warnings]
    foreign = [f for layer in recipe.layers for f in layer.flags.items if f.engine == "vllm"]
    if foreign and model.engine == "llamacpp" and resolved.runtime.hosting.is_from_ray:
        names = ", ".join(flag.name for flag in foreign)
        cautions.append(f"{foreign[0].origin}: llama.cpp runs it, so these do not apply: {names}.")
    backends = {replica.route.backend for replica in model.replicas}
    if (wish := resolved.origins.get("preferred_backend")) and wish.value not in (None, *backends):
        cautions.append(
            f"{wish.origin} names the back end {wish.value}, and {model.name} runs on "
            f"{' and '.join(sorted(backends))}."
        )
    if source.repository and source.repository.unreachable:
        cautions.append(
            f"Using the cached copy of {source.repository.name} without asking the hub."
        )
    return cautions

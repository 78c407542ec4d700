"""Turns a `ServeConfig` into a plan whose replicas have commands. Planning downloads no weights.

`prepare_local` shows the steps in order. The incremental planner and Ray run the same steps, with
their own machines and their own call to the planner.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from berth.checkpoints.checkpoint import Checkpoint
from berth.checkpoints.drafts import check_draft
from berth.checkpoints.store import ModelStore
from berth.config.flags import Flags
from berth.config.recipes import Recipe
from berth.config.serve_config import ServeConfig
from berth.controller import prepare_settings
from berth.controller.model_notes import describe_chat, explain_remote_code
from berth.controller.prepare_settings import EngineContext, ResolvedModel, resolve_settings
from berth.controller.presets import apply_preset
from berth.engines import discovery
from berth.engines.base import EngineInstall, ServedModelConfig
from berth.engines.base.templates import inspect_template
from berth.engines.registry import ADAPTERS
from berth.errors import InputError
from berth.hardware.hardware_file import load_hardware
from berth.planner.engine_choice import choose_engine, list_usable_engines
from berth.planner.explain.plan_json import plan_to_json
from berth.planner.explain.plan_text import format_plan
from berth.planner.inputs import Machine, ModelRequest
from berth.planner.on_demand import plan_with_swapping
from berth.planner.plan import Message, ModelPlan, Plan
from berth.protocol.speech import invalid_speech_defaults_reason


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
        for model, served in zip(self.models, self.served, strict=True):
            if problem := _find_install_problem(model):
                raise InputError(problem, code="incomplete_install")
            is_remote = any(each.is_remote for each in served.checkpoint.with_draft)
            if is_remote == remote and not (remote and model.on_demand):
                engine_downloads = ADAPTERS[model.engine].capabilities.downloads_weights
                ModelStore().pull(served.checkpoint, engine_downloads=engine_downloads)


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
    """Finds the files of a model and of its draft model, and reads their shapes."""
    checkpoint, config = _resolve_source(recipe), prepare_settings.preview_config(recipe)
    if not config.draft or config.speculation == "off":
        return checkpoint
    try:
        draft = ModelStore().resolve(config.draft)
    except InputError as error:
        raise InputError(f"The draft model cannot be opened. {error}", code=error.code) from error
    check_draft(checkpoint, draft)
    return replace(checkpoint, draft=draft)


def _resolve_source(recipe: Recipe) -> Checkpoint:
    """--mmproj overrides the recipe's projector."""
    operator_flags = sum((s.flags for s in recipe.config_sources if not s.is_file), Flags())
    projector = operator_flags.text("-mm", "--mmproj")
    projector = str(Path(projector).absolute()) if projector else None
    store, is_on_ray = ModelStore(), any("ray" in s.settings for s in recipe.config_sources)
    # Other nodes lack this machine's copy, but they can download the source.
    stored = store.find(recipe.stored_name) if recipe.stored_name and not is_on_ray else None
    if stored and not stored.problem:
        return store.open(stored, projector)
    return store.resolve(recipe.source, projector or recipe.projector)


def discover_machine(
    config: ServeConfig, checkpoints: Sequence[Checkpoint], *, skip_missing_paths: bool = False
) -> Machine:
    """Probes this machine's devices, and the engines that could run the models.

    `skip_missing_paths` is for a cluster, where an --engine-path may be meant for another node.
    """
    configs = [prepare_settings.preview_config(recipe) for recipe in config.recipes]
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
    # The choice depends on which flags survive merging, so each engine's are merged in a dry run.
    # It runs no engine program, and leaves the check for unsafe flags to the chosen engine.
    dry_run = EngineContext([], config.environ, is_local=False, trusts_files=True)
    models = []
    for recipe, checkpoint in zip(config.recipes, checkpoints, strict=True):
        recipe = apply_preset(recipe, checkpoint)
        preview = prepare_settings.preview_config(recipe)
        engines = list_usable_engines(recipe.names[0], checkpoint, preview, machines[0])
        requests = [resolve_settings(recipe, checkpoint, each, dry_run).request for each in engines]
        engine = choose_engine(requests, machines)
        models.append(resolve_settings(recipe, checkpoint, engine, context))
    return models


def build_commands(
    models: Sequence[ResolvedModel], plan: Plan, installs: Sequence[EngineInstall]
) -> PreparedPlan:
    """Gives every replica its command and environment. `models` are in the order of the plan's."""
    model_plans, warnings = [], list(plan.warnings)
    models = list(map(_add_template, models, plan.models))
    for model, model_plan in zip(models, plan.models, strict=True):
        model_plan, model_warnings = _add_commands(model, model_plan)
        model_plans.append(model_plan)
        warnings += model_warnings
    plan = replace(plan, models=tuple(model_plans), warnings=tuple(dict.fromkeys(warnings)))
    served = tuple(model.served for model in models)
    return PreparedPlan(**vars(plan), served=served, builds=tuple(installs))


def check_local_models(plan: PreparedPlan) -> None:
    """Raises InputError if an engine cannot start, or if a local model's files are incomplete."""
    plan.complete(remote=False)


def download_models(plan: PreparedPlan) -> None:
    """Downloads the hub's models that load at the start."""
    plan.complete(remote=True)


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


def _add_template(model: ResolvedModel, plan: ModelPlan) -> ResolvedModel:
    """Probes the chat template, on which an engine's flags depend."""
    template = inspect_template(model.served.checkpoint.chat_templates, plan.replicas[0].flags)
    return replace(model, served=replace(model.served, template=template))


def _add_commands(model: ResolvedModel, plan: ModelPlan) -> tuple[ModelPlan, list[str]]:
    """Returns the plan with its commands and the origins of its settings, and any warnings."""
    engine, served = ADAPTERS[plan.engine], model.served
    for install in dict.fromkeys(replica.install for replica in plan.replicas):
        prepare_settings.check_flags(model, engine, install)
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
    code_notes, code_warnings = explain_remote_code(served, plan)
    preset_notes = (Message("preset", note) for note in served.checkpoint.preset.notes)
    reasons = (*plan.reasons, *preset_notes, *notes, *code_notes, Message("model_size", size))
    chat = describe_chat(served, plan)
    plan = replace(plan, replicas=replicas, reasons=reasons, origins=model.origins, chat=chat)
    warnings = [warning for launch in launches for warning in launch.warnings]
    return plan, [*warnings, *code_warnings, *model.warnings, *_list_warnings(model, plan)]


def _find_install_problem(plan: ModelPlan) -> str | None:
    """Why an install cannot start the replicas that were planned for it, if one cannot."""
    problems = (ADAPTERS[plan.engine].install_problem(r.install, r) for r in plan.replicas)
    return next(filter(None, problems), None)


def _warn_of_draft(name: str, checkpoint: Checkpoint, request: ModelRequest) -> Iterator[Message]:
    config, draft = request.config, checkpoint.draft
    if config.draft and config.speculation == "off":
        text = f"Model {name!r} does not use its draft model, because --speculation is off."
        yield Message("draft_unused", text)
    elif config.draft_precision and not config.draft:
        text = f"--draft-precision has no effect, because model {name!r} has no --draft."
        yield Message("draft_unused", text)
    elif draft and draft.shape.num_params > checkpoint.shape.num_params:
        yield Message(
            "draft_too_large",
            f"The draft model {draft.name} has more parameters than model {name!r}, so it is "
            "unlikely to save time. Serve the larger model, and give --draft the smaller one.",
        )


def _list_warnings(model: ResolvedModel, plan: ModelPlan) -> Iterator[Message]:
    checkpoint = model.served.checkpoint
    if problem := _find_install_problem(plan):
        yield Message("incomplete_install", problem)
    yield from (Message("checkpoint", f"{plan.name}: {text}") for text in checkpoint.warnings)
    yield from _warn_of_draft(plan.name, checkpoint, model.request)
    if checkpoint.preset.refuses_chat and not plan.chat:
        yield Message(
            "no_chat_template",
            f"The file of model {plan.name!r} has no Jinja chat template, so chats are refused and "
            "prompts are sent as they are. To chat, serve a GGUF that has a template, or add "
            "--engine-args '--chat-template-file FILE' to run this one on llama.cpp.",
        )
    backends = sorted({replica.backend for replica in plan.replicas})
    if (preferred := model.request.config.preferred_backend) not in (None, *backends):
        origin = next(each.origin for each in model.origins if each.setting == "preferred_backend")
        yield Message(
            "other_backend",
            f"{origin} names the backend {preferred}, but model {plan.name!r} runs on "
            f"{' and '.join(backends)}.",
        )
    repository = checkpoint.repository
    if repository and repository.offline_reason and not repository.is_offline_by_choice:
        text = f"Using the cached copy of {repository.name} without asking the hub."
        yield Message("offline", text)

"""Merges a model's settings and engine flags, from every source, into its final configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from berth.checkpoints.checkpoint import Checkpoint
from berth.config import precedence
from berth.config.flags import Flag, Flags
from berth.config.options import MODEL_OPTIONS
from berth.config.precedence import ConfigSource, Priority, Setting, merge_settings
from berth.config.recipes import Recipe
from berth.config.settings import DeploymentConfig
from berth.engines.base import EngineAdapter, EngineInstall, FlagTable, ServedModelConfig
from berth.errors import InputError
from berth.planner.inputs import ModelRequest
from berth.planner.plan import Message, SettingOrigin
from berth.utils.text import shell_quote

_SHOWN_SETTINGS = {option.key for option in MODEL_OPTIONS} | {"preferred_backend"}


@dataclass(frozen=True)
class EngineContext:
    """Where a set of models' engines will run, and how far their files are trusted."""

    installs: Sequence[EngineInstall]
    environ: Mapping[str, str]
    is_local: bool  # if not, no engine program can be run here
    trusts_files: bool
    _flag_tables: dict[object, FlagTable] = field(default_factory=dict)

    def flag_table(self, engine: EngineAdapter, install: EngineInstall | None) -> FlagTable:
        """Lists an install's flags, once. Without an install, it lists the well-known flags."""
        if (engine, install) not in self._flag_tables:
            table = engine.flag_table(install if self.is_local else None, self.environ)
            self._flag_tables[engine, install] = table
        return self._flag_tables[engine, install]


@dataclass(frozen=True)
class ResolvedModel:
    """The final configuration of one model."""

    request: ModelRequest  # what the planner needs
    served: ServedModelConfig  # what the engine's command and the gateway need
    origins: tuple[SettingOrigin, ...]
    warnings: tuple[str, ...]
    context: EngineContext


def preview_config(recipe: Recipe) -> DeploymentConfig:
    """Merges a model's settings before its engine is known, and so without any engine flags."""
    return _make_config(recipe, merge_settings(recipe.config_sources)[0], Flags())


def resolve_settings(
    recipe: Recipe, checkpoint: Checkpoint, engine: EngineAdapter, context: EngineContext
) -> ResolvedModel:
    """Merges a model's settings and flags for its engine, and records the origin of each."""
    # Any install will do, as spellings seldom differ. Reading its flags can take seconds.
    has_flags = any(source.flags for source in recipe.config_sources)
    install = next((i for i in context.installs if has_flags and i.engine == engine.name), None)
    table = engine.borrowed_flag_table(checkpoint) or context.flag_table(engine, install)

    sources, dropped = _select_flags(recipe, table)
    sources.insert(0, table.inherited_source(context.environ))
    if not context.trusts_files:
        # A flag that this install lacks is left for `check_flags`, which gives a better error.
        known = [f for s in sources for f in s.flags.items if not table.unsupported_reason(f)]
        _check_safe(known, table)
    sources, flag_warnings = table.reconcile(sources)
    settings, setting_warnings = merge_settings(sources)
    flags = table.merge([source.flags for source in sources])

    config = _make_config(recipe, settings, flags)
    served = ServedModelConfig(
        names=recipe.names,
        checkpoint=checkpoint,
        sampling={key: setting.value for key, setting in recipe.sampling.items()},
        ray_options=config.ray_options,
        splits_reasoning=config.splits_reasoning,
        truncates_embeddings=config.truncate_embeddings,
        escapes_special_tokens=config.escape_special_tokens,
        is_pinned=config.pinned,
        idle_seconds=config.idle_seconds,
    )

    shown = {key: setting for key, setting in settings.items() if key in _SHOWN_SETTINGS}
    shown |= {str(flag): Setting("", flag.origin) for flag in flags.items}
    shown |= {str(flag): Setting("dropped", flag.origin) for flag in dropped}
    origins = tuple(_describe_setting(*item) for item in {**shown, **recipe.sampling}.items())
    warnings = [*recipe.warnings, *setting_warnings, *flag_warnings]
    foreign = [f for s in recipe.config_sources for f in s.flags.items if not _applies(f, table)]
    if foreign and config.ray_options.is_from_ray:
        names = ", ".join(flag.name for flag in foreign)
        text = f"{foreign[0].origin}: the model runs on {engine.title}, which ignores {names}."
        warnings.append(Message("ignored_flags", text))
    request = ModelRequest(recipe.names[0], checkpoint, config, engine)
    return ResolvedModel(request, served, origins, tuple(warnings), context)


def check_flags(model: ResolvedModel, engine: EngineAdapter, install: EngineInstall) -> None:
    """Raises InputError if the install that the plan chose would reject the model's flags."""
    flags = model.request.given_config.engine_args.items
    if not flags or not engine.capabilities.takes_flags:
        return
    table = model.context.flag_table(engine, install)
    rejected = {flag: why for flag in flags if (why := table.unsupported_reason(flag))}
    if rejected:
        lines = [f"{install.program} does not accept these engine flags:"]
        lines += [f"  {flag.name}, from {flag.origin}: {why}" for flag, why in rejected.items()]
        if from_files := [flag for flag in rejected if flag.from_file]:
            lines.append(f"To continue without editing the file, add {_drop_option(from_files)}")
        raise InputError("\n".join(lines), code="unknown_engine_flag")
    if not model.context.trusts_files:  # this install may know flags that the first one did not
        _check_safe(flags, table)


def _make_config(recipe: Recipe, settings: Mapping[str, Setting], flags: Flags) -> DeploymentConfig:
    num_beams = recipe.sampling.get("num_beams")
    config = precedence.to_deployment_config(settings, flags)
    return replace(config, num_beams=(num_beams and num_beams.value) or 1)


def _select_flags(recipe: Recipe, table: FlagTable) -> tuple[list[ConfigSource], list[Flag]]:
    """Returns the sources with only this engine's flags, and those that --drop-flags removed."""
    unwanted = set(preview_config(recipe).drop_flags)
    selected, dropped = [], list[Flag]()
    for source in recipe.config_sources:
        kept: list[Flag] = []
        # The flags of a load request are trusted no more than a file's.
        is_untrusted = source.is_file or source.priority == Priority.LOAD_REQUEST
        for flag in table.normalize(f for f in source.flags.items if _applies(f, table)):
            flag = replace(flag, from_file=is_untrusted)
            names = {name.lstrip("-") for name in (flag.key, *table.spellings(flag))}
            (dropped if source.is_file and names & unwanted else kept).append(flag)
        selected.append(replace(source, flags=Flags(tuple(kept))))
    return selected, dropped


def _applies(flag: Flag, table: FlagTable) -> bool:
    return flag.engine in (None, table.engine)


def _check_safe(flags: Sequence[Flag], table: FlagTable) -> None:
    if unsafe := [flag for flag in flags if flag.from_file and not table.is_safe(flag)]:
        names = ", ".join(dict.fromkeys(flag.name for flag in unsafe))
        raise InputError(
            f"{unsafe[0].origin}: a file may not set {names}. Berth accepts only tuning flags from "
            "files, because others can open a port, write a file or run code. Add --trust-files "
            f"if you trust the file, or else add {_drop_option(unsafe)}.",
            code="untrusted_file",
        )


def _drop_option(flags: Sequence[Flag]) -> str:
    return "--drop-flags " + shell_quote(",".join(dict.fromkeys(f.key.lstrip("-") for f in flags)))


def _describe_setting(key: str, setting: Setting) -> SettingOrigin:
    value = setting.value
    if key == "context" and value == 0:
        text = "the model's own"
    elif isinstance(value, bool):
        text = str(value).lower()
    elif isinstance(value, tuple):
        text = ",".join(value)
    else:
        text = "auto" if value is None else str(value)
    return SettingOrigin(key, text, setting.origin)

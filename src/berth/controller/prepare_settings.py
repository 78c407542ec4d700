"""One model's layers of settings and flags become its runtime, with the origin of each value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from berth.config.flags import Flag, Flags
from berth.config.options import MODEL_OPTIONS
from berth.config.precedence import (
    ConfigSource,
    Priority,
    Setting,
    merge_settings,
    to_deployment_config,
)
from berth.config.settings import DeploymentConfig, EngineName
from berth.engines.base.flags import FlagTable
from berth.engines.flags import merging
from berth.engines.flags.safety import is_harmless
from berth.errors import InputError
from berth.utils.text import shell_quote


@dataclass(frozen=True)
class Resolved:
    runtime: DeploymentConfig
    origins: Mapping[str, Setting]  # by option, or by flag
    warnings: tuple[str, ...]


def resolve(
    layers: Sequence[ConfigSource],
    engine: EngineName,
    table: FlagTable,
    environ: Mapping[str, str],
    trust: bool,
) -> Resolved:
    """`engine` is the external one for the model's format."""
    dropping = merge_settings(layers)[0].get("drop_flags")
    unwanted = set(dropping.value if dropping else ())
    kept = [merging.inherited(engine, environ)]
    dropped: list[Flag] = []
    for layer in layers:
        flags: list[Flag] = []
        is_foreign = layer.is_file or layer.priority == Priority.LOAD_REQUEST
        own = (flag for flag in layer.flags.items if flag.engine in (None, engine))
        for flag in merging.as_meant(own, table):
            names = {name.lstrip("-") for name in (flag.key, *table.spellings(flag))}
            goes = layer.is_file and not unwanted.isdisjoint(names)
            (dropped if goes else flags).append(replace(flag, from_file=is_foreign))
        kept.append(replace(layer, flags=Flags(tuple(flags))))
    if not trust:  # one that this build lacks is reported as that, once a build is chosen
        given = [flag for layer in kept for flag in layer.flags.items]
        check_harmless(
            [flag for flag in given if not table.unsupported_reason(flag)], engine, table
        )

    kept, overruled = merging.reconciled(kept, engine, table)
    settings, warnings = merge_settings(kept)
    merged = merging.merge([layer.flags for layer in kept], table)
    shown = {option.key for option in MODEL_OPTIONS} | {"preferred_backend"}
    origins = {key: setting for key, setting in settings.items() if key in shown}
    origins |= {str(flag): Setting("", flag.origin) for flag in merged.items}
    origins |= {str(flag): Setting("dropped", flag.origin) for flag in dropped}
    return Resolved(to_deployment_config(settings, merged), origins, (*warnings, *overruled))


def check_harmless(flags: Sequence[Flag], engine: EngineName, table: FlagTable) -> None:
    if risky := [flag for flag in flags if flag.from_file and not is_harmless(flag, engine, table)]:
        names = ", ".join(dict.fromkeys(flag.name for flag in risky))
        raise InputError(
            f"{risky[0].origin}: a file may not set {names} by itself, as only flags that tune the "
            "engine are known not to open a port, write a file or run code. If you trust it, add "
            f"--trust-files; or else {_dropping(risky)}."
        )


def check_installed(flags: Flags, table: FlagTable, program: str) -> None:
    refused = {flag: problem for flag in flags.items if (problem := table.unsupported_reason(flag))}
    if not refused:
        return
    lines = [f"{program} does not take:"]
    lines += [f"  {flag.name}, from {flag.origin}: {problem}" for flag, problem in refused.items()]
    if in_files := [flag for flag in refused if flag.from_file]:
        lines.append(f"To go on without editing the file, add {_dropping(in_files)}")
    raise InputError("\n".join(lines))


def _dropping(flags: Sequence[Flag]) -> str:
    return "--drop-flags " + shell_quote(",".join(dict.fromkeys(f.key.lstrip("-") for f in flags)))

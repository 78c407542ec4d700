"""Finds a machine's devices and engines together, since an engine may list devices of its own."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.settings import DeploymentConfig
from berth.engines.base import EngineAdapter, EngineInstall
from berth.engines.base.install import (
    is_executable,
    list_managed_builds,
    managed_engines_dir,
    parse_version,
)
from berth.engines.registry import ADAPTERS
from berth.errors import InputError
from berth.hardware.discovery import discover
from berth.hardware.inventory import Inventory
from berth.utils.validation import Json


def discover_machine(
    engine_paths: Mapping[str, str | None],
    environ: Mapping[str, str],
    models: Sequence[tuple[Checkpoint, DeploymentConfig]] | None = None,
) -> tuple[Inventory, list[EngineInstall]]:
    """Return this machine's devices and engine installations.

    `engine_paths` is as for `find_programs`. If `models` is given, an engine that is slow to
    inspect is skipped unless one of them could run on it.
    """
    programs = find_programs(engine_paths, environ)
    listers: dict[Path, Mapping[str, str]] = {}
    for name, adapter in ADAPTERS.items():
        listers |= adapter.finder.device_listers(programs[name], environ)
    inventory = discover(listers, environ=environ)
    installs, warnings = [], list(inventory.warnings)
    for name, adapter in ADAPTERS.items():
        is_skippable = adapter.finder.is_slow and models is not None
        if is_skippable and not any(_may_need(name, *model) for model in models or ()):
            continue
        found, problems = adapter.finder.inspect(programs[name], inventory, environ)
        installs += found
        warnings += problems
    return replace(inventory, warnings=tuple(warnings)), installs


def _may_need(name: str, checkpoint: Checkpoint, config: DeploymentConfig) -> bool:
    """Whether an engine may get the model, or be suggested because the chosen one refuses it."""
    allowed = [each for each in ADAPTERS if config.engine in (None, each)]
    usable = [each for each in allowed if not ADAPTERS[each].unsupported_reason(checkpoint, config)]
    if usable:
        return name in usable
    return not ADAPTERS[name].unsupported_reason(checkpoint, replace(config, executor=None))


def discover_devices(engine_paths: Sequence[str], environ: Mapping[str, str]) -> Inventory:
    """Return this machine's devices. An unrecognized program is taken to be one that lists them."""
    lister = next(name for name, a in ADAPTERS.items() if a.capabilities.selects_devices_by_name)
    return discover_machine(dict.fromkeys(engine_paths, lister), environ, models=())[0]


def inspect_program(
    adapter: EngineAdapter, program: Path, environ: Mapping[str, str]
) -> tuple[Inventory, EngineInstall | None, list[str]]:
    """Return the devices and the installation that one program gives, and its own problems."""
    inventory = discover(adapter.finder.device_listers([program], environ), environ=environ)
    installs, problems = adapter.finder.inspect([program], inventory, environ)
    problems += [warning for warning in inventory.warnings if str(program) in warning]
    return inventory, next(iter(installs), None), problems


def assume_installs(
    inventory: Inventory, engine_version: str | None = None
) -> tuple[Inventory, list[EngineInstall]]:
    """Assume that a described machine has every engine, and give its devices their aliases."""
    installs = [install for a in ADAPTERS.values() for install in a.finder.assume(inventory)]
    if engine_version is not None:
        installs = override_version(installs, engine_version)
    aliases: dict[str, list[str]] = {device.id: [] for device in inventory.devices}
    for install in installs:
        for name, device_id in install.device_names.items():
            aliases[device_id].append(name)
    devices = (replace(device, aliases=tuple(aliases[device.id])) for device in inventory.devices)
    return replace(inventory, devices=tuple(devices)), installs


def override_version(installs: Sequence[EngineInstall], engine_version: str) -> list[EngineInstall]:
    """Apply `--engine-version` to the installations whose version matters to planning."""
    if not (version := parse_version(engine_version)):
        message = f"--engine-version {engine_version!r} is not a version. Give one such as 0.10.1."
        raise InputError(message, code="invalid_engine_version")
    return [replace(each, version=version) if each.version else each for each in installs]


def find_programs(
    engine_paths: Mapping[str, str | None], environ: Mapping[str, str]
) -> dict[str, list[Path]]:
    """Return each engine's programs: those in `engine_paths`, or else those in the usual places.

    The builds that Berth installed come before the others, so a plan prefers them. Each path is
    mapped to the `--engine` given with it, which identifies a renamed program.
    """
    given = [pair for path, engine in engine_paths.items() for pair in _identify(path, engine)]
    programs = {}
    for name, adapter in ADAPTERS.items():
        found = [program for engine, program in given if engine == name]
        if not found:
            builds = list_managed_builds(managed_engines_dir(environ) / name)
            managed = filter(None, map(adapter.finder.find_program_in, builds))
            found = [*managed, *adapter.finder.find_default_programs(environ)]
        programs[name] = list({program.resolve(): program for program in found}.values())
    return programs


def _identify(engine_path: str, engine: str | None) -> list[tuple[str, Path]]:
    """Return the programs that one `--engine-path` names, each with its engine."""
    finders = {name: a.finder for name, a in ADAPTERS.items() if a.finder.program_name}
    # The methods of Path would raise for an unknown `~user`, or a name that is too long.
    path = Path(os.path.expanduser(engine_path)).absolute()  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        in_folder = {name: finder.find_program_in(path) for name, finder in finders.items()}
        if found := [(name, program) for name, program in in_folder.items() if program]:
            return found
        problem = "holds neither " + " nor ".join(f.program_name for f in finders.values())
    elif not is_executable(path):
        problem = "is not a folder, or a program that can be run"
    else:
        file_name = path.name.lower()
        matches = (n for n, f in finders.items() if f.program_name.split("-")[0] in file_name)
        if (engine := next(matches, engine)) and engine in finders:
            return [(engine, path)]
        problem = f"is not a known program. Say which it is, with --engine {' or '.join(finders)}"
    raise InputError(f"--engine-path {engine_path} {problem}.", code="invalid_engine_path")


def describe_engines(inventory: Inventory, installs: Sequence[EngineInstall]) -> Json:
    """Return the output of `berth engines --json`."""
    engines = [_describe_engine(adapter, installs, inventory) for adapter in ADAPTERS.values()]
    problems = dict.fromkeys(ADAPTERS[each.engine].install_problem(each) for each in installs)
    return {"engines": engines, "warnings": [*inventory.warnings, *filter(None, problems)]}


def _describe_engine(
    adapter: EngineAdapter, installs: Sequence[EngineInstall], inventory: Inventory
) -> Json:
    builds, reached_ids = [], set()
    for install in (each for each in installs if each.engine == adapter.name):
        device_ids = ["cpu"] if adapter.finder.runs_on_cpu(install) else []
        device_ids += [device.id for device in inventory.devices if install.backends_for(device)]
        reached_ids.update(device_ids)
        build = {"program": install.program, "version": install.version_text}
        builds.append({**build, "backends": list(install.backends), "devices": device_ids})
    missing = [device.backend for device in inventory.devices if device.id not in reached_ids]
    if not missing and not reached_ids:
        missing = ["cpu"]
    return {
        "name": adapter.name,
        "runs": adapter.models_summary,
        "beams": adapter.beams_summary,
        "builds": builds,
        "missing": {backend: adapter.finder.install_advice(backend) for backend in missing},
    }

"""The hardware and the engines to plan with: this machine's, or a described one's."""

from collections.abc import Mapping
from dataclasses import replace

from berth.config.settings import EngineName
from berth.engines.discovery import (
    assumed_builds,
    builtin_builds,
    llama_builds,
    parse_version,
    vllm_build,
)
from berth.engines.programs import find_programs, library_env
from berth.errors import BerthError
from berth.hardware.discovery import discover
from berth.hardware.hardware_file import load_hardware
from berth.hardware.inventory import Inventory
from berth.planner.inputs import EngineInstall


def discover_local_machine(
    engine_paths: Mapping[str, EngineName | None],
    environ: Mapping[str, str],
    *,
    with_vllm: bool = False,
) -> tuple[Inventory, list[EngineInstall]]:
    """vLLM is looked at only if it is wanted, as that can be slow."""
    programs = find_programs(engine_paths, environ)
    envs = {program: library_env(program, environ) for program in programs["llamacpp"]}
    inventory = discover(envs, environ=environ)
    builds = [*builtin_builds(), *llama_builds(inventory, envs)]
    warnings = []
    for program in programs["vllm"] if with_vllm else ():
        try:
            builds.append(vllm_build(program, environ))
        except (BerthError, OSError) as error:
            warnings.append(f"{program} --version {error}, so it is not used.")
    return replace(inventory, warnings=(*inventory.warnings, *warnings)), builds


def read_described_machine(
    hardware: str, engine_version: str | None
) -> tuple[Inventory, list[EngineInstall]]:
    version = () if engine_version is None else parse_version(engine_version)
    return assumed_builds(load_hardware(hardware), version)

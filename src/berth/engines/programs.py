"""Finds the external engines' programs: those named, or else on PATH and among Lemonade's."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from berth.config.settings import EngineName
from berth.errors import InputError

PROGRAMS: dict[EngineName, str] = {"vllm": "vllm", "llamacpp": "llama-server"}
_BIN_FOLDERS = (".", "bin", "build/bin")


def find_programs(
    paths: Mapping[str, EngineName | None], environ: Mapping[str, str]
) -> dict[EngineName, list[Path]]:
    """With each path comes its engine, if known, for a program with an unusual name."""
    named = [found for path, engine in paths.items() for found in _named(path, engine)]
    programs: dict[EngineName, list[Path]] = {}
    for kind, name in PROGRAMS.items():
        found = [program for owner, program in named if owner == kind]
        if not found:
            on_path = shutil.which(name, path=environ.get("PATH", os.defpath))
            found = [Path(on_path).absolute()] if on_path else []
            found += _lemonades(environ) if kind == "llamacpp" else []
        programs[kind] = list({program.resolve(): program for program in found}.values())
    return programs


def library_env(program: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """An unpacked llama.cpp release keeps its libraries beside it, and ROCm's cannot find them."""
    if not any(program.parent.glob("lib*.so*")):
        return {}
    folders = [str(program.parent), environ.get("LD_LIBRARY_PATH")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}


def _named(given: str, engine: EngineName | None) -> list[tuple[EngineName, Path]]:
    path = Path(os.path.expanduser(given)).absolute()  # noqa: PTH111 (the method can raise)
    if os.path.isdir(path):  # noqa: PTH112 (likewise)
        found = [(kind, p) for kind, name in PROGRAMS.items() if (p := _within(path, name))]
        if not found:
            raise InputError(f"--engine-path {given} holds neither vllm nor llama-server.")
        return found
    if not _is_program(path):
        raise InputError(f"--engine-path {given} is not a folder, or a program that can be run.")
    name = path.name.lower()
    kind = "vllm" if "vllm" in name else "llamacpp" if "llama" in name else engine
    if kind is None or kind not in PROGRAMS:
        raise InputError(f"Say what --engine-path {given} is, with --engine vllm or llamacpp.")
    return [(kind, path)]


def _within(folder: Path, name: str) -> Path | None:
    return next(filter(_is_program, (folder / inner / name for inner in _BIN_FOLDERS)), None)


def _is_program(path: Path) -> bool:
    return os.access(path, os.X_OK) and path.is_file()


def _lemonades(environ: Mapping[str, str]) -> list[Path]:
    home_cache = Path(environ.get("HOME", "/")) / ".cache"
    cache = environ.get("LEMONADE_CACHE_DIR") or home_cache / "lemonade"
    folders = Path(cache).glob("bin/llamacpp/*")
    stable_first = sorted(folders, key=lambda folder: ("stable" not in folder.name, folder.name))
    return [found for folder in stable_first if (found := _within(folder, PROGRAMS["llamacpp"]))]

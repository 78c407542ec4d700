"""Choosing, by name alone, the files that make up a GGUF model: its shards and its projector."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from berth.errors import InputError

_SHARD_SUFFIX = re.compile(r"-([0-9]{5})-of-([0-9]{5})(?=\.gguf$)", re.IGNORECASE)
_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")  # llama.cpp's own downloader prefers these too.
_MAX_LISTED_MODELS = 12


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_projector(name: str) -> bool:
    return is_gguf(name) and "mmproj" in PurePosixPath(name).name.lower()


def has_only_gguf(files: Collection[str]) -> bool:
    """Whether there are GGUF files among these, and no safetensors weights to prefer to them."""
    return any(map(is_gguf, files)) and not any(name.endswith(".safetensors") for name in files)


def list_shards(name: str) -> list[str]:
    """Return the names of all of a model's shards, in order, given the name of any one."""
    match = _SHARD_SUFFIX.search(name)
    if not match:
        return [name]
    numbers = range(1, max(int(match[2]), 1) + 1)
    return [_SHARD_SUFFIX.sub(f"-{number:05}-of-{match[2]}", name) for number in numbers]


def choose_model(files: Collection[str], variant: str | None, location: str) -> str:
    """Return the first shard of the model that `variant` names, by file name or by quantization.

    `location` is the repository or folder that holds `files`, and appears in the error.
    """
    shards = (name for name in files if is_gguf(name) and not is_projector(name))
    models = sorted({_SHARD_SUFFIX.sub(r"-00001-of-\2", name) for name in shards})
    if not variant and len(models) == 1:
        return models[0]
    for candidate in [variant] if variant else _DEFAULT_QUANTS:
        if is_gguf(candidate):
            pattern = rf"(^|/){re.escape(list_shards(candidate)[0])}$"
        else:
            pattern = rf"(^|[-_./]){re.escape(candidate)}([-./]|$)"
        if matches := [name for name in models if re.search(pattern, name, re.IGNORECASE)]:
            return min(matches, key=len)  # This prefers `Q4_K_XL` to `UD-Q4_K_XL`.
    problem = f"has no GGUF for {variant!r}" if variant else "has several GGUF models"
    more = ", ..." if len(models) > _MAX_LISTED_MODELS else ""
    choices = f" Name one of: {', '.join(models[:_MAX_LISTED_MODELS])}{more}." if models else ""
    raise InputError(f"{location} {problem}.{choices}", code="model_not_found")


def choose_projector(files: Collection[str]) -> str | None:
    """Return the projector among these files, preferring F16 and then BF16, or None."""

    def rank(name: str) -> tuple[bool, bool, str]:
        return "f16" not in name.lower(), "bf16" in name.lower(), name

    return min(filter(is_projector, files), key=rank, default=None)

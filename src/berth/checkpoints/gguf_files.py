"""Which files make up a GGUF model: its shards, and its vision projector."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from berth.errors import InputError

_SHARD = re.compile(r"-([0-9]{5})-of-([0-9]{5})(?=\.gguf$)", re.IGNORECASE)
_USUAL_QUANTS = ("Q4_K_M", "Q8_0")  # what llama.cpp's own downloader takes, too
_MOST_LISTED = 12


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_projector(name: str) -> bool:
    return is_gguf(name) and "mmproj" in PurePosixPath(name).name.lower()


def shards_of(name: str) -> list[str]:
    """All of them, in order, given any one."""
    match = _SHARD.search(name)
    if not match:
        return [name]
    numbers = range(1, max(int(match[2]), 1) + 1)
    return [_SHARD.sub(f"-{number:05}-of-{match[2]}", name) for number in numbers]


def choose(files: Collection[str], wanted: str | None, owner: str) -> str:
    """The first shard of the model that `wanted` names, by its file or by its quantisation."""
    weights = (name for name in files if is_gguf(name) and not is_projector(name))
    models = sorted({_SHARD.sub(r"-00001-of-\2", name) for name in weights})
    if not wanted and len(models) == 1:
        return models[0]
    for word in [wanted] if wanted else _USUAL_QUANTS:
        if is_gguf(word):
            first = shards_of(word)[0].lower()
            found = [name for name in models if f"/{name.lower()}".endswith(f"/{first}")]
        else:
            whole_word = rf"(?i)(^|[-_./]){re.escape(word)}([-./]|$)"
            found = [name for name in models if re.search(whole_word, name)]
        if found:
            return min(found, key=len)  # `Q4_K_XL` before `UD-Q4_K_XL`
    problem = f"has no GGUF for {wanted!r}" if wanted else "has several GGUF models"
    more = ", ..." if models[_MOST_LISTED:] else ""
    choices = f" Name one of: {', '.join(models[:_MOST_LISTED])}{more}." if models else ""
    raise InputError(f"{owner} {problem}.{choices}")


def projector_among(files: Collection[str]) -> str | None:
    """Half precision if there is a choice."""

    def rank(name: str) -> tuple[bool, bool, str]:
        return "f16" not in name.lower(), "bf16" in name.lower(), name

    return min(filter(is_projector, files), key=rank, default=None)

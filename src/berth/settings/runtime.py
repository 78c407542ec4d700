"""Runtime settings: where and how a model runs on this machine. None means "choose for me"."""

import re
from dataclasses import dataclass, field
from typing import Literal

from berth.errors import InputError

Precision = Literal["float32", "int8"]


@dataclass(frozen=True)
class Runtime:
    precision: Precision | None = None
    threads: int | None = None
    context: int | None = None
    kv_tokens: int | None = None


@dataclass(frozen=True)
class Endpoint:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)


def parse_precision(text: str) -> Precision | None:
    match text.strip().lower():
        case "auto":
            return None
        case "int8":
            return "int8"
        case "float32":
            return "float32"
    raise InputError(f"--precision is {text!r}; on a CPU it is auto, int8 or float32.")


def parse_count(option: str, text: str, *, least: int = 1, most: int = 2**30) -> int | None:
    """`auto`, or a whole number; `32k` is 32 x 1024, as contexts are named."""
    word = text.strip().lower()
    if word == "auto":
        return None
    if match := re.fullmatch(r"([0-9]{1,12})(k?)", word):
        count = int(match[1]) * (1024 if match[2] else 1)
        if least <= count <= most:
            return count
    raise InputError(f"{option} is {text!r}; give auto or a whole number from {least} to {most}.")

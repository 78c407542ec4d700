"""Runtime settings: where and how a model runs on this machine. None means "choose for me"."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["float32", "int8"]


@dataclass(frozen=True)
class Runtime:
    precision: Precision | None = None
    threads: int | None = None
    context: int | None = None
    kv_tokens: int | None = None

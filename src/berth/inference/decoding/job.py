"""What goes into the engine for one prompt, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass

from berth.inference.decoding.hypothesis import Speller
from berth.inference.decoding.options import DecodingOptions
from berth.inference.decoding.output import ChoiceUpdate


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    options: DecodingOptions
    spell: Speller
    salt: bytes = b""


@dataclass(frozen=True, slots=True)
class Progress:
    job_id: int
    updates: Sequence[ChoiceUpdate]
    done: bool
    cached_tokens: int
    error: str | None = None

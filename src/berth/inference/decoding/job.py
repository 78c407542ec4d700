"""What goes into the engine for one prompt, and what comes out."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from berth.api.calls.reader import Notation
from berth.inference.decoding.decoder import Decoder
from berth.inference.decoding.hypothesis import Speller
from berth.inference.decoding.options import DecodingOptions
from berth.inference.decoding.output import ChoiceUpdate


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    options: DecodingOptions
    spell: Speller
    salt: bytes = b""
    notation: Notation | None = None  # for whoever writes its answer


@dataclass(frozen=True)
class EncodedJob:
    """Several passes of the decoder over one run of an encoder."""

    features: object
    width: int  # the most in any pass
    # Yields each pass's prompt and decoder, is resumed when that is done, and returns the result.
    passes: Generator[tuple[list[int], Decoder], None, Any]


@dataclass(frozen=True, slots=True)
class Progress:
    job_id: int
    updates: Sequence[ChoiceUpdate]
    done: bool
    cached_tokens: int
    error: str | None = None
    result: Any = None  # an EncodedJob's

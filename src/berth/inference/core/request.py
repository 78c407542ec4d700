"""What goes into the engine for one prompt, and what comes out."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from berth.inference.sampling.hypothesis import Speller
from berth.inference.sampling.params import SamplingParams
from berth.inference.sampling.strategy import SearchStrategy
from berth.inference.sampling.stream_buffer import CompletionOutput
from berth.protocol.tool_calls.parser import Notation


@dataclass(frozen=True)
class EngineRequest:
    prompt: list[int]
    options: SamplingParams
    spell: Speller
    cache_salt: bytes = b""
    notation: Notation | None = None  # for whoever writes its answer


@dataclass(frozen=True)
class EncoderDecoderRequest:
    """Several passes of the decoder over one run of an encoder."""

    features: object
    width: int  # the most in any pass
    # Yields each pass's prompt and decoder, is resumed when that is done, and returns the result.
    passes: Generator[tuple[list[int], SearchStrategy], None, Any]


@dataclass(frozen=True, slots=True)
class RequestOutput:
    request_id: int
    outputs: Sequence[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    error: str | None = None
    result: Any = None  # an EncodedJob's

"""The output that one sequence has generated so far."""

from array import array
from collections.abc import Callable
from ctypes import c_float
from typing import Literal, NamedTuple

from berth.inference.sampling.grammar_state import GrammarState

FinishReason = Literal["stop", "length"]
# Takes a token id and whether it is the output's first token, and returns the bytes that it adds.
Detokenizer = Callable[[int, bool], bytes]


class TokenLogprob(NamedTuple):
    """One generated token's log probability, and the best alternatives to it."""

    token_id: int
    logprob: float
    top_logprobs: list[tuple[int, float]]
    text_offset: int  # Where the token's text begins in the output.


class Hypothesis(NamedTuple):
    """A partial or finished output. It is immutable, so several beams can extend the same one."""

    token_ids: "array[int]"
    text: str = ""  # Whole characters only. A stop string and all that follows it are cut off.
    partial_utf8: bytes = b""  # The start of a character that the next token may complete.
    logprobs: tuple[TokenLogprob, ...] = ()  # Empty unless the request asks for them.
    cumulative_logprob: float = 0  # In a beam search, this includes biases and penalties.
    finish_reason: FinishReason | None = None
    grammar: GrammarState | None = None


def add_float32(a: float, b: float) -> float:
    """Add in float32, as transformers and Whisper do, so that near ties break the same way."""
    return c_float(a + b).value

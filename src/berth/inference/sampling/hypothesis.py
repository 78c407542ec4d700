"""A partial answer, and the rules by which it grows and stops."""

import codecs
from array import array
from collections.abc import Callable, Sequence
from ctypes import c_float
from dataclasses import dataclass
from typing import Literal, NamedTuple

from berth.inference.executor_interface import LogitsFilters, SamplerOutput
from berth.inference.sampling.grammar_state import GrammarState
from berth.inference.sampling.params import SamplingParams

FinishReason = Literal["stop", "length"]
# A token's bytes in the answer, given whether it is the first.
Speller = Callable[[int, bool], bytes]


class TokenLogprob(NamedTuple):
    token: int
    logprob: float
    alternatives: list[tuple[int, float]]
    text_offset: int


@dataclass(frozen=True, slots=True)
class Hypothesis:
    """Immutable, so beams can branch from it."""

    tokens: "array[int]"
    text: str = ""  # whole characters only, and cut before a stop string
    unfinished_bytes: bytes = b""  # the start of a character that the next token may complete
    logprobs: tuple[TokenLogprob, ...] = ()  # if asked for
    total: float = 0  # the summed scores of the tokens
    finish_reason: FinishReason | None = None
    guide: GrammarState | None = None


def add_scores(a: float, b: float) -> float:
    """In float32, as transformers adds them, so that near ties fall the same way."""
    return c_float(a + b).value


class Rules:
    """Applies one request's options to its hypotheses."""

    def __init__(self, options: SamplingParams, prompt: Sequence[int], spell: Speller) -> None:
        self.options = options
        self._spell = spell
        # Arrays, which an executor can read on every step without converting them.
        self._bias = array("i", options.logit_bias), array("f", options.logit_bias.values())
        self._prompt_tokens = array("i", set(prompt) if options.repetition_penalty != 1 else ())
        self._always_filtered = bool(
            options.logit_bias
            or options.repetition_penalty != 1
            or options.presence_penalty
            or options.frequency_penalty
        )

    def start(self) -> Hypothesis:
        return Hypothesis(array("i"), guide=self.options.guide)

    def filters(self, hypothesis: Hypothesis) -> LogitsFilters | None:
        options = self.options
        banned = [*options.stop_tokens] if len(hypothesis.tokens) < options.min_tokens else []
        if not (banned or self._always_filtered or hypothesis.guide):
            return None
        return LogitsFilters(
            *self._bias,
            options.repetition_penalty,
            options.presence_penalty,
            options.frequency_penalty,
            banned,
            self._prompt_tokens,
            hypothesis.tokens,
            hypothesis.guide.allowed() if hypothesis.guide else None,
        )

    def extend(self, parent: Hypothesis, candidates: SamplerOutput, rank: int) -> Hypothesis:
        options = self.options
        token, logprob = candidates.token_ids[rank], candidates.logprobs[rank]
        tokens = parent.tokens + array("i", (token,))
        logprobs = parent.logprobs
        if options.top_logprobs is not None:
            logprobs += (TokenLogprob(token, logprob, candidates.top_logprobs, len(parent.text)),)

        text, unfinished = parent.text, parent.unfinished_bytes
        reason: FinishReason | None = "length" if len(tokens) >= options.max_tokens else None
        if token in options.stop_tokens:
            reason = "stop"
        else:
            data = unfinished + self._spell(token, not parent.tokens)
            addition, used = codecs.utf_8_decode(data, "replace", False)
            text, unfinished = text + addition, data[used:]
            if options.stop and len(tokens) > options.min_tokens:
                cut = self._find_stop(text, len(parent.text))
                if cut is not None:
                    text, reason = text[:cut], "stop"
                    logprobs = tuple(entry for entry in logprobs if entry.text_offset < cut)

        score = candidates.scores[rank] if options.searches else logprob
        guide = parent.guide.after(token) if parent.guide and not reason else None
        return Hypothesis(
            tokens, text, unfinished, logprobs, add_scores(parent.total, score), reason, guide
        )

    def score(self, hypothesis: Hypothesis, length: int | None = None) -> float:
        divisor: float = (length or len(hypothesis.tokens)) ** self.options.length_penalty
        return hypothesis.total / divisor

    def settled_text(self, hypothesis: Hypothesis) -> str:
        """The text, less any ending that could still become a stop string."""
        text = hypothesis.text
        end = len(text)
        if hypothesis.finish_reason:
            return text
        for stop in self.options.stop:
            start = max(0, len(text) - len(stop) + 1)
            while 0 <= (start := text.find(stop[0], start)) < end:
                if stop.startswith(text[start:]):
                    end = start
                start += 1
        return text[:end]

    def _find_stop(self, text: str, old_length: int) -> int | None:
        """Where the earliest stop string that ends in the new text begins."""
        starts = (text.find(stop, max(0, old_length - len(stop) + 1)) for stop in self.options.stop)
        return min((start for start in starts if start >= 0), default=None)

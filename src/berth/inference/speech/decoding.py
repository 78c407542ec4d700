"""One pass of the decoder over a window: a look at one row, a beam search, or sampling."""

from collections.abc import Sequence
from typing import NamedTuple

from berth.inference.executor_interface import (
    Branch,
    RandomSample,
    SamplerOutput,
    SamplingMetadata,
    SuppressionMask,
)
from berth.inference.sampling.hypothesis import add_scores
from berth.inference.sampling.sampler import uniform
from berth.inference.sampling.stream_buffer import CompletionOutput
from berth.inference.speech.vocabulary import Vocabulary

_LATEST_FIRST_TIMESTAMP = 50  # one second

Advance = tuple[list[Branch], list[CompletionOutput]]


class Attempt(NamedTuple):
    tokens: tuple[int, ...]  # without the end
    logprob: float  # summed, with the end's


class Rules:
    """What may come next."""

    def __init__(self, words: Vocabulary, timestamps: bool, most_tokens: int) -> None:
        self.words = words
        self.most_tokens = most_tokens
        self._timestamps = timestamps

    def mask(self, tokens: Sequence[int]) -> SuppressionMask:
        words, zero = self.words, self.words.first_timestamp
        banned: list[tuple[int, int | None]] = []
        if not tokens:
            banned += [(words.blank, words.blank + 1), (words.end, words.end + 1)]
        if not self._timestamps:
            return SuppressionMask(words.suppressed, banned)

        banned.append((words.no_timestamps, zero))
        if not tokens:
            banned += [(0, zero), (zero + _LATEST_FIRST_TIMESTAMP + 1, None)]
            return SuppressionMask(words.suppressed, banned, zero)
        # Timestamps come in pairs, but for the first and the last.
        on_timestamp = tokens[-1] >= zero
        closing = on_timestamp and len(tokens) > 1 and tokens[-2] < zero
        if on_timestamp:
            banned.append((0, words.end) if closing else (zero, None))
        # They never go back, and a segment has some length.
        latest = next(token for token in reversed(tokens) if token >= zero)
        banned.append((zero, latest if closing else latest + 1))
        return SuppressionMask(words.suppressed, banned, zero)


class Look:
    """Asks one question of the prompt's last row."""

    width = 1

    def __init__(self, query: SamplingMetadata) -> None:
        self._query = query

    def queries(self) -> list[tuple[int, SamplingMetadata]]:
        return [(0, self._query)]

    def advance(self, answers: list[SamplerOutput]) -> Advance:
        (self.answer,) = answers
        return [], []


class Beams:
    """The first `width * patience` to finish are kept, and never replaced."""

    def __init__(self, rules: Rules, width: int, patience: float) -> None:
        self._rules = rules
        self.width = width
        self._wanted = max(1, round(width * patience))
        self._live = [Attempt((), 0)]
        self.finished: list[Attempt] = []

    def queries(self) -> list[tuple[int, SamplingMetadata]]:
        masks = (self._rules.mask(beam.tokens) for beam in self._live)
        return [
            (index, SamplingMetadata(self.width + 1, mask=mask)) for index, mask in enumerate(masks)
        ]

    def advance(self, answers: list[SamplerOutput]) -> Advance:
        continuations = [
            (add_scores(beam.logprob, logprob), parent, token)
            for parent, (beam, answer) in enumerate(zip(self._live, answers, strict=True))
            for token, logprob in zip(answer.token_ids, answer.logprobs, strict=True)
        ]
        live: list[Attempt] = []
        branches = []
        for total, parent, token in sorted(continuations, key=lambda each: -each[0]):
            tokens = self._live[parent].tokens
            if token != self._rules.words.end:
                live.append(Attempt((*tokens, token), total))
                branches.append(Branch(parent, [token]))
                if len(live) == self.width:
                    break
            elif len(self.finished) < self._wanted:
                self.finished.append(Attempt(tokens, total))
        self._live = live
        if (
            live
            and len(self.finished) < self._wanted
            and len(live[0].tokens) < self._rules.most_tokens
        ):
            return branches, []
        self.finished += live[: max(0, self.width - len(self.finished))]
        return [], []


class Samples:
    """Independent attempts; one, and greedy, at temperature 0."""

    def __init__(self, rules: Rules, count: int, temperature: float, seed: int) -> None:
        self._rules = rules
        self._temperature = temperature
        self._seed = seed
        self.width = count if temperature else 1
        # Each with its number, and its sequence. All begin on the prompt's.
        self._live = [(number, 0, Attempt((), 0)) for number in range(self.width)]
        self.finished: list[Attempt] = []

    def queries(self) -> list[tuple[int, SamplingMetadata]]:
        def query(number: int, attempt: Attempt) -> SamplingMetadata:
            chance = uniform(self._seed, number, len(attempt.tokens))
            draw = RandomSample(self._temperature, 0, 1, 0, chance) if self._temperature else None
            return SamplingMetadata(random_sample=draw, mask=self._rules.mask(attempt.tokens))

        return [(sequence, query(number, attempt)) for number, sequence, attempt in self._live]

    def advance(self, answers: list[SamplerOutput]) -> Advance:
        live: list[tuple[int, int, Attempt]] = []
        branches = []
        for (number, sequence, attempt), answer in zip(self._live, answers, strict=True):
            token, total = answer.token_ids[0], add_scores(attempt.logprob, answer.logprobs[0])
            ended = token == self._rules.words.end
            attempt = Attempt(attempt.tokens if ended else (*attempt.tokens, token), total)
            if ended or len(attempt.tokens) >= self._rules.most_tokens:
                self.finished.append(attempt)
            else:
                live.append((number, len(live), attempt))
                branches.append(Branch(sequence, [token]))
        self._live = live
        return branches, []


def ranked(
    attempts: Sequence[Attempt], length_penalty: float | None
) -> list[tuple[Attempt, float]]:
    """Each with its score, the best first."""

    def score(attempt: Attempt) -> float:
        length = max(1, len(attempt.tokens))
        divisor: float = length if length_penalty is None else ((5 + length) / 6) ** length_penalty
        return attempt.logprob / divisor

    return sorted(((attempt, score(attempt)) for attempt in attempts), key=lambda pair: -pair[1])

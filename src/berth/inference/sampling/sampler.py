"""Independent choices, each sampled or greedy."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

from berth.inference.executor_interface import Branch, RandomSample, SamplerOutput, SamplingMetadata
from berth.inference.sampling.hypothesis import Hypothesis, Rules
from berth.inference.sampling.ngram_proposer import NgramProposer
from berth.inference.sampling.stream_buffer import CompletionOutput, StreamBuffer


def uniform(seed: int, choice: int, position: int) -> float:
    """A draw in [0, 1) that depends on nothing else: not on batching, nor on preemption."""
    digest = hashlib.blake2b(b"%d %d %d" % (seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


@dataclass
class _Choice:
    index: int
    hypothesis: Hypothesis
    outbox: StreamBuffer
    sequence: int = 0  # all begin on the prompt's


class Sampler:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._live = [
            _Choice(i, rules.start(), StreamBuffer(rules)) for i in range(rules.options.choices)
        ]

    @property
    def width(self) -> int:
        return len(self._live)

    def queries(self) -> list[tuple[int, SamplingMetadata]]:
        return [
            (choice.sequence, self._query(choice.index, choice.hypothesis)) for choice in self._live
        ]

    def advance(self, answers: list[SamplerOutput]) -> tuple[list[Branch], list[CompletionOutput]]:
        branches: list[Branch] = []
        updates = []
        for choice, candidates in zip(self._live, answers, strict=True):
            choice.hypothesis = self._rules.extend(choice.hypothesis, candidates, 0)
            if choice.hypothesis.finish_reason:
                updates.append(choice.outbox.finish(choice.hypothesis, choice.index))
            else:
                updates += choice.outbox.settle([choice.hypothesis], [choice.index])
                branches.append(Branch(choice.sequence, candidates.token_ids))
                choice.sequence = len(branches) - 1
        self._live = [choice for choice in self._live if not choice.hypothesis.finish_reason]
        return branches, updates

    def _query(self, index: int, hypothesis: Hypothesis) -> SamplingMetadata:
        options, draw = self._rules.options, None
        if options.temperature:
            chance = uniform(options.seed, index, len(hypothesis.tokens))
            draw = RandomSample(
                options.temperature, options.top_k, options.top_p, options.min_p, chance
            )
        filters = self._rules.filters(hypothesis)
        return SamplingMetadata(
            random_sample=draw, filters=filters, num_top_logprobs=options.top_logprobs or 0
        )


class Speculator(Sampler):
    """One choice, with guessed tokens checked in the same step.

    Each position is asked just what it would be asked in its own step, draw included, and a guess
    is kept only if that gives the same token. So the answer is the same with guesses as without.
    """

    def __init__(self, rules: Rules, prompt: Sequence[int]) -> None:
        super().__init__(rules)
        self.drafter = NgramProposer(prompt)
        self.draft: Sequence[int] = ()  # what the step has room for, of the last guess

    def queries(self) -> list[tuple[int, SamplingMetadata]]:
        hypotheses = [self._live[0].hypothesis]
        for token in self.draft:
            last = hypotheses[-1]
            hypotheses.append(replace(last, tokens=last.tokens + array("i", (token,))))
        return [(output, self._query(0, each)) for output, each in enumerate(hypotheses)]

    def advance(self, answers: list[SamplerOutput]) -> tuple[list[Branch], list[CompletionOutput]]:
        (choice,), tokens = self._live, []
        for candidates, guess in zip(answers, [*self.draft, None], strict=True):
            choice.hypothesis = self._rules.extend(choice.hypothesis, candidates, 0)
            if choice.hypothesis.finish_reason:
                self._live = []
                return [], [choice.outbox.finish(choice.hypothesis, 0)]
            tokens.append(candidates.token_ids[0])
            if tokens[-1] != guess:
                break
        self.drafter.add(tokens, len(self.draft))
        return [Branch(0, tokens)], choice.outbox.settle([choice.hypothesis], [0])

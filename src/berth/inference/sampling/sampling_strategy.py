"""The strategies for greedy decoding and random sampling, with or without speculation.

They decide what to sample and what continues. The executor's sampler picks the tokens.
"""

import hashlib
import secrets
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from berth.inference.executor_interface import (
    RandomSamplingParams,
    SamplerOutput,
    SamplingMetadata,
    SamplingRow,
)
from berth.inference.sampling.ngram_proposer import NgramProposer
from berth.inference.sampling.policy import DecodingPolicy, Hypothesis
from berth.inference.sampling.strategy import Branch, SearchStep
from berth.inference.sampling.stream_buffer import StreamBuffer


def _draw_uniform(seed: int, choice_index: int, position: int) -> float:
    """Return a number in [0, 1). It is a hash, so batching and preemption cannot change it."""
    digest = hashlib.blake2b(b"%d %d %d" % (seed, choice_index, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


@dataclass
class _Choice:
    """One unfinished completion."""

    index: int
    hypothesis: Hypothesis
    buffer: StreamBuffer
    sequence_index: int = 0  # Every choice starts from the prompt's one sequence.


class SamplingStrategy:
    """The `SearchStrategy` that generates `n` independent completions.

    Attributes:
        finished: The finished hypotheses, in the order in which they finished.
    """

    def __init__(self, policy: DecodingPolicy) -> None:
        params, empty = policy.params, policy.empty_hypothesis
        self._policy = policy
        self._seed = secrets.randbits(63) if params.seed is None else params.seed
        self._choices = [_Choice(index, empty, StreamBuffer(policy)) for index in range(params.n)]
        self.finished: list[Hypothesis] = []

    @property
    def num_seqs(self) -> int:
        return len(self._choices)

    def make_sampling_rows(self) -> list[SamplingRow]:
        return [(c.sequence_index, self._make_metadata(c, c.hypothesis)) for c in self._choices]

    def advance(self, outputs: list[SamplerOutput]) -> SearchStep:
        branches: list[Branch] = []
        completions = []
        for choice, output in zip(self._choices, outputs, strict=True):
            hypothesis = choice.hypothesis = self._policy.extend(choice.hypothesis, output)
            if hypothesis.finish_reason:
                self.finished.append(hypothesis)
                completions.append(choice.buffer.finish(hypothesis, choice.index))
            else:
                completions += choice.buffer.flush([hypothesis], [choice.index])
                branches.append(Branch(choice.sequence_index, output.token_ids))
                choice.sequence_index = len(branches) - 1
        self._choices = [choice for choice in self._choices if not choice.hypothesis.finish_reason]
        return branches, completions

    def _make_metadata(self, choice: _Choice, hypothesis: Hypothesis) -> SamplingMetadata:
        params, sample = self._policy.params, None
        if params.temperature:
            uniform = _draw_uniform(self._seed, choice.index, len(hypothesis.token_ids))
            sample = RandomSamplingParams(
                params.temperature, params.top_k, params.top_p, params.min_p, uniform
            )
        return self._policy.make_metadata(hypothesis, num_candidates=1, random_sample=sample)


class SpeculativeStrategy(SamplingStrategy):
    """Generates one completion, and verifies draft tokens in the same step.

    Each draft position is sampled exactly as it would be in a step of its own, with the same random
    number. A draft token is accepted only if it equals that sample, so the output is the same with
    speculation as without it.
    """

    def __init__(self, policy: DecodingPolicy, prompt_token_ids: Sequence[int]) -> None:
        super().__init__(policy)
        self.proposer = NgramProposer(prompt_token_ids)
        self.draft_token_ids: Sequence[int] = ()  # The engine sets these to what was scheduled.

    def make_sampling_rows(self) -> list[SamplingRow]:
        (choice,) = self._choices
        hypotheses = [choice.hypothesis]
        for token_id in self.draft_token_ids:
            # Without a grammar, sampling depends only on a hypothesis's tokens.
            hypotheses.append(Hypothesis(hypotheses[-1].token_ids + array("i", (token_id,))))
        return [(row, self._make_metadata(choice, each)) for row, each in enumerate(hypotheses)]

    def advance(self, outputs: list[SamplerOutput]) -> SearchStep:
        (choice,), token_ids = self._choices, []
        for output, draft_token_id in zip(outputs, [*self.draft_token_ids, None], strict=True):
            choice.hypothesis = self._policy.extend(choice.hypothesis, output)
            if choice.hypothesis.finish_reason:
                self._choices, self.finished = [], [choice.hypothesis]
                return [], [choice.buffer.finish(choice.hypothesis, 0)]
            token_ids.append(output.token_ids[0])
            if token_ids[-1] != draft_token_id:
                break
        self.proposer.accept(token_ids, len(self.draft_token_ids))
        return [Branch(0, token_ids)], choice.buffer.flush([choice.hypothesis], [0])

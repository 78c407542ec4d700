"""The strategies for greedy decoding and random sampling, with or without speculation.

They decide what to sample and what continues. The executor's sampler picks the tokens.
"""

import hashlib
import secrets
from array import array
from dataclasses import dataclass

from berth.inference.executor_interface import (
    RandomSamplingParams,
    SamplerOutput,
    SamplingMetadata,
    SamplingRow,
)
from berth.inference.sampling.grammar_state import GrammarError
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

    def __init__(self, policy: DecodingPolicy) -> None:
        super().__init__(policy)
        self._draft_token_ids: list[int] = []
        self._draft_end = policy.empty_hypothesis  # Only its tokens and its grammar are kept.
        self._metadata: list[SamplingMetadata] = []  # For the last real token and each draft token.

    def begin_draft(self) -> SamplingMetadata | None:
        """Empty the draft, and return how the next token will be sampled, if it can be."""
        (choice,) = self._choices
        self._draft_token_ids, self._draft_end = [], choice.hypothesis
        del self._metadata[1:]
        return self._metadata[0] if self._metadata else self._add_row(choice.hypothesis)

    def extend_draft(self, token_id: int) -> SamplingMetadata | None:
        """Append a draft token, and return how the token after it will be sampled.

        It returns None and leaves the draft as it was if the grammar forbids the token, or if the
        token would end the output, since then no token after it is needed.
        """
        end, filters, policy = self._draft_end, self._metadata[-1].filters, self._policy
        if token_id in policy.params.stop_token_ids or len(end.token_ids) + 1 >= policy.max_tokens:
            return None
        mask = filters.grammar_bitmask if filters else None
        if mask and not int.from_bytes(mask[token_id // 8 :][:1]) >> token_id % 8 & 1:
            return None
        grammar = end.grammar.advance(token_id) if end.grammar else None
        end = Hypothesis(end.token_ids + array("i", (token_id,)), grammar=grammar)
        if metadata := self._add_row(end):
            self._draft_token_ids.append(token_id)
            self._draft_end = end
        return metadata

    def truncate_draft(self, num_tokens: int) -> None:
        """Keep only the draft tokens that the step verifies."""
        del self._draft_token_ids[num_tokens:], self._metadata[num_tokens + 1 :]

    def make_sampling_rows(self) -> list[SamplingRow]:
        return list(enumerate(self._metadata)) or super().make_sampling_rows()

    def advance(self, outputs: list[SamplerOutput]) -> SearchStep:
        """Consume the outputs up to the first rejection. There may be fewer of them than rows."""
        (choice,), token_ids = self._choices, []
        draft, self._draft_token_ids, self._metadata = self._draft_token_ids, [], []
        for output, draft_token_id in zip(outputs, [*draft, None], strict=False):
            choice.hypothesis = self._policy.extend(choice.hypothesis, output)
            if choice.hypothesis.finish_reason:
                self._choices, self.finished = [], [choice.hypothesis]
                return [], [choice.buffer.finish(choice.hypothesis, 0)]
            token_ids.append(output.token_ids[0])
            if token_ids[-1] != draft_token_id:
                break
        return [Branch(0, token_ids)], choice.buffer.flush([choice.hypothesis], [0])

    def _add_row(self, hypothesis: Hypothesis) -> SamplingMetadata | None:
        try:
            self._metadata.append(self._make_metadata(self._choices[0], hypothesis))
        except GrammarError:  # It is raised again if the output really reaches this position.
            return None
        return self._metadata[-1]

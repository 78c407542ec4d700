"""Independent choices, each sampled or greedy."""

import hashlib
from dataclasses import dataclass

from berth.inference.decoding.hypothesis import Hypothesis, Rules
from berth.inference.decoding.output import ChoiceUpdate, Outbox
from berth.inference.step import Branch, Candidates, Draw, Query


def uniform(seed: int, choice: int, position: int) -> float:
    """A draw in [0, 1) that depends on nothing else: not on batching, nor on preemption."""
    digest = hashlib.blake2b(b"%d %d %d" % (seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


@dataclass
class _Choice:
    index: int
    hypothesis: Hypothesis
    outbox: Outbox
    sequence: int = 0  # all begin on the prompt's


class Sampler:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._live = [
            _Choice(i, rules.start(), Outbox(rules)) for i in range(rules.options.choices)
        ]

    @property
    def width(self) -> int:
        return len(self._live)

    def queries(self) -> list[tuple[int, Query]]:
        return [(choice.sequence, self._query(choice)) for choice in self._live]

    def advance(self, answers: list[Candidates]) -> tuple[list[Branch], list[ChoiceUpdate]]:
        branches: list[Branch] = []
        updates = []
        for choice, candidates in zip(self._live, answers, strict=True):
            choice.hypothesis = self._rules.extend(choice.hypothesis, candidates, 0)
            if choice.hypothesis.finish_reason:
                updates.append(choice.outbox.finish(choice.hypothesis, choice.index))
            else:
                updates += choice.outbox.settle([choice.hypothesis], [choice.index])
                branches.append(Branch(choice.sequence, candidates.tokens))
                choice.sequence = len(branches) - 1
        self._live = [choice for choice in self._live if not choice.hypothesis.finish_reason]
        return branches, updates

    def _query(self, choice: _Choice) -> Query:
        options, draw = self._rules.options, None
        if options.temperature:
            chance = uniform(options.seed, choice.index, len(choice.hypothesis.tokens))
            draw = Draw(options.temperature, options.top_k, options.top_p, options.min_p, chance)
        filters = self._rules.filters(choice.hypothesis)
        return Query(draw=draw, filters=filters, alternatives=options.top_logprobs or 0)

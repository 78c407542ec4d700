"""Beam search, with the scores and stopping rules of transformers."""

import heapq
from collections.abc import Iterator
from itertools import islice

from berth.inference.executor_interface import Branch, SamplerOutput, SamplingMetadata
from berth.inference.sampling.hypothesis import Hypothesis, Rules, add_scores
from berth.inference.sampling.stream_buffer import CompletionOutput, StreamBuffer


class BeamSearch:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.width = rules.options.width
        # transformers looks no further down the continuations, however many of them stop.
        self._considered = max(2, 1 + len(rules.options.stop_tokens)) * self.width
        self._live = [rules.start()]  # best first; beam i is sequence i
        self._finished: list[Hypothesis] = []  # best first, at most `width`
        self._outbox = StreamBuffer(rules)

    def queries(self) -> list[tuple[int, SamplingMetadata]]:
        options = self._rules.options
        # One beam may have to supply every survivor, after its continuations that stop.
        count = self.width * (4 if options.stop else 1) + len(options.stop_tokens)
        count = min(count, self._considered)
        alternatives = options.top_logprobs or 0
        return [
            (i, SamplingMetadata(count, None, self._rules.filters(beam), True, alternatives))
            for i, beam in enumerate(self._live)
        ]

    def advance(self, answers: list[SamplerOutput]) -> tuple[list[Branch], list[CompletionOutput]]:
        rules, width = self._rules, self.width
        last_step = len(self._live[0].tokens) + 1 >= rules.options.max_tokens

        # Walk all continuations, best first, until `width` go on. One that stops counts only if
        # it is among the best `width`.
        live: list[Hypothesis] = []
        branches = []
        ranked = heapq.merge(*(self._continuations(i, c) for i, c in enumerate(answers)))
        best = islice(ranked, width if last_step else self._considered)
        taken = set()
        for place, (_, parent, rank) in enumerate(best):
            if len(live) == width:
                break
            child = rules.extend(self._live[parent], answers[parent], rank)
            if not child.finish_reason:
                live.append(child)
                branches.append(Branch(parent, child.tokens[-1:]))
            elif place < width:
                self._finished.append(child)
                taken.add((parent, rank))
        if rules.options.guide:
            self._finished += self._forced_ends(answers, taken)
        self._live = live
        self._finished = sorted(self._finished, key=self._merit, reverse=True)[:width]

        leaders = self._finished[: rules.options.choices]
        if self._is_done():
            # A grammar may allow fewer answers than were asked for.
            leaders += leaders[-1:] * (rules.options.choices - len(leaders))
            return [], [self._outbox.finish(beam, index) for index, beam in enumerate(leaders)]
        return branches, self._outbox.settle(live + leaders, range(rules.options.choices))

    def _forced_ends(
        self, answers: list[SamplerOutput], taken: set[tuple[int, int]]
    ) -> Iterator[Hypothesis]:
        """A beam that has completed its grammar has no other way on, so its end always counts."""
        for beam, candidates in enumerate(answers):
            if (beam, 0) not in taken and self._rules.options.stop_tokens >= {
                *candidates.token_ids
            }:
                yield self._rules.extend(self._live[beam], candidates, 0)

    def _merit(self, beam: Hypothesis) -> tuple[bool, float]:
        """Under a grammar, an answer that was cut short is of no use beside a whole one."""
        is_whole = beam.finish_reason == "stop" or not self._rules.options.guide
        return is_whole, self._rules.score(beam)

    def _continuations(
        self, beam: int, candidates: SamplerOutput
    ) -> Iterator[tuple[float, int, int]]:
        total = self._live[beam].total
        for rank, score in enumerate(candidates.scores):
            yield -add_scores(total, score), beam, rank

    def _is_done(self) -> bool:
        options = self._rules.options
        if not self._live:
            return True
        if len(self._finished) < self.width:
            return False
        if options.early_stopping is True:
            return True
        hopeful = options.early_stopping == "never" and options.length_penalty > 0
        best_case = self._rules.score(self._live[0], options.max_tokens if hopeful else None)
        return best_case <= self._rules.score(self._finished[-1])

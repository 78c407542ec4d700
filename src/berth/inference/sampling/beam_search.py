"""Beam search. Which finished beams it keeps, and when it stops, is up to a `BeamScorer`."""

import heapq
from collections.abc import Iterator
from itertools import islice
from typing import Protocol

from berth.inference.executor_interface import SamplerOutput, SamplingMetadata
from berth.inference.sampling.policy import DecodingPolicy, Hypothesis, add_float32
from berth.inference.sampling.strategy import Branch, SearchStep
from berth.inference.sampling.stream_buffer import StreamBuffer


class BeamScorer(Protocol):
    """Collects one search's finished beams, and decides when the search is over."""

    num_candidates: int  # How many next tokens each beam offers in a step.
    max_continuations: int | None  # How many of those a step may examine, over all beams.
    finished: list[Hypothesis]  # The search holds this list too, so it must change in place.

    def add(self, beam: Hypothesis, place: int) -> bool:
        """Offer a finished beam, with its place among the step's continuations (0 is the best).

        Returns whether the beam was added to `finished`.
        """

    def end_step(self, beams: list[Hypothesis], can_continue: bool) -> bool:
        """Update `finished`, and return whether the search is over.

        `beams` are the best continuations that did not stop, best first. They cannot continue if
        there are none, or if they have reached `max_tokens`.
        """


class BeamSearch:
    """The `SearchStrategy` that keeps the `num_beams` most likely sequences in each step."""

    def __init__(self, policy: DecodingPolicy, scorer: BeamScorer) -> None:
        self._policy, self._scorer = policy, scorer
        self.num_seqs = policy.params.num_seqs
        self._beams = [policy.empty_hypothesis]  # Best first. Beam i is the request's sequence i.
        self._buffer = StreamBuffer(policy)
        self.finished = scorer.finished

    def make_queries(self) -> list[tuple[int, SamplingMetadata]]:
        policy, count = self._policy, self._scorer.num_candidates
        return [(i, policy.make_metadata(beam, count, None)) for i, beam in enumerate(self._beams)]

    def advance(self, outputs: list[SamplerOutput]) -> SearchStep:
        policy, scorer, n = self._policy, self._scorer, self._policy.params.n

        # Walk the continuations of all beams, best first, until enough of them have not stopped.
        beams: list[Hypothesis] = []
        branches, added = [], set()
        ranked = heapq.merge(*(self._score_candidates(*each) for each in enumerate(outputs)))
        for place, (_, parent, rank) in enumerate(islice(ranked, scorer.max_continuations)):
            child = policy.extend(self._beams[parent], outputs[parent], rank)
            if child.finish_reason and scorer.add(child, place):
                added.add((parent, rank))
            if child.finish_reason != "stop":
                beams.append(child)
                branches.append(Branch(parent, child.token_ids[-1:]))
                if len(beams) == self.num_seqs:
                    break
        # A beam that has completed its grammar can only stop, so it counts whatever its place.
        if policy.empty_hypothesis.grammar:
            for parent, output in enumerate(outputs):
                if (parent, 0) not in added and policy.params.stop_token_ids >= {*output.token_ids}:
                    scorer.add(policy.extend(self._beams[parent], output), place=0)
        self._beams = beams

        is_over = scorer.end_step(beams, can_continue=bool(beams) and not beams[0].finish_reason)
        best = self.finished[:n]
        if is_over:
            best += best[-1:] * (n - len(best))  # A grammar may allow fewer than n outputs.
            return [], [self._buffer.finish(beam, index) for index, beam in enumerate(best)]
        return branches, self._buffer.flush(beams + best, range(n))

    def _score_candidates(
        self, parent: int, output: SamplerOutput
    ) -> Iterator[tuple[float, int, int]]:
        """Yield (negated total, parent, rank) for one beam's candidates, in ascending order."""
        total = self._beams[parent].cumulative_logprob
        for rank, score in enumerate(output.scores):
            yield -add_float32(total, score), parent, rank


class TransformersBeamScorer:
    """The `BeamScorer` that reproduces transformers' `generate`.

    It keeps the `num_beams` best finished beams, best first. By default, the search is over when
    the best running beam scores no higher than all of them.
    """

    def __init__(self, policy: DecodingPolicy) -> None:
        params = policy.params
        self._policy, self._width = policy, params.num_seqs
        # transformers examines no more continuations than this, however many of them stop.
        limit = max(2, 1 + len(params.stop_token_ids)) * self._width
        self.max_continuations: int | None = limit
        # One beam may have to supply all the next beams, after its own candidates that stop.
        needed = self._width * (4 if params.stop else 1) + len(params.stop_token_ids)
        self.num_candidates = min(needed, limit)
        self.finished: list[Hypothesis] = []

    def add(self, beam: Hypothesis, place: int) -> bool:
        if place < self._width:
            self.finished.append(beam)
        return place < self._width

    def end_step(self, beams: list[Hypothesis], can_continue: bool) -> bool:
        policy, params = self._policy, self._policy.params
        self.finished[:] = sorted(self.finished, key=self._rank, reverse=True)[: self._width]
        if not can_continue:
            return True
        if len(self.finished) < self._width:
            return False
        if params.early_stopping is True:
            return True
        # With "never", assume the length that would give the best running beam its best score.
        gains_from_length = params.early_stopping == "never" and params.length_penalty > 0
        best_possible = policy.score(beams[0], params.max_tokens if gains_from_length else None)
        return best_possible <= policy.score(self.finished[-1])

    def _rank(self, beam: Hypothesis) -> tuple[bool, float]:
        """Return a sort key. Under a grammar, any complete output beats a truncated one."""
        is_valid = beam.finish_reason == "stop" or not self._policy.empty_hypothesis.grammar
        return is_valid, self._policy.score(beam)

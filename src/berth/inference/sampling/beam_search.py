"""Beam search, with the scores and stopping rules of transformers."""

import heapq
from collections.abc import Iterator
from itertools import islice

from berth.inference.executor_interface import SamplerOutput, SamplingRow
from berth.inference.sampling.policy import DecodingPolicy, Hypothesis, add_float32
from berth.inference.sampling.strategy import Branch, SearchStep
from berth.inference.sampling.stream_buffer import StreamBuffer


class BeamSearch:
    """The `SearchStrategy` that keeps the `num_beams` most likely sequences in each step.

    As in transformers' `generate`, it also keeps the `num_beams` best finished beams. By default,
    it ends when the best running beam scores no higher than all of them. A model with other rules,
    such as Whisper, overrides `_add_finished` and `_end_step`.
    """

    def __init__(self, policy: DecodingPolicy) -> None:
        params = policy.params
        self._policy, self.num_seqs = policy, params.num_seqs
        self._beams = [policy.empty_hypothesis]  # Best first. Beam i is the request's sequence i.
        self._buffer = StreamBuffer(policy)
        self.finished: list[Hypothesis] = []
        # transformers examines no more continuations than this in a step, however many stop.
        self._max_continuations = max(2, 1 + len(params.stop_token_ids)) * self.num_seqs
        # One beam may have to supply all the next beams, after its own candidates that stop.
        needed = self.num_seqs * (4 if params.stop else 1) + len(params.stop_token_ids)
        self._num_candidates = min(needed, self._max_continuations)

    def make_sampling_rows(self) -> list[SamplingRow]:
        policy, count = self._policy, self._num_candidates
        return [(i, policy.make_metadata(beam, count, None)) for i, beam in enumerate(self._beams)]

    def advance(self, outputs: list[SamplerOutput]) -> SearchStep:
        policy, n = self._policy, self._policy.params.n

        # Walk the continuations of all beams, best first, until enough of them have not stopped.
        beams: list[Hypothesis] = []
        branches, added = [], set()
        ranked = heapq.merge(*(self._score_candidates(*each) for each in enumerate(outputs)))
        for place, (_, parent, rank) in enumerate(islice(ranked, self._max_continuations)):
            child = policy.extend(self._beams[parent], outputs[parent], rank)
            if child.finish_reason and self._add_finished(child, place):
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
                    self._add_finished(policy.extend(self._beams[parent], output), place=0)
        self._beams = beams

        is_over = self._end_step(can_continue=bool(beams) and not beams[0].finish_reason)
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

    def _add_finished(self, beam: Hypothesis, place: int) -> bool:
        """Add a beam to `finished` if it qualifies, and return whether it was added.

        `place` is its position among all of this step's continuations, where 0 is the best.
        """
        if place < self.num_seqs:
            self.finished.append(beam)
        return place < self.num_seqs

    def _end_step(self, can_continue: bool) -> bool:
        """Update `finished`, and return whether the search is over.

        The running beams cannot continue if there are none, or if they have reached `max_tokens`.
        """
        policy, params = self._policy, self._policy.params
        self.finished.sort(key=self._rank, reverse=True)
        if params.text_constraint:  # Otherwise the best choice's tokenizations fill every place.
            best_by_text: dict[str, Hypothesis] = {}
            for beam in self.finished:
                best_by_text.setdefault(beam.text, beam)
            self.finished = list(best_by_text.values())
        del self.finished[self.num_seqs :]
        if not can_continue:
            return True
        if len(self.finished) < self.num_seqs:
            return False
        if params.early_stopping is True:
            return True
        # With "never", assume the length that would give the best running beam its best score.
        gains_from_length = params.early_stopping == "never" and params.length_penalty > 0
        best_length = params.max_tokens if gains_from_length else None
        return policy.score(self._beams[0], best_length) <= policy.score(self.finished[-1])

    def _rank(self, beam: Hypothesis) -> tuple[bool, float]:
        """Return a sort key. Under a grammar, any complete output beats a truncated one."""
        is_valid = beam.finish_reason == "stop" or not self._policy.empty_hypothesis.grammar
        return is_valid, self._policy.score(beam)

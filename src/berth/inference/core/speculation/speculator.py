"""Decides which requests get draft tokens, from which proposer, and how many."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from berth.inference.core.scheduler_request import ScheduledRequest, SchedulerRequest
from berth.inference.core.speculation.account import Account
from berth.inference.core.speculation.costs import MAX_SMALL_BACKLOG
from berth.inference.core.speculation.proposer import MAX_DRAFT_LEN, Draft, Proposer
from berth.inference.core.step_time import Span, StepTimeModel
from berth.inference.executor_interface import ForwardBatch
from berth.inference.sampling.sampling_strategy import SpeculativeStrategy

_MIN_CHANCE = 0.2  # Below this, a token's gain is within the error of the predicted times.


@dataclass(slots=True)
class _StepPlan:
    """The predicted time and output of the next step, with the drafts that it has so far."""

    seconds: float
    num_tokens: float
    num_free_rows: int
    spans: dict[SchedulerRequest, list[Span]]
    verify_seconds: float  # The target model's part of `seconds`.
    row_seconds: float = 0  # What one more draft token adds to it.

    def compute_gain(self, chance: float) -> float:
        """Return the seconds saved by verifying a token that has this chance of being output."""
        if chance < _MIN_CHANCE:
            return 0
        return chance * self.seconds / self.num_tokens - self.row_seconds


class Speculator:
    """Adds draft tokens to a step for as long as each raises its predicted tokens per second.

    In each step, the engine calls `propose` before scheduling, `predict_step` after it, and
    `observe` at the end. Timing decides only what is proposed, and so never changes the output.
    """

    def __init__(
        self,
        proposers: Sequence[Proposer],
        max_batch_tokens: int,
        step_time: StepTimeModel,
        clock: Callable[[], float] | None,
    ) -> None:
        """Take the proposers, cheapest first. Without a clock, they are taken to cost nothing."""
        self._accounts = [Account(proposer) for proposer in proposers]
        self._max_batch_tokens, self._clock = max_batch_tokens, clock or (lambda: 0.0)
        self._step_time = step_time
        self._sources: dict[int, Account] = {}  # Where each request's latest draft came from.
        # These describe the current step.
        self._strategies: Mapping[SchedulerRequest, SpeculativeStrategy] = {}
        self._lengths: dict[SchedulerRequest, int] = {}  # Each sequence's length before the step.
        self._seconds = 0.0
        self._plain_seconds = 0.0  # The time of the latest step that allowed drafts, without any.

    def propose(
        self,
        running: Sequence[SchedulerRequest],
        strategies: Mapping[SchedulerRequest, SpeculativeStrategy],
    ) -> None:
        """Fill the empty `draft_token_ids` of the running requests that have these strategies."""
        self._strategies, self._lengths = strategies, {}
        if strategies and (plan := self._plan_step(running)):
            drafts = [
                Draft(request, request.draft_token_ids, metadata)
                for request, strategy in strategies.items()
                if (metadata := strategy.begin_draft())
            ]
            self._lengths = {d.request: len(d.request.sequences[0].token_ids) for d in drafts}
            accounts = [each for each in self._accounts if each.may_propose(self._plain_seconds)]
            offers = [self._make_offers(account, drafts, plan) for account in accounts]
            for index, account in enumerate(accounts):
                remaining = [draft for draft in offers[index] if not draft.token_ids]
                rivals = {d: gain for later in offers[index + 1 :] for d, gain in later.items()}
                self._extend_drafts(account, remaining, rivals, plan)

    def predict_step(self, batch: ForwardBatch, scheduled: Sequence[ScheduledRequest]) -> None:
        """Note the step's cost. Unlike a measurement, a prediction blames no draft for a stall."""
        spans = [span for each in scheduled for span in each.spans]
        self._seconds = self._step_time.predict(spans, len(batch.logits_indices))

    def observe(self, batch: ForwardBatch, scheduled: Sequence[ScheduledRequest]) -> None:
        """Learn from a step whose tokens have been added to their sequences."""
        seconds = self._seconds
        saved, step_seconds = dict.fromkeys(self._accounts, 0.0), self._plain_seconds
        num_seqs, row_seconds = sum(len(each.chunks) for each in scheduled), 0.0
        if self._lengths and (num_extra_rows := len(batch.input_ids) - num_seqs):
            row_seconds = (seconds - step_seconds) / num_extra_rows
        for each in scheduled:
            request, length = each.request, self._lengths.get(each.request)
            if not length or not (token_ids := request.sequences[0].token_ids[length:]):
                continue
            for account in self._accounts:
                account.record_tokens(request, token_ids)
            if source := self._sources.get(request.id):
                saved[source] += (len(token_ids) - 1) * step_seconds / num_seqs
                saved[source] -= (each.num_tokens - 1) * row_seconds
        for account in self._accounts:
            start = self._clock()
            account.proposer.observe(batch, scheduled)
            account.end_step(seconds, saved[account] - (self._clock() - start), step_seconds)

    def remove_request(self, request_id: int) -> None:
        self._sources.pop(request_id, None)
        for account in self._accounts:
            account.proposer.remove_request(request_id)
            account.acceptance.remove_request(request_id)

    def _plan_step(self, running: Sequence[SchedulerRequest]) -> _StepPlan | None:
        """Describe the step without drafts, unless it has no room for any."""
        seqs = [seq for request in running for seq in request.sequences]
        num_free_rows = self._max_batch_tokens - sum(seq.num_uncomputed for seq in seqs)
        if num_free_rows <= 0:
            return None
        # A hybrid model repeats the tokens of a partly accepted draft, which is a cost of drafts.
        plain = [(len(seq.token_ids) - 1, 1) for seq in seqs]
        self._plain_seconds = self._step_time.predict(plain, len(seqs))
        spans = {r: [(s.num_computed, s.num_uncomputed) for s in r.sequences] for r in running}
        seconds = self._plain_seconds
        if num_free_rows < self._max_batch_tokens - len(seqs):
            seconds = self._step_time.predict(chain(*spans.values()), len(seqs))
        plan = _StepPlan(seconds, len(seqs), num_free_rows, spans, seconds)
        self._predict_next_rows(plan, self._strategies)
        return plan

    def _predict_next_rows(self, plan: _StepPlan, requests: Collection[SchedulerRequest]) -> None:
        """Set the plan's time for a row, supposing that each of these drafts gains a token."""
        spans, num_logits_rows = [], 0
        for request, request_spans in plan.spans.items():
            num_drafts = len(request.draft_token_ids) + (request in requests)
            spans += [(start, length + num_drafts) for start, length in request_spans]
            num_logits_rows += len(request_spans) + num_drafts
        seconds = self._step_time.predict(spans, num_logits_rows)
        plan.row_seconds = max(0, seconds - plan.verify_seconds) / len(requests)

    def _make_offers(
        self, account: Account, drafts: list[Draft], plan: _StepPlan
    ) -> dict[Draft, float]:
        """Return the drafts that a proposer should start, each with its first token's gain."""
        if not account.proposer.runs_model:
            return dict.fromkeys(drafts, 0.0)
        offers, has_prefill = {}, False
        pass_seconds = account.cost.get_pass_seconds(len(drafts))
        for draft in drafts:
            chance = account.acceptance.predict(draft.request.id)
            if (gain := plan.compute_gain(chance) - pass_seconds / len(drafts)) <= 0:
                continue
            if (backlog := account.proposer.count_backlog(draft.request)) is None:
                continue
            if backlog > MAX_SMALL_BACKLOG:
                if has_prefill or not account.may_prefill(draft.request, backlog, gain):
                    continue
                has_prefill = True
            offers[draft] = gain
        return offers

    def _extend_drafts(
        self, account: Account, drafts: list[Draft], rivals: Mapping[Draft, float], plan: _StepPlan
    ) -> None:
        """Grow drafts one token at a time. Leave a draft empty if a later proposer offers more."""
        proposer, acceptance = account.proposer, account.acceptance
        survival = dict.fromkeys(drafts, 1.0)  # The chance that all of a draft is accepted.
        while survival and plan.num_free_rows and self._is_worth_a_pass(account, survival, plan):
            drafts, start = [*survival], self._clock()
            backlogs = [
                (not d.token_ids and proposer.count_backlog(d.request)) or 0 for d in drafts
            ]
            for draft, token in zip(drafts, proposer.propose(drafts), strict=True):
                chance, request = survival.pop(draft), draft.request
                if token is None:
                    continue
                account.proposed.setdefault(request, []).append(token)
                chance *= acceptance.predict(request.id, token.confidence)
                min_gain = 0 if draft.token_ids else rivals.get(draft, 0)
                if not plan.num_free_rows or plan.compute_gain(chance) <= min_gain:
                    continue
                if metadata := self._strategies[request].extend_draft(token.token_id):
                    draft.token_ids.append(token.token_id)
                    draft.metadata, self._sources[request.id] = metadata, account
                    plan.seconds += plan.row_seconds
                    plan.verify_seconds += plan.row_seconds
                    plan.num_tokens += chance
                    plan.num_free_rows -= 1
                    if len(draft.token_ids) < MAX_DRAFT_LEN:
                        survival[draft] = chance
            account.record_pass(backlogs, self._clock() - start)
            plan.seconds += account.cost.get_pass_seconds(len(drafts))
            if survival:
                self._predict_next_rows(plan, [draft.request for draft in survival])

    def _is_worth_a_pass(
        self, account: Account, survival: Mapping[Draft, float], plan: _StepPlan
    ) -> bool:
        if not account.proposer.runs_model:
            return True
        gain = sum(
            max(0, plan.compute_gain(chance * account.acceptance.predict(draft.request.id)))
            for draft, chance in survival.items()
        )
        return gain > account.cost.get_pass_seconds(len(survival))

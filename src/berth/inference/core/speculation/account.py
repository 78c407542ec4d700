"""One proposer's record, and the budget that bounds the time that it can lose."""

from collections.abc import Sequence

from berth.inference.core.scheduler_request import SchedulerRequest
from berth.inference.core.speculation.acceptance import AcceptanceModel
from berth.inference.core.speculation.costs import MAX_SMALL_BACKLOG, ProposalCost
from berth.inference.core.speculation.proposer import DraftToken, Proposer

# A proposer may lose this share of the engine's time. An engine has at most two proposers.
_ALLOWANCE = 0.0125
_OVERDRAFT_STEPS = 4  # A run of bad luck may cost this many decoding steps beyond the allowance.
_MAX_CREDIT_STEPS = 32  # Older savings than these do not pay for later losses.
_TRIAL_STEPS = 6  # About what it costs to learn that a proposer is of no use, besides its prefill.
_HORIZON_TOKENS = 128  # A prefill must pay for itself within this many tokens of output.


class Account:
    """Keeps the balance of the seconds that a proposer has saved and spent.

    Predictions decide what is worth proposing. The balance stops a proposer whose predictions are
    wrong, until its allowance has covered the loss.

    Attributes:
        proposed: Each request's tokens in this step, with any last one that was not worth a row.
    """

    def __init__(self, proposer: Proposer) -> None:
        self.proposer = proposer
        self.acceptance, self.cost = AcceptanceModel(), ProposalCost()
        self.proposed: dict[SchedulerRequest, list[DraftToken]] = {}
        self._balance = 0.0
        self._prefill_seconds = 0.0  # The latest prefill, which needs time to pay for itself.
        self._idle_seconds = 0.0

    def may_propose(self, step_seconds: float) -> bool:
        return self._balance + self._prefill_seconds >= -_OVERDRAFT_STEPS * step_seconds

    def may_prefill(self, request: SchedulerRequest, backlog: int, gain_per_token: float) -> bool:
        """Return whether there is credit for a long backlog, and output left to repay it."""
        num_left = len(request.prompt_token_ids) + request.max_tokens
        num_left -= len(request.sequences[0].token_ids)
        gain = gain_per_token * min(num_left, _HORIZON_TOKENS)
        return self._balance >= 0 and gain > self.cost.get_backlog_seconds(backlog)

    def record_pass(self, backlogs: list[int], seconds: float) -> None:
        self.cost.record(backlogs, seconds)
        self._balance -= seconds
        if max(backlogs) > MAX_SMALL_BACKLOG:
            self._prefill_seconds = seconds

    def record_tokens(self, request: SchedulerRequest, token_ids: Sequence[int]) -> None:
        """Check what was proposed against a step's output, whether it was verified or not."""
        outcomes = []
        for token, token_id in zip(self.proposed.get(request, ()), token_ids, strict=False):
            outcomes.append((token.confidence, token.token_id == token_id))
            if token.token_id != token_id:
                break
        self.acceptance.record(request.id, outcomes)

    def end_step(self, seconds: float, saved_seconds: float, step_seconds: float) -> None:
        """Add a step's allowance and savings. After a long rest, give the proposer a new trial."""
        self._balance += _ALLOWANCE * seconds + saved_seconds
        if step_seconds:
            limit = _MAX_CREDIT_STEPS * step_seconds + self._prefill_seconds
            self._balance = min(self._balance, limit)
        self._idle_seconds = 0 if self.proposed else self._idle_seconds + seconds
        self.proposed = {}
        trial_seconds = _TRIAL_STEPS * step_seconds + self._prefill_seconds
        if self._balance >= 0 and _ALLOWANCE * self._idle_seconds > trial_seconds:
            self.acceptance, self.cost, self._idle_seconds = AcceptanceModel(), ProposalCost(), 0

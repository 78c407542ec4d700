"""A sequence's position in the grammar that constrains it."""

import time

from llguidance import LLMatcher

# An ambiguous grammar slows with each token, within llguidance's limits, and stalls the batch.
# An ordinary mask takes at most a few milliseconds, but may once in a while take much longer.
MAX_MEAN_MASK_SECONDS = 0.025
MAX_EXCESS_MASK_SECONDS = 0.5


class GrammarError(Exception):
    """The grammar is too slow, has exceeded llguidance's limits, or allows no next token."""


class _MaskBudget:
    """A token bucket of CPU time, which all the sequences of a request share."""

    def __init__(self) -> None:
        self._excess_seconds = 0.0

    def charge(self, seconds: float) -> None:
        """Record the time of one mask. Raises `GrammarError` if recent masks have been too slow."""
        self._excess_seconds = max(0, self._excess_seconds + seconds - MAX_MEAN_MASK_SECONDS)
        if self._excess_seconds > MAX_EXCESS_MASK_SECONDS:
            raise GrammarError("it takes too long to find the next tokens")


class GrammarState:
    """A grammar's state after some tokens. It acts as an immutable value, so beams can share it.

    Advancing is lazy: the parent's matcher is copied only when the new state is first used. A beam
    that is discarded before then costs nothing.
    """

    __slots__ = ("_budget", "_matcher", "_pending_token_id")

    def __init__(
        self,
        matcher: LLMatcher,
        pending_token_id: int | None = None,
        budget: _MaskBudget | None = None,
    ) -> None:
        self._budget = budget or _MaskBudget()
        self._matcher = matcher  # While a token is pending, this is the parent's matcher.
        self._pending_token_id = pending_token_id

    def advance(self, token_id: int) -> "GrammarState":
        """Return the state after one more token."""
        return GrammarState(self._get_own_matcher(), token_id, self._budget)

    def compute_bitmask(self) -> bytes:
        """Return a bit for each token, lowest first, that is set if the token may come next."""
        start_time = time.thread_time()
        matcher = self._get_own_matcher()
        bitmask = matcher.compute_bitmask()
        if matcher.is_error():
            is_stuck = matcher.get_error().startswith("NoExtension")
            raise GrammarError("it allows no next token" if is_stuck else "it is too complex")
        self._budget.charge(time.thread_time() - start_time)
        return bitmask

    def _get_own_matcher(self) -> LLMatcher:
        if self._pending_token_id is not None:
            self._matcher = self._matcher.deep_copy()
            self._matcher.consume_token(self._pending_token_id)
            self._pending_token_id = None
        return self._matcher

"""A sequence's position in the grammar that constrains it."""

import time

from llguidance import LLMatcher

# An ambiguous grammar can slow with each token, within llguidance's limits, and stall the batch.
MAX_MASK_CPU_SECONDS = 0.25


class GrammarError(Exception):
    """The grammar is too slow, has exceeded llguidance's limits, or allows no next token."""


class GrammarState:
    """A grammar's state after some tokens. It acts as an immutable value, so beams can share it.

    Advancing is lazy: the parent's matcher is copied only when the new state is first used. A beam
    that is discarded before then costs nothing.
    """

    __slots__ = ("_matcher", "_pending_token_id")

    def __init__(self, matcher: LLMatcher, pending_token_id: int | None = None) -> None:
        self._matcher = matcher  # While a token is pending, this is the parent's matcher.
        self._pending_token_id = pending_token_id

    def advance(self, token_id: int) -> "GrammarState":
        """Return the state after one more token."""
        return GrammarState(self._get_own_matcher(), token_id)

    def compute_bitmask(self) -> bytes:
        """Return a bit for each token, lowest first, that is set if the token may come next."""
        deadline = time.thread_time() + MAX_MASK_CPU_SECONDS
        matcher = self._get_own_matcher()
        bitmask = matcher.compute_bitmask()
        if matcher.is_error():
            raise GrammarError(matcher.get_error().partition("\n")[0])
        if time.thread_time() > deadline:
            raise GrammarError("it takes too long to find the next tokens")
        return bitmask

    def _get_own_matcher(self) -> LLMatcher:
        if self._pending_token_id is not None:
            self._matcher = self._matcher.deep_copy()
            self._matcher.consume_token(self._pending_token_id)
            self._pending_token_id = None
        return self._matcher

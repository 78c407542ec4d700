"""Where a partial answer stands in its grammar."""

from llguidance import LLMatcher


class GrammarFailed(Exception):
    """The grammar has outgrown its limits, or leaves no way on."""


class GrammarState:
    """It is never changed, so beams branch from it. One that is dropped unread costs nothing."""

    __slots__ = ("_matcher", "_unread")

    def __init__(self, matcher: LLMatcher, unread: int | None = None) -> None:
        self._matcher = matcher  # its parent's, while there is an unread token
        self._unread = unread

    def after(self, token: int) -> "GrammarState":
        return GrammarState(self._own_matcher(), token)

    def allowed(self) -> bytes:
        """A bit for each token, the lowest first."""
        matcher = self._own_matcher()
        bits = matcher.compute_bitmask()
        if matcher.is_error():
            raise GrammarFailed(matcher.get_error().partition("\n")[0])
        return bits

    def _own_matcher(self) -> LLMatcher:
        if self._unread is not None:
            self._matcher = self._matcher.deep_copy()
            self._matcher.consume_token(self._unread)
            self._unread = None
        return self._matcher

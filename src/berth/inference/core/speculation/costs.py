"""What a proposer costs on this machine, measured while the engine runs."""

from collections import deque
from statistics import median_low

_NUM_SAMPLES = 5  # Each time is the median of this many, which ignores a call that was interrupted.
MAX_SMALL_BACKLOG = 24  # A pass with no longer backlogs than this counts as an ordinary one.


class ProposalCost:
    """The time of one call of a proposer, and of each token of backlog. Each starts at 0."""

    def __init__(self) -> None:
        self._pass_seconds: dict[int, deque[float]] = {}  # For each power of two of drafts.
        self._token_seconds: deque[float] = deque(maxlen=_NUM_SAMPLES)

    def get_pass_seconds(self, num_drafts: int) -> float:
        """Return the time for this many drafts, or else for the most below it that have one."""
        for size in range(num_drafts.bit_length(), 0, -1):
            if len(samples := self._pass_seconds.get(size, ())) > 1:
                return median_low(samples)
        return 0.0

    def get_backlog_seconds(self, num_tokens: int) -> float:
        return num_tokens * median_low(self._token_seconds) if self._token_seconds else 0.0

    def record(self, backlogs: list[int], seconds: float) -> None:
        """Record a call, given the backlog of each of its drafts."""
        if max(backlogs) > MAX_SMALL_BACKLOG:
            self._token_seconds.append(seconds / sum(backlogs))
        else:
            size = len(backlogs).bit_length()
            self._pass_seconds.setdefault(size, deque(maxlen=_NUM_SAMPLES)).append(seconds)

"""How often a proposer's tokens turn out to be the target model's, measured as requests run."""

from dataclasses import dataclass

_NUM_BINS = 10
_PRIOR_RATE = 0.7  # It is high enough that a proposer with no record is tried.
_PRIOR_WEIGHT = 4.0  # A prior counts as this many tokens.
_REQUEST_PRIOR_WEIGHT = 16.0
_DECAY = 0.99  # For each token, so that the latest hundred or so count.
_REQUEST_DECAY = 0.97  # For each step, so that a request without drafts returns to the average.


@dataclass(slots=True)
class _Ratio:
    """A ratio of two decaying sums, which is drawn toward a prior while they are small."""

    numerator: float = 0
    denominator: float = 0

    def add(self, numerator: float, denominator: float, decay: float) -> None:
        self.numerator = decay * self.numerator + numerator
        self.denominator = decay * self.denominator + denominator

    def get(self, prior: float, weight: float) -> float:
        return (self.numerator + weight * prior) / (self.denominator + weight)


class AcceptanceModel:
    """Predicts the chance that a token is accepted, if the tokens before it are.

    It measures the rate for each range of confidence over all requests, and for each request a
    factor by which its text is easier or harder than that.
    """

    def __init__(self) -> None:
        self._rate = _Ratio()
        self._bins = [_Ratio() for _ in range(_NUM_BINS)]
        self._factors: dict[int, _Ratio] = {}

    def predict(self, request_id: int, confidence: float | None = None) -> float:
        """Return the chance for a token, or without a confidence, for one yet to be proposed."""
        if confidence is None:
            chance = self._rate.get(_PRIOR_RATE, _PRIOR_WEIGHT)
        else:
            chance = self._calibrate(confidence)
        if factor := self._factors.get(request_id):
            chance *= factor.get(1, _REQUEST_PRIOR_WEIGHT * _PRIOR_RATE)
        return min(chance, 1)

    def record(self, request_id: int, outcomes: list[tuple[float, bool]]) -> None:
        """Record a step: each checked token's confidence, and whether it was right."""
        num_expected = sum(self._calibrate(confidence) for confidence, _ in outcomes)
        num_right = sum(is_right for _, is_right in outcomes)
        self._factors.setdefault(request_id, _Ratio()).add(num_right, num_expected, _REQUEST_DECAY)
        for confidence, is_right in outcomes:
            self._rate.add(is_right, 1, _DECAY)
            self._get_bin(confidence).add(is_right, 1, _DECAY)

    def remove_request(self, request_id: int) -> None:
        self._factors.pop(request_id, None)

    def _calibrate(self, confidence: float) -> float:
        return self._get_bin(confidence).get(confidence, _PRIOR_WEIGHT)

    def _get_bin(self, confidence: float) -> _Ratio:
        return self._bins[min(int(confidence * _NUM_BINS), _NUM_BINS - 1)]

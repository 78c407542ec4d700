"""Predicts how long a step takes, from a model that is fitted to the steps measured so far."""

import math
from collections.abc import Iterable, Sequence
from operator import mul

from berth.protocol.engine_limits import GPU_MAX_NUM_BATCHED_TOKENS

Span = tuple[int, int]  # One sequence's part of a step: its first position, and its token count.

# These standard deviations are of logarithms, so 0.1 means about 10%.
_TIMING_NOISE = 0.1  # One measurement's error.
_SPEED_DRIFT = 0.03  # The change in the whole machine's speed from one step to the next.
_SPEED_UNCERTAINTY = 3.0  # The prior's error in the scale that all costs share.
_COST_UNCERTAINTY = 0.8  # The prior's error in one cost, relative to the others.
_STEPS_PER_FORGETTING = 100  # So often, the filter regains 1% of the prior's uncertainty.
_OUTLIER_DEVIATIONS = 2.0
_MAX_OUTLIERS_IN_A_ROW = 3


class StepTimeModel:
    """A step's time, as a sum of costs that are learned while the engine runs.

    The costs are a fixed one for reading the weights, and one for each token, row of logits, pair
    of a query and a key, and cached position that is read. A token's cost is separate in each
    range of batch sizes: the 2nd token, the 3rd and 4th, the 5th to 8th, and so on. The curve can
    therefore be flat while a step is memory-bound, or steep while each token loads other experts.
    On a GPU, a step with a prefill also pays for launching kernels, as it replays no CUDA graph.

    An extended Kalman filter estimates the costs' logarithms. That keeps every cost positive, so
    more work never predicts less time. It also tells a change in the machine's speed, which scales
    all costs, from an error in one of them.

    Before any step is measured, the predictions have typical ratios but an arbitrary scale.
    """

    def __init__(self, max_num_batched_tokens: int, sliding_window: int | None = None) -> None:
        self.num_measured_steps = 0
        self.max_measured_tokens = 0  # The size of the largest step that it has learned from.
        self._window = sliding_window or 0
        self._is_gpu = max_num_batched_tokens >= GPU_MAX_NUM_BATCHED_TOKENS
        self._range_starts = [2**i for i in range((max_num_batched_tokens - 1).bit_length())]
        self._num_outliers = 0  # The length of the current run, negative if its steps were fast.

        # The prior is in units of one token's arithmetic. A device's token budget is about 20
        # times the number of tokens whose arithmetic takes as long as reading the weights.
        weights = max(12, max_num_batched_tokens / 20)
        tokens = [0.4 if start < weights / 2 else 1 for start in self._range_starts]
        logits_row, pair, cached_position = 0.15, 1 / 3000, weights / 20_000
        launches = 4 * weights
        prior = [*tokens, weights, launches, logits_row, pair, pair, cached_position]
        self._costs: list[float] = [cost * 1e-3 for cost in prior]  # In seconds.

        # Tokens in neighboring ranges have similar costs.
        def correlate(i: int, j: int) -> float:
            return 0.8 ** abs(i - j) if max(i, j) < len(tokens) else float(i == j)

        indices = range(len(prior))
        self._prior_covariance = [
            [_COST_UNCERTAINTY**2 * correlate(i, j) for j in indices] for i in indices
        ]
        self._covariance = [
            [value + _SPEED_UNCERTAINTY**2 for value in row] for row in self._prior_covariance
        ]

    def predict(self, spans: Iterable[Span], num_logits_rows: int) -> float:
        """Return the seconds that a step would take."""
        return float(sum(map(mul, self._costs, self._count_work(spans, num_logits_rows))))

    def observe(self, spans: Sequence[Span], num_logits_rows: int, seconds: float) -> None:
        """Learn from a step that took `seconds`."""
        self.num_measured_steps += 1
        # The first step also pages in the weights or compiles kernels.
        if self.num_measured_steps == 1 or seconds <= 0:
            return
        self.max_measured_tokens = max(self.max_measured_tokens, sum(n for _, n in spans))
        if self.num_measured_steps % _STEPS_PER_FORGETTING == 0:
            self._forget(0.01)
        parts = list(map(mul, self._costs, self._count_work(spans, num_logits_rows)))
        predicted = sum(parts)
        error, gradient = math.log(seconds / predicted), [part / predicted for part in parts]

        # One slow step is probably noise, and has a limited effect. Several surprises in the same
        # direction mean that something has changed, most likely the machine's speed.
        drift = _SPEED_DRIFT**2
        direction, variance = self._project(gradient, drift)
        limit, sign = _OUTLIER_DEVIATIONS * math.sqrt(variance), 1 if error > 0 else -1
        run_length = max(0, sign * self._num_outliers) + 1 if abs(error) > limit else 0
        if run_length == _MAX_OUTLIERS_IN_A_ROW:
            self._forget(0.1)
            drift, run_length = _SPEED_UNCERTAINTY**2, 0
            direction, variance = self._project(gradient, drift)
        elif run_length:
            error = sign * limit
        self._num_outliers = sign * run_length

        for i, row in enumerate(self._covariance):
            gain = direction[i] / variance
            self._costs[i] *= math.exp(gain * error)
            row[:] = [value + drift - gain * d for value, d in zip(row, direction, strict=True)]

    def _project(self, gradient: list[float], drift: float) -> tuple[list[float], float]:
        """Return each cost's covariance with a measurement, and the measurement's variance.

        `drift` is the variance of the change in speed since the last step. It adds to every entry
        of the covariance, and the gradient sums to 1.
        """
        direction = [sum(map(mul, row, gradient)) + drift for row in self._covariance]
        return direction, sum(map(mul, gradient, direction)) + _TIMING_NOISE**2

    def _forget(self, share: float) -> None:
        """Regain a share of the prior's uncertainty, so that the fit can follow a change."""
        for row, prior_row in zip(self._covariance, self._prior_covariance, strict=True):
            row[:] = [a + share * (b - a) for a, b in zip(row, prior_row, strict=True)]

    def _count_work(self, spans: Iterable[Span], num_logits_rows: int) -> list[float]:
        """Return how many times a step pays each cost."""
        num_tokens = num_cached = num_seqs = 0
        num_pairs = num_window_pairs = 0.0
        for start, length in spans:
            mean_context = start + (length + 1) / 2
            num_seqs += 1
            num_tokens += length
            num_cached += start
            num_pairs += length * mean_context
            num_window_pairs += length * min(mean_context, self._window)
        tokens = [min(max(num_tokens - start, 0), start) for start in self._range_starts]
        is_eager = self._is_gpu and num_tokens > num_seqs
        return [*tokens, 1, is_eager, num_logits_rows, num_pairs, num_window_pairs, num_cached]

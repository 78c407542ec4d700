"""Simulated machines, which give a step's time without running or timing anything."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """A model on a device. The costs are in seconds, and the defaults resemble a 360M model.

    The formula is not the one that `StepTimeModel` fits: memory traffic and arithmetic overlap.
    """

    weights: float = 10e-3
    token: float = 0.8e-3
    pair: float = 0.6e-6
    cached_position: float = 1e-6
    experts: float = 0  # Reading all experts, of which each token chooses an eighth.
    prefill_launch: float = 0  # What a step costs if it cannot replay a CUDA graph.

    def time_step(self, spans, num_logits_rows):
        num_tokens = sum(length for _, length in spans)
        weights = self.weights + self.experts * (1 - (7 / 8) ** num_tokens)
        seconds = math.hypot(weights, self.token * (num_tokens + 0.15 * num_logits_rows))
        for start, length in spans:
            num_pairs = length * (start + length / 2)
            seconds += math.hypot(self.cached_position * start, self.pair * num_pairs)
        return seconds + self.prefill_launch * (num_tokens > len(spans))


MACHINES = {
    "small model": Machine(),
    "large model": Machine(weights=80e-3, token=6e-3, pair=1.5e-6, cached_position=3e-6),
    "slow arithmetic": Machine(token=2.5e-3, pair=1.2e-6),
    "many cores": Machine(weights=3e-3, token=0.05e-3, pair=0.04e-6, cached_position=0.3e-6),
    "experts": Machine(experts=100e-3, token=2e-3),
}

"""Phi-3 and Phi-4."""

import random

from tests.support.variants.definitions import Converted, Random, rope


def longrope(trained_len, num_pairs, **more):
    rng = random.Random(1)
    factors = {
        f"{kind}_factor": [rng.uniform(1, 8) for _ in range(num_pairs)]
        for kind in ("short", "long")
    }
    lengths = {"original_max_position_embeddings": trained_len, "max_position_embeddings": 8192}
    return rope("longrope", **factors, **more) | lengths


RANDOM = {
    "phi3": Random(
        "phi3",
        {"head_dim": 12, "sliding_window": 50, "partial_rotary_factor": 0.5, "pad_token_id": 0},
    ),
}
CONVERTED = {
    "phi3-long": Converted(
        "phi3", longrope(128, 12, partial_rotary_factor=0.75), "IQ4_NL", "IQ4_NL"
    ),
    "phi3-short": Converted("phi3", longrope(2048, 16), "Q5_0", "Q5_0"),
    "phi3-window": Converted(
        "phi3", {"sliding_window": 21}, llama_cpp_difference="It ignores the window."
    ),
}

"""Against the C executor's selection, which is checked against transformers'."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from berth.inference.executor_interface import (
    LogitsFilters,
    RandomSample,
    SamplingMetadata,
    SuppressionMask,
)
from berth.inference.executors.cpu import sampler as on_cpu
from berth.inference.executors.torch.sampler import sample_tokens
from tests.support.engines import DEVICE

SIZE = 3001


def mixed_queries(count):
    draw = random.Random(0)

    def some(most):
        return draw.sample(range(SIZE), draw.randrange(most))

    def maybe(make):
        return make() if draw.random() < 0.5 else None

    def filters():
        biased, penalties = some(4), [draw.choice(p) for p in ([1, 1.3], [0, 0.5], [0, -0.2])]
        return LogitsFilters(
            biased, [3.0] * len(biased), *penalties, some(900), some(900), some(50) * 2
        )

    def settings():
        limits = [draw.choice(p) for p in ([1e-300, 0.7, 2], [0, 1, 40], [1, 0.8, 0], [0, 0.1, 1])]
        return RandomSample(*limits, draw.random())

    def mask():
        ranges = draw.sample([(0, 700), (900, 901), (2990, None)], draw.randrange(3))
        return SuppressionMask(some(30), ranges, maybe(lambda: draw.choice([2000, 2980])))

    queries = []
    for _ in range(count):
        query = SamplingMetadata(
            random_sample=maybe(settings), filters=maybe(filters), mask=maybe(mask)
        )
        query.num_candidates = 1 if query.random_sample else draw.randint(1, 30)
        query.filter_logprobs, query.num_top_logprobs = draw.random() < 0.5, draw.randrange(4)
        query.logprob_token_ids = some(3)
        queries.append((draw.randrange(8), query))
    return queries


def test_a_mixed_batch():
    logits, queries = (
        np.random.default_rng(0).standard_normal((8, SIZE), np.float32) * 3,
        mixed_queries(300),
    )
    expected = on_cpu.sample_tokens(
        "portable", [logits[row] for row, _ in queries], [q for _, q in queries]
    )
    found = sample_tokens(torch.tensor(logits, device=DEVICE), queries, {})
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        for field in ("logprobs", "scores", "alternatives", "reported"):
            np.testing.assert_allclose(getattr(ours, field), getattr(theirs, field), atol=2e-5)


def test_nothing_but_one_transfer_waits_for_the_device():
    """Tensors on `meta` have no values, so any other look at one raises."""

    class Transfers(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if (options or {}).get("device") == torch.device("cpu") and arguments[0].is_meta:
                self.count += 1
                return torch.zeros(arguments[0].shape)
            return function(*arguments, **options or {})

    logits = torch.empty(8, SIZE, device="meta")
    with Transfers() as transfers, mock.patch("berth.inference.executors.torch.sampler._answers"):
        sample_tokens(logits, mixed_queries(40), {0: torch.empty(2, 3, 4, device="meta")})
    assert transfers.count == 1


@pytest.mark.parametrize("draw", [None, RandomSample(1, 5, 0.9, 0, 1 - 2**-53)])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_broken_row_gives_nothing_and_spares_the_rest(draw, poison):
    logits = torch.randn(2, 100, device=DEVICE)
    logits[0, 37] = poison
    bad, good = sample_tokens(
        logits, [(row, SamplingMetadata(random_sample=draw)) for row in (0, 1)], {}
    )
    assert (len(bad.token_ids), len(good.token_ids)) == (0, 1)

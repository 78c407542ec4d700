"""Sampling in PyTorch, against the CPU sampler, which is itself checked against transformers."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from berth.inference.executor_interface import (
    LogitsFilters,
    RandomSamplingParams,
    SamplingMetadata,
    SuppressionMask,
)
from berth.inference.executors.cpu import sampler as cpu_sampler
from berth.inference.executors.torch import sampler
from tests.support.engines import DEVICE

VOCAB_SIZE = 3001


def make_random_sampling_rows(count):
    """Make sampling metadata for 8 rows of logits, with every feature in random combinations."""
    rng = random.Random(0)

    def token_ids(limit):
        return rng.sample(range(VOCAB_SIZE), rng.randrange(limit))

    def maybe(make):
        return make() if rng.random() < 0.5 else None

    def make_filters():
        biased, penalties = token_ids(4), [rng.choice(p) for p in ([1, 1.3], [0, 0.5], [0, -0.2])]
        banned, prompt, output = token_ids(900), token_ids(900), token_ids(50) * 2
        bitmask = maybe(lambda: rng.randbytes(VOCAB_SIZE // 8 + 1))
        biases = [3.0] * len(biased)
        return LogitsFilters(biased, biases, *penalties, banned, prompt, output, bitmask)

    def make_sample():
        choices = ([1e-300, 0.7, 2], [0, 1, 40], [1, 0.8, 0], [0, 0.1, 1])
        return RandomSamplingParams(*map(rng.choice, choices), rng.random())

    def make_mask():
        ranges = rng.sample([(0, 700), (900, 901), (2990, None)], rng.randrange(3))
        return SuppressionMask(token_ids(30), ranges, maybe(lambda: rng.choice([2000, 2980])))

    def make_query():
        sample = maybe(make_sample)
        return SamplingMetadata(
            num_candidates=1 if sample else rng.randint(1, 30),
            random_sample=sample,
            filters=maybe(make_filters),
            apply_filters_to_logprobs=rng.random() < 0.5,
            num_top_logprobs=rng.randrange(4),
            mask=maybe(make_mask),
            logprob_token_ids=token_ids(3),
        )

    return [(rng.randrange(8), make_query()) for _ in range(count)]


def test_a_mixed_batch_matches_the_cpu_sampler():
    logits = np.random.default_rng(0).standard_normal((8, VOCAB_SIZE), np.float32) * 3
    sampling_rows = make_random_sampling_rows(300)
    rows = [logits[row] for row, _ in sampling_rows]
    expected = cpu_sampler.sample_tokens(
        "portable", rows, [metadata for _, metadata in sampling_rows]
    )
    actual = sampler.sample_tokens(torch.tensor(logits, device=DEVICE), sampling_rows, {})
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        for field in ("logprobs", "scores", "top_logprobs", "requested_logprobs"):
            np.testing.assert_allclose(getattr(ours, field), getattr(theirs, field), atol=2e-5)


def test_sampling_waits_for_the_device_only_once():
    """Tensors on the `meta` device have no values, so any other attempt to read one raises."""

    class TransferCounter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if (options or {}).get("device") == torch.device("cpu") and arguments[0].is_meta:
                self.count += 1
                return torch.zeros(arguments[0].shape)
            return function(*arguments, **options or {})

    logits = torch.empty(8, VOCAB_SIZE, device="meta")
    alignments = {0: torch.empty(2, 3, 4, device="meta")}
    with TransferCounter() as transfers, mock.patch.object(sampler, "_build_outputs"):
        sampler.sample_tokens(logits, make_random_sampling_rows(40), alignments)
    assert transfers.count == 1


@pytest.mark.parametrize("sample", [None, RandomSamplingParams(1, 5, 0.9, 0, 1 - 2**-53)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_row_gives_no_token_and_affects_no_other(sample, value):
    logits = torch.randn(2, 100, device=DEVICE)
    logits[0, 37] = value
    sampling_rows = [(row, SamplingMetadata(random_sample=sample)) for row in (0, 1)]
    assert [len(out.token_ids) for out in sampler.sample_tokens(logits, sampling_rows, {})] == [
        0,
        1,
    ]

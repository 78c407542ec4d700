import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from berth.inference.executor_interface import LogitsFilters, RandomSample, SamplingMetadata
from berth.inference.executors.cpu.sampler import sample_tokens
from tests.support import reference_kernels


def logits(size):
    return np.random.default_rng(size).standard_normal(size, np.float32) * 3


@pytest.mark.parametrize("size", [1, 17, 49152, 51865])
def test_ranks_and_normalises(instruction_set, size):
    row = logits(size)
    (found,) = sample_tokens(
        instruction_set, [row], [SamplingMetadata(num_candidates=130, num_top_logprobs=3)]
    )
    order = np.argsort(-row, kind="stable")[:130]
    assert found.token_ids == order.tolist()
    np.testing.assert_allclose(
        found.logprobs, np.log(reference_kernels.softmax(row.astype(float)))[order], atol=3e-6
    )
    assert found.top_logprobs == list(zip(found.token_ids, found.logprobs, strict=True))[:3]


def test_ties_go_to_the_lower_id(instruction_set):
    (found,) = sample_tokens(
        instruction_set, [np.zeros(100, np.float32)], [SamplingMetadata(num_candidates=3)]
    )
    assert found.token_ids == [0, 1, 2]


@pytest.mark.parametrize(
    "settings",
    [
        (1, 0, 1, 0),
        (0.5, 20, 1, 0),
        (1.5, 0, 0.8, 0),
        (1, 0, 1, 0.05),
        (2, 50, 0.7, 0.2),
        (1, 1, 1, 0),
    ],
)
def test_draws_follow_the_distribution_that_transformers_samples(instruction_set, settings):
    temperature, top_k, top_p, min_p = settings
    row, draws = logits(3001), 4000
    scores = torch.tensor(row)[None] / temperature
    for warper in (
        TopKLogitsWarper(top_k or len(row)),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0].numpy()

    # Evenly spaced draws hit each token in proportion, to within one.
    queries = [
        SamplingMetadata(random_sample=RandomSample(*settings, (i + 0.5) / draws))
        for i in range(draws)
    ]
    tokens = [
        found.token_ids[0] for found in sample_tokens(instruction_set, [row] * draws, queries)
    ]
    assert np.abs(np.bincount(tokens, minlength=len(row)) - expected * draws).max() < 1.01
    assert expected[tokens].all()


@pytest.mark.parametrize("uniform", [0, 1 - 2**-53])
@pytest.mark.parametrize("settings", [(1e-300, 0, 1, 0), (1, 0, 0, 0), (2, 0, 1, 1)])
def test_extreme_settings_choose_the_best(instruction_set, settings, uniform):
    row = logits(3001)
    (found,) = sample_tokens(
        instruction_set, [row], [SamplingMetadata(random_sample=RandomSample(*settings, uniform))]
    )
    assert found.token_ids == [row.argmax()]


def test_filters_change_the_choice_but_not_the_reported_logprob():
    row = np.array([4, -2, 3, 1, 9], np.float32)
    chosen = LogitsFilters(
        [3],
        [0.5],
        2,
        0.25,
        0.5,
        banned_token_ids=[4],
        prompt_token_ids=[0, 1],
        output_token_ids=[2, 2],
    )
    (found,) = sample_tokens(
        "portable", [row], [SamplingMetadata(num_candidates=5, filters=chosen)]
    )
    assert found.token_ids == [0, 3, 2, 1]
    assert found.scores == [4 / 2, 1 + 0.5, 3 / 2 - 0.25 - 2 * 0.5, -2 * 2]
    np.testing.assert_allclose(
        found.logprobs, np.log(reference_kernels.softmax(row))[found.token_ids], atol=2e-6
    )
    assert row.tolist() == [4, -2, 3, 1, 9]


@pytest.mark.parametrize("draw", [None, RandomSample(1, 5, 0.9, 0, 0.5)])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_broken_row_gives_nothing_and_spares_the_rest(instruction_set, draw, poison):
    broken = logits(100)
    broken[37] = poison
    bad, good = sample_tokens(
        instruction_set, [broken, logits(100)], [SamplingMetadata(random_sample=draw)] * 2
    )
    assert (len(bad.token_ids), len(good.token_ids)) == (0, 1)

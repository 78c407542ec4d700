"""Sampling on the CPU, against NumPy and transformers."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from berth.inference.executor_interface import LogitsFilters, RandomSamplingParams, SamplingMetadata
from berth.inference.executors.cpu.sampler import sample_tokens
from tests.support.numpy_kernels import softmax


def random_logits(size):
    return np.random.default_rng(size).standard_normal(size, np.float32) * 3


def sample_row(instruction_set, row, **fields):
    return sample_tokens(instruction_set, [row], [SamplingMetadata(**fields)])[0]


@pytest.mark.parametrize("size", [1, 17, 49152, 51865])
def test_candidates_are_the_best_tokens_with_their_logprobs(instruction_set, size):
    row = random_logits(size)
    output = sample_row(instruction_set, row, num_candidates=130, num_top_logprobs=3)
    best = np.argsort(-row, kind="stable")[:130]
    assert output.token_ids == best.tolist()
    np.testing.assert_allclose(output.logprobs, np.log(softmax(row.astype(float)))[best], atol=3e-6)
    assert output.top_logprobs == list(zip(output.token_ids, output.logprobs, strict=True))[:3]


@pytest.mark.parametrize("count", [1, 2, 5])
def test_few_candidates_are_found_in_any_part_of_a_row(instruction_set, count):
    row = random_logits(51865)
    row[:8192], row[[9000, 30000, 30001, 51864]] = -np.inf, [20, 21, 21, 21]
    output = sample_row(instruction_set, row, num_candidates=count)
    assert output.token_ids == np.argsort(-row, kind="stable")[:count].tolist()
    expected = np.log(softmax(row.astype(float))[output.token_ids])
    np.testing.assert_allclose(output.logprobs, expected, atol=3e-6)


def test_ties_go_to_the_lower_id(instruction_set):
    output = sample_row(instruction_set, np.zeros(100, np.float32), num_candidates=3)
    assert output.token_ids == [0, 1, 2]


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
def test_samples_follow_the_distribution_that_transformers_uses(instruction_set, settings):
    temperature, top_k, top_p, min_p = settings
    row, num_samples = random_logits(3001), 4000
    scores = torch.tensor(row)[None] / temperature
    for warper in (
        TopKLogitsWarper(top_k or len(row)),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0].numpy()

    # Evenly spaced uniform values hit each token in proportion, to within one.
    metadata = [
        SamplingMetadata(random_sample=RandomSamplingParams(*settings, (i + 0.5) / num_samples))
        for i in range(num_samples)
    ]
    outputs = sample_tokens(instruction_set, [row] * num_samples, metadata)
    token_ids = [output.token_ids[0] for output in outputs]
    assert np.abs(np.bincount(token_ids, minlength=len(row)) - expected * num_samples).max() < 1.01
    assert expected[token_ids].all()


@pytest.mark.parametrize(
    ("spread", "step", "top_k", "top_p"),
    [
        (1, 0, 0, 0.9),
        (1, 0, 40, 1),
        (1, 0, 9000, 0.5),
        (1e-4, 0, 5000, 1),
        (99, 0, 30000, 1),
        (1, 1, 10000, 1),
        (1, 100, 5, 0.5),
    ],
)
def test_a_large_row_is_cut_where_a_sort_would_cut_it(instruction_set, spread, step, top_k, top_p):
    """With a step, logits are rounded to it, so that thousands of them tie at the limit."""
    row, temperature = random_logits(40001) * np.float32(spread), 4 * spread
    row = np.round(row / step) * step if step else row
    row[8192:16384] = -np.inf
    ordered = np.sort(row)[::-1]
    limit = ordered[top_k - 1] if top_k else -np.inf
    weights = np.exp(np.where(row >= limit, row.astype(float), -np.inf) / temperature)
    if top_p < 1:
        limit = ordered[np.searchsorted(np.sort(weights)[::-1].cumsum(), top_p * weights.sum())]
    weights[row < limit] = 0
    ends = weights.cumsum() / weights.sum()
    # These draws fall in the middle of the least likely tokens that are kept, and of a few others.
    kept = np.flatnonzero(weights)
    token_ids = [*kept[np.argsort(row[kept])[:3]], *kept[:: len(kept) // 8]]
    for token_id in token_ids:
        uniform = ends[token_id] - weights[token_id] / weights.sum() / 2
        settings = RandomSamplingParams(temperature, top_k, top_p, 0, uniform)
        assert sample_row(instruction_set, row, random_sample=settings).token_ids == [token_id]


@pytest.mark.parametrize("uniform", [0, 1 - 2**-53])
@pytest.mark.parametrize("settings", [(1e-300, 0, 1, 0), (1, 0, 0, 0), (2, 0, 1, 1)])
def test_extreme_settings_choose_the_best_token(instruction_set, settings, uniform):
    row = random_logits(3001)
    output = sample_row(
        instruction_set, row, random_sample=RandomSamplingParams(*settings, uniform)
    )
    assert output.token_ids == [row.argmax()]


def test_filters_change_the_choice_but_not_the_logprobs_or_the_row():
    row = np.array([4, -2, 3, 1, 9], np.float32)
    filters = LogitsFilters(
        bias_token_ids=[3],
        bias_values=[0.5],
        repetition_penalty=2,
        presence_penalty=0.25,
        frequency_penalty=0.5,
        banned_token_ids=[4],
        prompt_token_ids=[0, 1],
        output_token_ids=[2, 2],
    )
    output = sample_row("portable", row, num_candidates=5, filters=filters)
    assert output.token_ids == [0, 3, 2, 1]
    assert output.scores == [4 / 2, 1 + 0.5, 3 / 2 - 0.25 - 2 * 0.5, -2 * 2]
    np.testing.assert_allclose(output.logprobs, np.log(softmax(row))[output.token_ids], atol=2e-6)
    assert row.tolist() == [4, -2, 3, 1, 9]


@pytest.mark.parametrize("size", [5, 20003])
def test_a_grammar_bans_exactly_the_tokens_of_its_clear_bits(size):
    row, allowed = random_logits(size), np.random.default_rng(0).random(size) < 0.5
    allowed[8:64], allowed[64:128], allowed[-1] = True, False, True
    bitmask = np.packbits(allowed, bitorder="little").tobytes()
    filters = LogitsFilters([0], [0.0], 1, 0, 0, [], [], [], bitmask)
    masked = SamplingMetadata(num_candidates=size, filters=filters, apply_filters_to_logprobs=True)
    plain, output = sample_tokens("portable", [row, row], [SamplingMetadata(), masked])
    assert sorted(output.token_ids) == np.flatnonzero(allowed).tolist()
    assert output.scores == output.logprobs and plain.token_ids == [row.argmax()]


@pytest.mark.parametrize("sample", [None, RandomSamplingParams(1, 5, 0.9, 0, 0.5)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_row_gives_no_token_and_affects_no_other(instruction_set, sample, value):
    broken, metadata = random_logits(100), [SamplingMetadata(random_sample=sample)] * 2
    broken[37] = value
    outputs = sample_tokens(instruction_set, [broken, random_logits(100)], metadata)
    assert [len(output.token_ids) for output in outputs] == [0, 1]

"""Beam search under transformers' and Whisper's rules. Integration tests compare it with both."""

import itertools
from functools import cache, partial

import numpy as np
import pytest

from berth.inference.core.engine import EngineCore
from berth.inference.executor_interface import SamplerOutput
from berth.inference.sampling.beam_search import BeamSearch
from berth.inference.sampling.params import SamplingParams
from berth.inference.sampling.policy import DecodingPolicy
from berth.inference.speech.decoding import WhisperBeamSearch
from tests.support.engines import FakeExecutor, final_outputs, make_request, run_requests

EOS = 0


@pytest.mark.parametrize("length_penalty", [0, 1, 2])
def test_a_search_as_wide_as_the_tree_finds_the_best_sequences(length_penalty):
    @cache
    def compute_logprobs(token_ids):
        logits = np.random.default_rng(token_ids).standard_normal(3)
        return logits - np.log(np.exp(logits).sum())

    def score(output):
        total = sum(compute_logprobs((1, *output[:i]))[token] for i, token in enumerate(output))
        return total / len(output) ** length_penalty

    outputs = [(*start, EOS) for n in range(4) for start in itertools.product((1, 2), repeat=n)]
    expected = sorted([*outputs, *itertools.product((1, 2), repeat=4)], key=score, reverse=True)[:5]

    params = {"num_beams": 32, "n": 5, "length_penalty": length_penalty}
    request = make_request([1], max_tokens=4, stop_token_ids=frozenset([EOS]), **params)
    engine = EngineCore(FakeExecutor(lambda token_ids: compute_logprobs(tuple(token_ids))), 64)
    found = final_outputs(run_requests(engine, [request])[0])
    assert [tuple(output.token_ids) for output in found] == expected
    assert [output.score for output in found] == pytest.approx(list(map(score, expected)), abs=1e-5)


def run_search(make_search, max_tokens=9, **params):
    """Search with two beams, in a tree where stopping early is likely but scores poorly.

    The log probability of the end token is -1.5 in the first two steps, and -0.1 from then on.
    """
    params = SamplingParams(max_tokens, num_beams=2, stop_token_ids=frozenset([EOS]), **params)
    policy = DecodingPolicy(params, [], lambda token_id, is_first: b"")
    search = make_search(policy)
    for step in itertools.count():
        logprobs = {1: -0.25, EOS: -1.5 if step < 2 else -0.1, 2: -8.0}
        token_ids, scores = zip(*sorted(logprobs.items(), key=lambda item: -item[1]), strict=True)
        outputs = [
            SamplerOutput(token_ids, scores, scores, []) for _ in search.make_sampling_rows()
        ]
        branches, _ = search.advance(outputs)
        if not branches:
            break
    return [list(beam.token_ids) for beam in search.finished]


def test_the_default_search_replaces_finished_beams_with_better_ones():
    assert run_search(BeamSearch) == [[1, 1, EOS], [1, 1, 1, EOS]]


def test_early_stopping_ends_the_search_once_enough_beams_have_finished():
    assert run_search(BeamSearch, early_stopping=True) == [[1, EOS], [EOS]]


def test_whispers_search_keeps_the_first_beams_to_finish():
    assert run_search(partial(WhisperBeamSearch, patience=1)) == [[EOS], [1, EOS]]


def test_patience_makes_whispers_search_wait_for_more_beams():
    finished = run_search(partial(WhisperBeamSearch, patience=1.5))
    assert finished == [[EOS], [1, EOS], [1, 1, EOS]]


@pytest.mark.parametrize(("patience", "max_tokens"), [(0.5, 9), (1, 1)])
def test_whispers_search_fills_up_with_unfinished_beams(patience, max_tokens):
    assert run_search(partial(WhisperBeamSearch, patience=patience), max_tokens) == [[EOS], [1]]

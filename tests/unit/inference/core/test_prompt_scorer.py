"""Prompt log probabilities in the engine core, on a fake executor."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.inference.core import prompt_scorer
from berth.inference.core.engine import EngineCore
from berth.protocol.engine_limits import MAX_NUM_SEQS
from tests.support.engines import FakeExecutor, final_outputs, make_request, run_requests

VOCAB_SIZE = 4
PROMPT = random.Random(0).choices(range(VOCAB_SIZE), k=100)


def compute_logits(token_ids):
    """Return logits that depend on every token. Some are equal, so that ranks have ties."""
    seed = hash(tuple(token_ids))
    return [(seed >> (8 * i)) % 16 / 4 for i in range(VOCAB_SIZE)]


class RecordingExecutor(FakeExecutor):
    def __init__(self, compute_logits):
        super().__init__(compute_logits)
        self.batches, self.num_scored = [], 0

    def execute_model(self, batch, sampling_rows):
        self.batches.append(batch)
        self.num_scored += sum(m.scored_token_id is not None for _, m in sampling_rows)
        return super().execute_model(batch, sampling_rows)


def make_engine(num_blocks=64, compute_logits=compute_logits, **options):
    return EngineCore(RecordingExecutor(compute_logits), num_blocks, **options)


def score(prompt, **params):
    return make_request(prompt, **{"max_tokens": 0, "prompt_logprobs": 1} | params)


def check_scores(request, scores):
    prompt, count = request.prompt_token_ids, request.params.prompt_logprobs
    assert [each.token_id for each in scores] == ([] if count is None else prompt[1:])
    for length, (token_id, logprob, rank, top) in enumerate(scores, 1):
        logits = np.array(compute_logits(prompt[:length]))
        expected = logits - np.logaddexp.reduce(logits)
        assert abs(logprob - expected[token_id]) < 1e-5
        assert rank == (logits >= logits[token_id]).sum()
        assert [i for i, _ in top] == np.argsort(-logits, kind="stable")[:count].tolist()


REQUESTS = st.builds(
    lambda length, tail, search, **params: make_request(PROMPT[:length] + tail, **search, **params),
    length=st.sampled_from([1, 2, 15, 16, 17, 32, 33, 48, 60]),
    tail=st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=3),
    search=st.sampled_from([{}, {"num_beams": 2}, {"n": 2, "temperature": 2}]),
    max_tokens=st.sampled_from([0, 1, 20]),
    prompt_logprobs=st.sampled_from([None, 0, 2, 2]),
    repetition_penalty=st.sampled_from([1, 3]),
    logit_bias=st.sampled_from([{}, {1: 2.0}]),
)


@settings(max_examples=60)
@given(
    requests=st.lists(REQUESTS, min_size=1, max_size=5),
    num_blocks=st.sampled_from([9, 64]),
    max_num_batched_tokens=st.sampled_from([7, 40]),
    max_num_scored_tokens=st.sampled_from([1, 5, 64]),
    max_speculative_batch_tokens=st.sampled_from([0, 12]),
)
def test_any_schedule_gives_the_right_scores_and_the_same_tokens(requests, **options):
    engine = make_engine(**options)
    results = run_requests(engine, requests) + run_requests(engine, requests)
    for request, outputs in zip(requests * 2, results, strict=True):
        check_scores(request, outputs[-1].prompt_logprobs)
        params = vars(request.params) | {"prompt_logprobs": None}
        (alone,) = run_requests(make_engine(), [make_request(request.prompt_token_ids, **params)])
        assert final_outputs(outputs) == final_outputs(alone)
    assert engine.scheduler.make_stats().num_used_blocks == 0


def test_a_preempted_prompt_keeps_its_scores():
    engine, request = make_engine(10, max_num_scored_tokens=1), score(PROMPT)
    _, outputs = run_requests(engine, [make_request([1], max_tokens=100), request])
    assert engine.scheduler.make_stats().num_preemptions == 1
    check_scores(request, outputs[-1].prompt_logprobs)
    assert engine.executor.num_scored == len(PROMPT) - 1


@pytest.mark.parametrize(
    ("earlier", "num_cached_tokens"),
    [
        (score(PROMPT), 96),
        (score(PROMPT[:49]), 48),
        (score(PROMPT[:48]), 32),  # Nothing followed its third block.
        (score([*PROMPT[:48], (PROMPT[48] + 1) % VOCAB_SIZE]), 32),
        (score(PROMPT, prompt_logprobs=None), 0),
        (score(PROMPT, prompt_logprobs=0), 0),
        (score(PROMPT, cache_salt=b"another key"), 0),
    ],
)
def test_a_prompt_skips_the_cached_blocks_that_were_scored(earlier, num_cached_tokens):
    engine, request = make_engine(), score(PROMPT)
    run_requests(engine, [earlier])
    engine.executor.num_scored = 0
    ((output,),) = run_requests(engine, [request])
    check_scores(request, output.prompt_logprobs)
    assert output.num_cached_tokens == num_cached_tokens
    assert engine.executor.num_scored == len(PROMPT) - 1 - num_cached_tokens


def test_the_least_recently_used_scores_are_evicted(monkeypatch):
    monkeypatch.setattr(prompt_scorer, "MAX_CACHED_LOGPROBS", 64)  # two blocks
    engine = make_engine()
    outputs = [run_requests(engine, [score([n] * 17)])[0][0] for n in (0, 1, 0, 2, 0, 1)]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 16, 0, 16, 0]


@pytest.mark.parametrize("num_decodes", [0, MAX_NUM_SEQS - 10, MAX_NUM_SEQS - 3])
def test_a_step_has_few_rows_of_logits_however_long_the_prompts(num_decodes):
    engine = make_engine(1024, lambda token_ids: [0, 1, 2, 3])
    decodes = [make_request([1], n=num_decodes, max_tokens=3)] if num_decodes else []
    run_requests(engine, [*decodes, *(score([n] * 300) for n in range(3))])
    most_rows = max(len(batch.logits_indices) for batch in engine.executor.batches)
    assert most_rows <= (MAX_NUM_SEQS if num_decodes else 64 + 3)


def test_a_long_scored_prompt_delays_no_other_request_and_is_not_starved():
    engine = make_engine(1024)
    engine.add_request(0, score(PROMPT * 3))
    engine.add_request(1, make_request([3] * 100, max_tokens=50, stream=True, top_logprobs=0))
    finished = []
    for request_id in range(2, 14):
        engine.add_request(request_id, score([2] * 20, cache_salt=bytes(request_id)))
        engine.add_request(-request_id, make_request([1] * 10, max_tokens=1))
        finished += [output.request_id for output in engine.step() if output.finished]
        assert {request_id, -request_id} <= {*finished}
    assert 0 in finished


@pytest.mark.parametrize("search", [{"n": 3}, {"n": 3, "num_beams": 4}])
def test_max_tokens_of_zero_generates_nothing_and_fills_the_prefix_cache(search):
    engine = make_engine(7)
    ((output,),) = run_requests(engine, [make_request(PROMPT, max_tokens=0, **search)])
    assert [choice[:5] for choice in output.outputs] == [
        (i, "", (), "length", ()) for i in range(3)
    ]
    ((output,),) = run_requests(engine, [make_request(PROMPT, max_tokens=1)])
    assert output.num_cached_tokens == 96
    with pytest.raises(ValueError):
        engine.add_request(0, make_request(PROMPT * 2, max_tokens=0))


def test_nan_logits_in_a_prompt_fail_only_their_own_request():
    engine = make_engine(64, lambda token_ids: [0, np.nan if token_ids == [1, 1] else -np.inf])
    failed, healthy = run_requests(engine, [score([1] * 90), score([0, 1])])
    assert "finite" in failed[-1].error and failed[-1].finished
    assert healthy[-1].prompt_logprobs[0].logprob == -9999
    assert engine.scheduler.make_stats().num_used_blocks == 0

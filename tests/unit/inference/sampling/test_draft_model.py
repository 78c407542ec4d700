"""Speculation with a draft model, on fake executors and a simulated clock."""

import numpy as np
import pytest

from berth.inference.core.engine import MAX_SPECULATIVE_BATCH_TOKENS, EngineCore
from berth.inference.core.speculation.draft_model import DraftModelProposer
from tests.support.engines import (
    FakeExecutor,
    SimulatedClock,
    final_outputs,
    make_request,
    run_requests,
)

VOCAB_SIZE = 512


def choose(token_id):
    return 30.0 * (np.arange(VOCAB_SIZE) == token_id % VOCAB_SIZE)


def target(seen):
    """Text that never repeats itself, so n-gram lookup finds nothing."""
    return choose(hash(tuple(seen[-8:])))


def right_in(percent):
    return lambda seen: np.roll(target(seen), hash((*seen[-8:], 0)) % 100 >= percent)


def make_engine(draft, *, model=target, draft_cost=0.1, draft_size=VOCAB_SIZE):
    """A step takes a second, and each row 5% more. The draft model takes a share of that."""
    clock, limit, proposers = SimulatedClock(), 0, []
    if draft:
        executor = clock.charge(FakeExecutor(draft), draft_cost, 0.05 * draft_cost)
        limit = MAX_SPECULATIVE_BATCH_TOKENS
        proposers = [DraftModelProposer(executor, draft_size, VOCAB_SIZE)]
    executor = clock.charge(FakeExecutor(model), 1, 0.05)
    settings = {"max_speculative_batch_tokens": limit, "proposers": proposers, "clock": clock}
    return EngineCore(executor, 1024, **settings), clock, proposers


def measure_speed_up(draft, batches, **settings):
    """Run batches of requests in turn, with and without the draft model, for the same output."""
    outputs, seconds = [], []
    for each in (None, draft):
        engine, clock, proposers = make_engine(each, **settings)
        outputs.append([final_outputs(o) for b in batches for o in run_requests(engine, b)])
        seconds.append(clock.seconds)
    assert [o[0].token_ids for o in outputs[0]] == [o[0].token_ids for o in outputs[1]]
    assert_all_blocks_are_free(proposers[0])
    return seconds[0] / seconds[1]


def assert_all_blocks_are_free(proposer):
    for cache in proposer.cache.kv_cache.caches:
        assert cache.pool.num_free_blocks == cache.pool.num_blocks


def make_batches(num_batches, num_clients=1, prompt_len=40, **params):
    prompts = np.random.default_rng(0).integers(
        0, VOCAB_SIZE, (num_batches, num_clients, prompt_len)
    )
    return [[make_request(p.tolist(), **{"max_tokens": 150} | params) for p in b] for b in prompts]


@pytest.mark.parametrize(("percent", "speed_up"), [(100, 4), (70, 1.55), (40, 1.12)])
def test_the_speed_up_is_near_that_of_the_best_fixed_draft_length(percent, speed_up):
    assert measure_speed_up(right_in(percent), make_batches(3)) > speed_up


@pytest.mark.parametrize(
    ("percent", "draft_cost", "batches"),
    [
        pytest.param(0, 0.35, make_batches(8), id="wrong"),
        pytest.param(100, 1.0, make_batches(8), id="as slow as the target"),
        pytest.param(0, 0.35, make_batches(8, prompt_len=900, max_tokens=20), id="long prompts"),
        pytest.param(20, 0.35, make_batches(1, 16), id="16 clients"),
    ],
)
def test_a_draft_model_that_cannot_help_costs_under_3_percent(percent, draft_cost, batches):
    assert measure_speed_up(right_in(percent), batches, draft_cost=draft_cost) > 0.97


def test_a_draft_model_is_tried_again_after_it_was_of_no_use():
    percent = 0
    engine, _, _ = make_engine(lambda seen: right_in(percent)(seen))
    run_requests(engine, make_batches(1)[0])
    assert not engine.scheduler.make_stats().num_accepted_tokens
    percent = 100
    for batch in make_batches(6):
        run_requests(engine, batch)
    assert engine.scheduler.make_stats().num_accepted_tokens > 150


def test_ngram_lookup_takes_over_where_the_text_repeats():
    def count(seen):
        return choose(seen[-1] + 1)

    batches = [[make_request([*range(300), 0, 1], max_tokens=250)]]
    assert measure_speed_up(count, batches, model=count, draft_cost=0.5) > 4


@pytest.mark.parametrize(("num_clients", "prompt_len"), [(1, 2020), (10, 470)])
def test_a_draft_model_follows_sequences_that_exceed_its_cache(num_clients, prompt_len):
    batches = make_batches(1, num_clients, prompt_len, max_tokens=120)
    assert measure_speed_up(target, batches, draft_cost=0.02) > 1.2


def test_sampling_accepts_every_token_of_a_draft_model_with_the_same_distribution():
    def flat(seen):
        return np.random.default_rng(seen[-3:]).standard_normal(VOCAB_SIZE) * 4

    engine, _, _ = make_engine(flat, model=flat)
    run_requests(engine, make_batches(1, temperature=1, top_p=0.9, frequency_penalty=1)[0])
    stats = engine.scheduler.make_stats()
    assert stats.num_accepted_tokens > 0.95 * stats.num_draft_tokens > 80


@pytest.mark.parametrize("size", [VOCAB_SIZE - 64, VOCAB_SIZE + 64])
def test_the_embedding_tables_may_be_padded_differently(size):
    def draft(seen):
        assert max(seen) < size
        return np.append(target(seen), np.arange(64) * (seen[-1] % 9 == 0))[:size]

    batches = make_batches(1, repetition_penalty=1.1, logit_bias={VOCAB_SIZE - 1: 1.0})
    assert measure_speed_up(draft, batches, draft_size=size) > 1


def test_an_aborted_request_frees_the_draft_models_blocks():
    engine, _, (proposer,) = make_engine(target)
    engine.add_request(0, make_batches(1)[0][0])
    while not engine.scheduler.make_stats().num_draft_tokens:
        engine.step()
    engine.abort(0)
    assert_all_blocks_are_free(proposer)

"""The engine core's loop, on a fake executor."""

import numpy as np
import pytest

from berth.inference.core.engine import EngineCore
from berth.inference.executor_interface import DeviceOutOfMemory
from berth.protocol.engine_limits import MAX_NUM_SEQS
from tests.support.engines import FakeExecutor, final_outputs, make_request, run_requests


def make_engine(num_blocks=16, compute_logits=lambda token_ids: [0, 1], **options):
    return EngineCore(FakeExecutor(compute_logits), num_blocks, **options)


def test_finished_choices_make_room_for_a_waiting_request():
    engine = make_engine(4096, lambda token_ids: [4 if len(token_ids) == 1 else -99, 0])
    stop = frozenset([0])
    engine.add_request(
        0, make_request([1], n=128, temperature=1, max_tokens=99, stop_token_ids=stop)
    )
    engine.add_request(1, make_request([1], n=MAX_NUM_SEQS - 100, max_tokens=1))
    assert [output.request_id for output in engine.step()] == [0]
    assert [(output.request_id, output.finished) for output in engine.step()] == [(1, True)]
    assert engine.has_unfinished_requests


def test_nan_logits_fail_only_their_own_request():
    engine = make_engine(16, lambda token_ids: [0, np.nan if token_ids[0] else 1])
    requests = [make_request([1], max_tokens=5, num_beams=2), make_request([0], max_tokens=5)]
    failed, healthy = run_requests(engine, requests)
    assert "finite" in failed[-1].error and failed[-1].finished
    assert list(final_outputs(healthy)[0].token_ids) == [1] * 5
    assert engine.scheduler.make_stats().num_used_blocks == 0


def test_running_out_of_device_memory_fails_only_the_requests_in_the_batch():
    def compute_logits(token_ids):
        if token_ids[0]:
            raise DeviceOutOfMemory
        return [0, 1]

    engine = make_engine(16, compute_logits, max_num_batched_tokens=2)  # One sequence at a time.
    failed, waiting = run_requests(engine, [make_request([n], max_tokens=2) for n in (1, 0)])
    assert failed[-1].error and not waiting[-1].error
    assert engine.scheduler.make_stats().num_used_blocks == 0


def test_abort_frees_running_and_waiting_requests():
    engine = make_engine(max_num_batched_tokens=4)
    for request_id in range(2):
        engine.add_request(request_id, make_request([1, 1], max_tokens=9, num_beams=2))
    engine.step()
    stats = engine.scheduler.make_stats()
    assert (stats.num_running_requests, stats.num_waiting_requests) == (1, 1)
    assert (stats.num_used_blocks, stats.kv_cache_usage) == (1, 1 / 16)
    for request_id in (0, 1, 1, 7):
        engine.abort(request_id)
    assert not engine.has_unfinished_requests
    assert engine.scheduler.make_stats().num_used_blocks == 0


def test_a_request_id_that_is_in_use_is_refused():
    engine = make_engine()
    engine.add_request(0, make_request([1], max_tokens=2))
    with pytest.raises(ValueError):
        engine.add_request(0, make_request([1], max_tokens=2))
    assert engine.scheduler.make_stats().num_waiting_requests == 1


def test_preemption_is_counted_and_does_not_change_seeded_samples():
    def compute_logits(token_ids):
        return np.random.default_rng(token_ids).standard_normal(8)

    requests = [make_request([n], max_tokens=40, temperature=1, seed=n) for n in range(2)]
    roomy, cramped = make_engine(16, compute_logits), make_engine(4, compute_logits)
    assert run_requests(roomy, requests) == run_requests(cramped, requests)
    assert roomy.scheduler.make_stats().num_preemptions == 0
    assert cramped.scheduler.make_stats().num_preemptions == 1


def test_equal_requests_without_a_seed_get_different_samples():
    request = make_request([1], max_tokens=64, temperature=1, seed=None)
    first, second = run_requests(make_engine(16, lambda token_ids: [0] * 9), [request] * 2)
    assert final_outputs(first)[0].token_ids != final_outputs(second)[0].token_ids

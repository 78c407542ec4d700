import numpy as np

from berth.inference.core.engine import MAX_NUM_SEQS, EngineCore
from tests.support.engines import TableExecutor, make_request, run_requests


def test_choices_that_have_ended_make_room_for_others():
    engine = EngineCore(TableExecutor(lambda tokens: [4 if len(tokens) == 1 else -99, 0]), 4096)
    engine.add_request(
        0, make_request([1], choices=128, temperature=1, max_tokens=99, stop_tokens=frozenset([0]))
    )
    engine.add_request(1, make_request([1], choices=MAX_NUM_SEQS - 100, max_tokens=1))
    assert [progress.request_id for progress in engine.step()] == [0]
    assert [(progress.request_id, progress.finished) for progress in engine.step()] == [(1, True)]
    assert engine.has_unfinished_requests


def test_logits_that_are_not_numbers_fail_their_own_request_only():
    engine = EngineCore(TableExecutor(lambda tokens: [0, np.nan if tokens[0] else 1]), 16)
    broken, sound = run_requests(
        engine, [make_request([1], max_tokens=5, num_beams=2), make_request([0], max_tokens=5)]
    )
    assert "finite" in broken[-1].error
    assert list(sound[-1].outputs[0].tokens) == [1] * 5
    assert engine.scheduler.kv_cache.num_free_blocks == 16

import numpy as np

from berth.inference.engine import MAX_SEQUENCES, Engine
from tests.support.engines import TableExecutor, job, run_jobs


def test_choices_that_have_ended_make_room_for_others():
    engine = Engine(TableExecutor(lambda tokens: [4 if len(tokens) == 1 else -99, 0]), 4096)
    engine.add(0, job([1], choices=128, temperature=1, max_tokens=99, stop_tokens=frozenset([0])))
    engine.add(1, job([1], choices=MAX_SEQUENCES - 100, max_tokens=1))
    assert [progress.job_id for progress in engine.step()] == [0]
    assert [(progress.job_id, progress.done) for progress in engine.step()] == [(1, True)]
    assert engine.busy


def test_logits_that_are_not_numbers_fail_their_own_request_only():
    engine = Engine(TableExecutor(lambda tokens: [0, np.nan if tokens[0] else 1]), 16)
    broken, sound = run_jobs(engine, [job([1], max_tokens=5, num_beams=2), job([0], max_tokens=5)])
    assert "finite" in broken[-1].error
    assert list(sound[-1].updates[0].tokens) == [1] * 5
    assert engine.scheduler.cache.available == 16

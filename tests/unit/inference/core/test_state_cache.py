"""The runs that take recurrent states from slot to slot, one mechanism at a time."""

import pytest

from berth.inference.core.capacity import Capacity
from berth.inference.core.scheduler import Scheduler, SchedulerRequest
from berth.inference.executor_interface import NO_STATE, KVCacheSpec
from berth.inference.sampling.strategy import Branch


def make_scheduler(num_slots, *requests):
    scheduler = Scheduler(Capacity({KVCacheSpec(): 200}, num_state_slots=num_slots))
    for request in requests:
        scheduler.add_request(request)
    return scheduler


def run_step(scheduler, *branches):
    """Give every request these branches, and return each run's length, source and target."""
    batch, scheduled_requests = scheduler.schedule()
    for scheduled in scheduled_requests:
        scheduler.update_from_output(scheduled, [Branch(*branch) for branch in branches])
    return [run[1:] for run in batch.state_runs]


def test_only_a_parent_with_several_children_takes_more_slots():
    scheduler = make_scheduler(3, SchedulerRequest(0, [2] * 5, 9, num_seqs=3))
    assert run_step(scheduler, (0, [1]), (0, [2]), (0, [3])) == [(5, NO_STATE, 0)]
    assert run_step(scheduler, (2, [1]), (0, [2]), (1, [3])) == [(1, 0, 1), (1, 0, 2), (1, 0, 0)]
    assert run_step(scheduler, (1, [1]), (1, [2]), (2, [3])) == [(1, 0, 0), (1, 1, 1), (1, 2, 2)]
    assert run_step(scheduler) == [(1, 1, 0), (1, 1, 1), (1, 2, 2)]


def test_a_state_is_saved_in_the_middle_of_a_chunk_and_is_not_overwritten():
    scheduler = make_scheduler(3, SchedulerRequest(0, [2] * 45, 9))
    assert run_step(scheduler) == [(32, NO_STATE, 0), (13, 0, 1)]
    scheduler.add_request(SchedulerRequest(1, [2] * 45, 9))
    assert run_step(scheduler) == [(13, 0, 1)]


def test_a_long_output_takes_turns_between_two_slots():
    scheduler = make_scheduler(50, SchedulerRequest(0, [2], 200))
    runs = [run for _ in range(199) for run in run_step(scheduler, (0, [1]))]
    assert {target for _, _, target in runs} == {0, 1}
    assert sum(source != target for _, source, target in runs[1:]) == 199 // 16


@pytest.mark.parametrize(
    ("num_accepted", "next_run"), [(0, (1, 0, 0)), (2, (3, 0, 0)), (4, (1, 1, 1))]
)
def test_drafts_take_one_slot_and_only_partly_accepted_ones_are_computed_again(
    num_accepted, next_run
):
    scheduler = make_scheduler(2, request := SchedulerRequest(0, [2] * 5, 20))
    run_step(scheduler, (0, [1]))
    request.draft_token_ids = [7] * 4
    assert run_step(scheduler, (0, [7] * num_accepted + [1])) == [(1, 0, 0), (4, 0, 1)]
    assert run_step(scheduler) == [next_run]


@pytest.mark.parametrize(("num_slots", "num_drafts"), [(1, 0), (5, 0), (6, 4)])
def test_drafts_leave_the_last_saved_states_alone(num_slots, num_drafts):
    scheduler = make_scheduler(num_slots)
    for token in range(8):
        scheduler.add_request(SchedulerRequest(token, [token] * 30, 1))
        run_step(scheduler)
    scheduler.add_request(request := SchedulerRequest(8, [8], 20))
    run_step(scheduler, (0, [1]))
    request.draft_token_ids = [7] * 4
    assert len(scheduler.schedule()[0].input_ids) == 1 + num_drafts


def test_the_second_reader_of_a_saved_state_waits_a_step_if_no_slot_is_spare():
    scheduler = make_scheduler(2, SchedulerRequest(0, [2] * 30, 1))
    run_step(scheduler)
    for request_id in (1, 2):
        scheduler.add_request(SchedulerRequest(request_id, [2] * 30, 9))
    assert run_step(scheduler, (0, [1])) == [(14, 0, 1)]
    assert run_step(scheduler, (0, [1])) == [(1, 1, 1), (14, 0, 0)]
    assert scheduler.make_stats().num_preemptions == 0

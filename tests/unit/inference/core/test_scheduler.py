"""The scheduler and KV cache manager, in random simulations and in specific cases."""

import pytest
from hypothesis import given, settings

from berth.inference.core.capacity import Capacity
from berth.inference.core.scheduler import Scheduler, SchedulerRequest
from berth.inference.executor_interface import KVCacheSpec
from berth.inference.sampling.strategy import Branch
from tests.support.scheduler_simulation import SIMULATIONS, Simulation

FULL = KVCacheSpec()


@settings(max_examples=12)
@given(SIMULATIONS)
def test_no_block_is_lost_or_misread_and_no_request_starves(simulation):
    simulation.run(120)


def test_the_simulation_reaches_every_mechanism():
    simulation = Simulation(0, {None: 24, 17: 20}, 33, num_state_slots=16)
    simulation.run(300)
    mechanisms = "preempted", "cached", "copied", "speculated", "split", "failed"
    assert [name for name in mechanisms if not simulation.events[name]] == []
    assert simulation.scheduler.make_stats().num_preemptions > simulation.events["forced"]


def test_the_simulation_reaches_long_prompts_that_wait_for_their_time():
    simulation = Simulation(2, {None: 60}, 9, num_state_slots=16, is_timed=True)
    simulation.run(150)
    assert simulation.events["skipped"] and simulation.events["split"]


def make_scheduler(*requests, spec=FULL, num_blocks=100):
    scheduler = Scheduler(Capacity({spec: num_blocks}, 64, 32))
    for request in requests:
        scheduler.add_request(request)
    return scheduler


def run_step(scheduler):
    """Run one step, and return the number of tokens that it gave each request."""
    _, scheduled_requests = scheduler.schedule()
    for scheduled in scheduled_requests:
        branches = [Branch(0, [1])] * scheduled.request.num_seqs if scheduled.needs_logits else []
        scheduler.update_from_output(scheduled, branches)
    return {scheduled.request.id: scheduled.num_tokens for scheduled in scheduled_requests}


def test_a_chunked_prefill_shares_steps_with_shorter_prefills_and_decodes():
    scheduler = make_scheduler(
        SchedulerRequest(0, [2] * 120, 9), SchedulerRequest(1, [3] * 20, 9, num_seqs=4)
    )
    assert run_step(scheduler) == {0: 44, 1: 20}
    assert run_step(scheduler) == {0: 60, 1: 4}


def test_beams_share_their_prompt_and_each_fork_copies_one_block():
    scheduler = make_scheduler(SchedulerRequest(0, [2] * 40, 9, num_seqs=5))
    run_step(scheduler)
    batch, _ = scheduler.schedule()
    assert len(batch.kv_metadata[FULL].blocks_to_copy) == 2 * 4
    assert scheduler.kv_cache.num_free_blocks == 100 - 2 - 5


def test_requests_that_arrive_together_share_a_prefix_unless_their_salts_differ():
    salts = [b"", b"", b"other"]
    requests = [SchedulerRequest(i, [2] * 300, 99, cache_salt=salt) for i, salt in enumerate(salts)]
    scheduler = make_scheduler(*requests)
    for _ in range(20):
        run_step(scheduler)
    # The second reuses 18 full blocks, less the 20 tokens it computed in the first's last step.
    assert [request.num_cached_tokens for request in requests] == [0, 288 - 20, 0]


def test_a_sliding_window_frees_the_blocks_that_it_has_passed():
    scheduler = make_scheduler(SchedulerRequest(0, list(range(640)), 9), spec=KVCacheSpec(32))
    for _ in range(10):
        run_step(scheduler)
    assert scheduler.kv_cache.num_free_blocks == 100 - 2


@pytest.mark.parametrize(("prompt", "num_tokens"), [([2, 3, 4, 5], 2), ([2, 3], 2), ([3, 3, 4], 3)])
def test_a_restart_keeps_the_cache_only_for_a_prompt_that_extends_it(prompt, num_tokens):
    scheduler = make_scheduler(SchedulerRequest(0, [2, 3], 9, cache_salt=None))
    _, (scheduled,) = scheduler.schedule()
    scheduler.restart(scheduled, prompt)
    assert scheduler.schedule()[0].input_ids == prompt[-num_tokens:]


def test_a_request_that_could_never_fit_is_refused():
    assert Capacity({FULL: 10}).find_tightest_pool(40, 4) == (FULL, 25)
    make_scheduler(SchedulerRequest(0, [2] * 40, 25, num_seqs=4), num_blocks=10)
    with pytest.raises(ValueError):
        make_scheduler(SchedulerRequest(0, [2] * 40, 26, num_seqs=4), num_blocks=10)


def test_a_small_window_pool_serves_one_long_sequence_or_many_short_ones():
    capacity = Capacity({FULL: 512, KVCacheSpec(64): 32}, 64)
    scheduler = Scheduler(capacity)
    scheduler.add_request(long := SchedulerRequest(0, list(range(8000)), 192))
    sizes = []
    while long.is_prefilling:
        sizes.append(run_step(scheduler)[0])
    assert sizes[:50] == [64] * 50 and sum(sizes) == 8000
    for request_id in range(1, 13):
        scheduler.add_request(SchedulerRequest(request_id, [request_id] * 4, 9))
    scheduler.remove_request(scheduler.running[0])
    assert len(run_step(scheduler)) == 12


def test_a_window_pool_limits_only_searches_whose_windows_it_cannot_all_hold():
    window = KVCacheSpec(64)
    capacity = Capacity({FULL: 512, window: 32}, 64)
    assert capacity.find_tightest_pool(4096, 4) == (FULL, 1025)
    assert capacity.find_tightest_pool(4096, 7) == (window, 65)

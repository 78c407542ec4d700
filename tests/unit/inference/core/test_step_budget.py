"""How steps are divided between long prompts and other requests, on simulated machines."""

import itertools
import random
from dataclasses import replace

import pytest

from berth.inference.core.capacity import Capacity
from berth.inference.core.scheduler import Scheduler, SchedulerRequest
from berth.inference.executor_interface import KVCacheSpec
from berth.inference.sampling.strategy import Branch
from tests.support.step_times import MACHINES, Machine

SMALL_MODEL = Machine()
each_machine = pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)


class Server:
    """A scheduler whose steps advance a simulated clock, and are measured with 5% of noise."""

    def __init__(self, machine=SMALL_MODEL, token_budget=256, num_blocks=4096, **capacity):
        self.scheduler = Scheduler(Capacity({KVCacheSpec(): num_blocks}, token_budget, **capacity))
        self.machine, self.now, self.finished_at = machine, 0, {}
        self._ids, self._rng = itertools.count(), random.Random(0)

    def add(self, prompt_len, max_tokens=1, token_id=None):
        request_id = next(self._ids)
        prompt = [request_id if token_id is None else token_id] * prompt_len
        self.scheduler.add_request(request := SchedulerRequest(request_id, prompt, max_tokens))
        return request

    def step(self):
        """Run a step in which all drafts are rejected, and return each request's tokens."""
        batch, planned = self.scheduler.schedule()
        spans = [span for scheduled in planned for span in scheduled.spans]
        if not planned:
            return {}
        seconds = self.machine.time_step(spans, len(batch.logits_indices))
        self.now += seconds
        self.scheduler.record_step_time(batch, planned, seconds * self._rng.lognormvariate(0, 0.05))
        for scheduled in planned:
            request = scheduled.request
            num_generated = len(request.sequences[0].token_ids) - len(request.prompt_token_ids) + 1
            continues = scheduled.needs_logits and num_generated < request.max_tokens
            self.scheduler.update_from_output(scheduled, [Branch(0, [1])] if continues else [])
            if scheduled.needs_logits and not continues:
                self.finished_at[request] = self.now
        return {scheduled.request: scheduled.num_tokens for scheduled in planned}

    def finish(self, *requests):
        """Step until the requests have finished, and return the time that it took."""
        start = self.now
        while not all(request in self.finished_at for request in requests):
            self.step()
        return self.now - start


def time_in_full_steps(machine, prompt_len, token_budget=256):
    starts = range(0, prompt_len, token_budget)
    return sum(machine.time_step([(s, min(token_budget, prompt_len - s))], 0) for s in starts)


@each_machine
def test_a_small_request_takes_at_most_three_times_as_long_whenever_it_arrives(machine):
    server = Server(machine)
    alone = server.finish(server.add(16, 16))
    long, times = server.add(8000), []
    while long not in server.finished_at:
        arrival = server.now  # The worst moment is just after a step has begun.
        server.step()
        server.finish(server.add(16, 16))
        times.append(server.now - arrival)
        for _ in range(3):
            server.step()
    assert len(times) > 5 and max(times) < 3 * alone


@each_machine
@pytest.mark.parametrize("is_first_request", [False, True])
def test_a_long_prompt_takes_at_most_15_percent_longer(machine, is_first_request):
    server = Server(machine)
    if not is_first_request:
        server.finish(server.add(16, 16))
    start, long = server.now, server.add(8000)
    for _ in range(20):
        server.step()
    server.finish(server.add(16, 16), long)
    assert server.now - start < 1.15 * time_in_full_steps(machine, 8000)


def test_chunks_stay_efficient_where_the_time_bound_would_make_them_tiny():
    machine = Machine(cached_position=10e-6, pair=2e-6)
    server = Server(machine)
    server.finish(server.add(16, 16))
    assert server.finish(server.add(12000)) < 1.15 * time_in_full_steps(machine, 12000)


def test_a_gpu_keeps_large_chunks_although_only_its_decodes_replay_a_graph():
    gpu = Machine(1.5e-3, 4e-6, 0.5e-9, 0.02e-6, prefill_launch=15e-3)
    server = Server(gpu, token_budget=2048)
    server.finish(server.add(16, 16))
    assert server.finish(server.add(60000)) < 1.15 * time_in_full_steps(gpu, 60000, 2048)


@pytest.mark.parametrize("prompt_len", [16, 400])
def test_a_stream_of_small_requests_leaves_a_long_prompt_half_of_the_time(prompt_len):
    server = Server()
    long, clients = server.add(4000), [server.add(prompt_len, 8 + n) for n in range(4)]
    while long not in server.finished_at:
        server.step()
        clients = [server.add(prompt_len, 16) if c in server.finished_at else c for c in clients]
    assert 1.5 < server.now / time_in_full_steps(SMALL_MODEL, 4000) < 2.4


def test_a_decoding_request_keeps_half_of_its_speed_and_never_pauses_for_long():
    server = Server()
    alone = server.finish(server.add(16, 200))
    long = server.add(8000)
    while long.sequences[0].num_computed < 7000:
        server.step()
    decoding, token_times = server.add(16, 200), [server.now]
    while decoding not in server.finished_at:
        assert decoding in server.step()
        token_times.append(server.now)
    assert token_times[-1] - token_times[0] < 2.2 * alone
    assert max(b - a for a, b in itertools.pairwise(token_times)) < 0.3


def test_the_oldest_long_prompt_and_the_shortest_share_the_time():
    server = Server()
    server.finish(server.add(256, 16))
    server.now = 0
    oldest, middle, shortest = server.add(6000), server.add(5000), server.add(1500)
    assert server.finish(shortest) < 2.5 * time_in_full_steps(SMALL_MODEL, 1500)
    assert oldest.sequences[0].num_computed > 1200 and not middle.sequences[0].num_computed
    server.finish(oldest, middle)
    assert server.now < 1.1 * sum(time_in_full_steps(SMALL_MODEL, n) for n in (6000, 5000, 1500))


def test_a_stream_of_shorter_long_prompts_does_not_starve_the_oldest():
    server = Server()
    oldest, other = server.add(4000), server.add(800)
    while oldest not in server.finished_at:
        server.step()
        other = server.add(800) if other in server.finished_at else other
    assert server.now < 2.4 * time_in_full_steps(SMALL_MODEL, 4000)


def test_long_prompts_with_one_prefix_compute_it_about_once():
    server = Server()
    seconds = server.finish(server.add(6100, token_id=7), server.add(6000, token_id=7))
    assert seconds < 1.15 * time_in_full_steps(SMALL_MODEL, 6100)


def test_the_step_that_ends_one_long_prompt_and_starts_another_is_bounded_too():
    server = Server()
    server.finish(server.add(16, 16))
    server.add(5000)
    last = server.add(5000)
    while last not in server.finished_at:
        start = server.now
        server.step()
        assert server.now - start < 0.33


@each_machine
@pytest.mark.parametrize("prompt_len", [32, 128, 512])
def test_short_prompts_fill_every_step(machine, prompt_len):
    server = Server(machine)
    requests = [server.add(prompt_len, 24) for _ in range(16)]
    sizes = []
    while any(request.is_prefilling for request in requests if request not in server.finished_at):
        sizes.append(sum(server.step().values()))
    assert set(sizes[:-1]) == {256}


def test_a_short_turn_of_a_long_cached_conversation_runs_at_once():
    server = Server()
    server.finish(server.add(2000, token_id=7))
    decoding = server.add(16, 99)
    server.step()
    turn = server.add(2040, token_id=7)
    assert server.step() == {decoding: 1, turn: 40}


def test_a_hybrid_leaves_the_same_resume_points_whatever_its_chunks():
    positions = []
    for machine in (SMALL_MODEL, replace(SMALL_MODEL, weights=2e-3), Machine(weights=1)):
        server = Server(machine, num_state_slots=12)
        server.finish(server.add(8, 4))
        server.finish(server.add(3000), server.add(4, 11))
        positions.append(sorted(p.position for p in server.scheduler.kv_cache.resume_points))
    assert positions == [[944, 2736, 2992]] * 3


@pytest.mark.parametrize("prompt_len", [1, 20, 400, 3000])
def test_drafts_take_neither_tokens_nor_time_from_a_prompt(prompt_len):
    """The steps until the prompt's first token are the same with drafts as without them."""
    histories = []
    for draft in ([], [5] * 8):
        server, history = Server(), []
        decoding = server.add(16, 999)
        server.step()
        prompt = server.add(prompt_len)
        while prompt not in server.finished_at:
            assert not server.scheduler.accepts_drafts
            decoding.draft_token_ids = draft.copy()
            history.append((list(server.step().values()), server.now))
        histories.append(history)
    assert histories[0] == histories[1]
    assert server.scheduler.accepts_drafts
    decoding.draft_token_ids = [5] * 8
    assert server.step() == {decoding: 9}


def test_drafts_go_on_while_the_queue_waits_for_something_else():
    server = Server(max_num_seqs=1)
    decoding, _ = server.add(16, 9), server.add(16)
    server.step()
    decoding.draft_token_ids = [5] * 3
    assert server.scheduler.accepts_drafts and server.step() == {decoding: 4}


def test_a_draft_is_dropped_if_its_block_would_cause_a_preemption():
    server = Server(num_blocks=4)
    older, younger = server.add(10, 50), server.add(10, 50)
    for _ in range(18):
        server.step()
    older.draft_token_ids = [5] * 8
    assert server.step() == {older: 1, younger: 1}

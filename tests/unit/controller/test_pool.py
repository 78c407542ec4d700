"""The replica pool's queue, slots and handling of failed replicas."""

import asyncio
import contextlib
import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.controller import pool as pool_module
from berth.controller.pool import PendingRequest
from berth.protocol.errors import ApiError
from tests.support.scripted_gateway import ScriptedClient, make_pool, make_replica


def run_in_event_loop(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(test(*arguments, **keywords))

    return run


async def run_ready_tasks():
    for _ in range(10):
        await asyncio.sleep(0)


class Holder:
    """A request that keeps its slot until it is cancelled."""

    def __init__(self, pool, request):
        self.replica_number = self.error_code = None
        self.task = asyncio.create_task(self._hold(pool, request))

    async def _hold(self, pool, request):
        try:
            async with pool.acquire(request) as (entry, _):
                self.replica_number = entry.number
                await asyncio.Event().wait()
        except ApiError as error:
            self.error_code = error.code

    async def cancel(self):
        self.task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self.task
        await run_ready_tasks()


async def submit(pool, prefix_keys=(), sequences=1, failed_on=None):
    holder = Holder(pool, PendingRequest(list(prefix_keys), sequences, failed_on))
    await run_ready_tasks()
    return holder


async def set_state(pool, replica, state):
    replica.state, replica.client = state, ScriptedClient([]) if state == "ready" else None
    pool.dispatch()
    await run_ready_tasks()


@run_in_event_loop
async def test_requests_spread_across_replicas():
    pool = make_pool(make_replica(), make_replica())
    assert [(await submit(pool)).replica_number for _ in range(4)] == [1, 2, 1, 2]


@run_in_event_loop
async def test_a_wide_beam_search_counts_as_many_sequences():
    pool = make_pool(make_replica(), make_replica())
    await submit(pool, sequences=8)
    assert [(await submit(pool)).replica_number for _ in range(3)] == [2, 2, 2]


@run_in_event_loop
async def test_a_continued_conversation_returns_to_its_replica():
    pool = make_pool(make_replica(), make_replica())
    first = await submit(pool, [10, 11])
    assert (await submit(pool, [10, 11, 12])).replica_number == first.replica_number


@run_in_event_loop
async def test_queued_requests_get_slots_in_arrival_order():
    pool = make_pool(make_replica(max_num_seqs=1))
    running, first, second = [await submit(pool) for _ in range(3)]
    assert (first.replica_number, second.replica_number) == (None, None)
    await running.cancel()
    assert (first.replica_number, second.replica_number) == (1, None)


@run_in_event_loop
async def test_a_full_queue_refuses_new_requests():
    pool = make_pool(make_replica(max_num_seqs=1), max_queue=1)
    holders = [await submit(pool) for _ in range(3)]
    assert [holder.error_code for holder in holders] == [None, None, "overloaded"]
    assert len(pool.queue) == 1


@run_in_event_loop
async def test_a_retry_goes_to_the_front_of_a_full_queue():
    pool = make_pool(make_replica(max_num_seqs=1), max_queue=1)
    running, waiting = await submit(pool), await submit(pool)
    retry = await submit(pool, failed_on=ScriptedClient([]))
    await running.cancel()
    assert (retry.replica_number, waiting.replica_number) == (1, None)


@run_in_event_loop
async def test_a_retry_avoids_the_replica_that_failed_it():
    failed = make_replica()
    pool = make_pool(failed, make_replica())
    retries = [await submit(pool, failed_on=failed.client) for _ in range(2)]
    assert [retry.replica_number for retry in retries] == [2, 2]


@pytest.mark.parametrize("fault", ["suspect", "unresponsive"])
@run_in_event_loop
async def test_a_doubtful_replica_is_used_only_if_no_other_is_ready(fault):
    doubtful, healthy = make_replica(), make_replica()
    pool = make_pool(doubtful, healthy)
    if fault == "suspect":
        pool.mark_suspect(pool.replicas[0])
    else:
        doubtful.responsive = False
    assert [(await submit(pool)).replica_number for _ in range(2)] == [2, 2]
    await set_state(pool, healthy, "restarting")
    assert (await submit(pool)).replica_number == 1


@run_in_event_loop
async def test_a_suspect_replica_is_used_again_after_the_delay(monkeypatch):
    monkeypatch.setattr(pool_module, "SUSPECT_SECONDS", 0)
    pool = make_pool(make_replica(), make_replica())
    pool.mark_suspect(pool.replicas[0])
    await run_ready_tasks()
    assert (await submit(pool)).replica_number == 1


@run_in_event_loop
async def test_requests_are_refused_until_a_replica_has_been_ready():
    replica = make_replica()
    replica.state, replica.client = "starting", None
    assert (await submit(make_pool(replica))).error_code == "not_ready"


@run_in_event_loop
async def test_a_request_waits_through_a_restart():
    pool = make_pool(replica := make_replica())
    await set_state(pool, replica, "restarting")
    waiting = await submit(pool)
    assert (waiting.replica_number, waiting.error_code) == (None, None)
    await set_state(pool, replica, "ready")
    assert waiting.replica_number == 1


@run_in_event_loop
async def test_a_request_gives_up_if_a_restart_takes_too_long(monkeypatch):
    monkeypatch.setattr(pool_module, "_POLL_SECONDS", 0)
    pool = make_pool(replica := make_replica())
    pool.ready_timeout_seconds = 0
    await set_state(pool, replica, "restarting")
    waiting = await submit(pool)
    await waiting.task
    assert (waiting.error_code, pool.queue) == ("not_ready", [])


@run_in_event_loop
async def test_queued_requests_fail_when_the_last_replica_fails():
    pool = make_pool(replica := make_replica(max_num_seqs=1))
    _, waiting = await submit(pool), await submit(pool)
    await set_state(pool, replica, "failed")
    assert (waiting.error_code, pool.queue) == ("model_failed", [])


@run_in_event_loop
async def test_a_removed_replica_keeps_its_requests_and_gets_no_more():
    pool = make_pool(removed := make_replica(), make_replica())
    running = await submit(pool)
    pool.remove(removed)
    assert [(await submit(pool)).replica_number for _ in range(2)] == [2, 2]
    assert running.replica_number == 1 and not running.task.done()


ACTIONS = st.tuples(st.sampled_from(["submit", "submit", "cancel", "restart"]), st.integers(0, 20))


@settings(max_examples=settings().max_examples // 4)
@given(st.lists(ACTIONS, max_size=30))
@run_in_event_loop
async def test_slots_are_never_oversubscribed_left_idle_or_leaked(actions):
    replicas = [make_replica(max_num_seqs=2), make_replica(max_num_seqs=1)]
    pool, holders = make_pool(*replicas, max_queue=3), []
    for action, number in actions:
        if action == "submit":
            holders.append(await submit(pool, [number], sequences=1 + number % 3))
        elif action == "cancel" and holders:
            await holders.pop(number % len(holders)).cancel()
        elif action == "restart":
            replica = replicas[number % 2]
            await set_state(pool, replica, "restarting" if replica.client else "ready")
        assert len(pool.queue) <= 3
        for entry in pool.replicas:
            free_slots = entry.replica.plan.max_num_seqs - entry.num_requests
            assert entry.num_requests == sum(h.replica_number == entry.number for h in holders)
            assert free_slots >= 0
            assert not (pool.queue and entry.replica.client and free_slots)
    for holder in holders:
        await holder.cancel()
    assert not pool.queue
    assert [(entry.num_requests, entry.num_seqs) for entry in pool.replicas] == [(0, 0)] * 2

"""Idle timeouts that a client sets, with fake replicas and a virtual clock."""

import asyncio
import math

from berth.controller.local import DEFAULT_IDLE_SECONDS
from tests.support.fake_machine import FakeRecipe, run_machine
from tests.support.virtual_time import run_in_virtual_time

A, B = map(FakeRecipe, "ab")


async def state_after(machine, seconds):
    await asyncio.sleep(seconds)
    return machine.state_of("a")


def test_a_new_timeout_lasts_until_the_model_is_unloaded():
    async def run():
        async with run_machine(A) as machine:
            await machine.request("a")
            machine.manager.set_idle_timeout("a", 20)
            await machine.request("a", 50)
            assert [await state_after(machine, s) for s in (19, 3)] == ["loaded", "unloaded"]
            await machine.request("a")
            assert await state_after(machine, DEFAULT_IDLE_SECONDS - 1) == "loaded"

    run_in_virtual_time(run())


def test_a_timeout_of_zero_waits_until_no_request_is_left():
    async def run():
        async with run_machine(A) as machine:
            busy = asyncio.create_task(machine.request("a", 20))
            await asyncio.sleep(10)
            machine.manager.set_idle_timeout("a", 0)
            await machine.request("a", 20)
            await machine.request("a")  # It follows at once, as the tokenizing after a generation.
            assert busy.done() and machine.starts == {"a": 1}
            assert await state_after(machine, 2) == "unloaded"

    run_in_virtual_time(run())


def test_an_endless_timeout_does_not_prevent_eviction():
    async def run():
        async with run_machine(A, B, capacity=1) as machine:
            await machine.request("a")
            machine.manager.set_idle_timeout("a", math.inf)
            assert await state_after(machine, 100 * DEFAULT_IDLE_SECONDS) == "loaded"
            await machine.request("b")
            assert machine.loaded == ["b"]

    run_in_virtual_time(run())


def test_a_pinned_model_never_expires():
    async def run():
        async with run_machine(FakeRecipe("a", pinned=True, idle_seconds=5)) as machine:
            await machine.request("a")
            machine.manager.set_idle_timeout("a", 0)
            assert await state_after(machine, 60) == "loaded"
            status = machine.manager.status().models["a"]
            assert (status.can_expire, status.idle_timeout_seconds) == (False, None)

    run_in_virtual_time(run())

"""The model manager under random, overlapping requests, loads, unloads, faults and disconnects."""

import asyncio
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from berth.controller.instance import InstanceState, ModelInstance
from berth.controller.local import LOAD_RETRY_SECONDS
from berth.protocol.errors import ApiError
from tests.support.fake_machine import FakeRecipe, run_machine
from tests.support.virtual_time import run_in_virtual_time

CAPACITY = 4
CONFIGURED = ("a", "b", "c")
LONGEST_RUN_SECONDS = 10_000

sizes = st.integers(1, 3)  # Every model fits beside the pinned one, whose size is 1.
names = st.sampled_from(["a", "b", "c", "added"])
# Delays fall before, inside and after a download, a start, a stop, the grace period and a retry.
delays = st.sampled_from([0, 0, 0.1, 0.6, 1, 2.7, 6, 30])
load_options = st.sampled_from([{}, {"num_replicas": 2}, {"size": 1}, {"idle_seconds": 3}])

requests = st.tuples(st.just("request"), names, st.sampled_from([0, 1, 20]))
loads = st.tuples(st.just("load"), names, load_options)
unloads = st.tuples(st.just("unload"), names, st.none())
cancels = st.tuples(st.just("cancel"), st.none(), st.integers(1, 4))
slow_downloads = st.tuples(st.just("fault"), names, st.just("slow download"))
failures = st.tuples(st.just("fault"), names, st.sampled_from(["download", "start"]))
crashes = st.tuples(st.just("crash"), names, st.none())

faultless_actions = requests | loads | unloads | cancels | slow_downloads
any_actions = faultless_actions | failures | crashes


def scripts(actions):
    return st.lists(st.tuples(delays, actions), min_size=4, max_size=20)


@st.composite
def machines(draw):
    """Model `a` may be pinned, and may load at start-up."""
    pinned = draw(st.booleans())
    on_demand = not pinned and draw(st.booleans())
    first = FakeRecipe("a", 1 if pinned else draw(sizes), pinned=pinned, on_demand=on_demand)
    second = FakeRecipe("b", draw(sizes), idle_seconds=draw(st.sampled_from([None, 2])))
    max_loaded = draw(st.sampled_from([None, 2] if pinned else [None, 1, 2]))
    recipes = first, second, FakeRecipe("c", draw(sizes), num_replicas=2)
    return recipes, {"capacity": CAPACITY, "max_loaded": max_loaded}


async def load_and_check(machine, name, options):
    await machine.manager.load(name, None, options)
    for model in machine.manager.list():  # A queued unload may already have forgotten the model.
        has_options = options.items() <= vars(model.plan.replicas[0].recipe).items()
        machine.check(model.name != name or has_options, "a load did not apply its options")


async def play(machine, script):
    """Start each action after its delay, and return each call's action, model name and task."""
    calls = []
    for delay, (action, name, argument) in script:
        await asyncio.sleep(delay)
        if action == "cancel":
            for _, _, task in calls[-argument:][:1]:
                task.cancel()
        elif action == "fault":
            machine.faults[name].append(argument)
        elif action == "crash":
            machine.crash(name)
        elif action == "request":
            calls.append((action, name, asyncio.create_task(machine.request(name, argument))))
        elif action == "load":
            calls.append(
                (action, name, asyncio.create_task(load_and_check(machine, name, argument)))
            )
        else:
            calls.append((action, name, asyncio.create_task(machine.manager.unload(name))))
    return calls


async def collect_errors(calls):
    """Wait for every call. Each must end, and may fail only with an error meant for a client."""
    async with asyncio.timeout(LONGEST_RUN_SECONDS):
        outcomes = await asyncio.gather(*(task for *_, task in calls), return_exceptions=True)
    errors = []
    for (action, name, _), outcome in zip(calls, outcomes, strict=True):
        if isinstance(outcome, ApiError):
            errors.append((action, name, outcome))
        elif isinstance(outcome, Exception):
            raise outcome
    return errors


def watch_instances(machine):
    """Check every change of state, and every reason for unloading a pinned model."""
    set_state, unload = ModelInstance._set_state, ModelInstance.unload

    def checked_set_state(instance, state):
        machine.check(asyncio.current_task() is instance.task, "another task changed the state")
        machine.check(state > instance.state, "the state went backward")
        if state is InstanceState.STOPPING and not (instance.error or machine.is_closing):
            machine.check(not instance.num_requests, "an instance stopped while it had requests")
        set_state(instance, state)

    def checked_unload(instance, reason):
        if instance.spec.config.is_pinned and not instance.unload_reason:
            is_evicted = "room for" in reason and not reason.endswith(f" {instance.name}")
            machine.check(not is_evicted and "idle" not in reason, "a pinned model was unloaded")
        unload(instance, reason)

    return mock.patch.multiple(ModelInstance, _set_state=checked_set_state, unload=checked_unload)


async def check_at_rest(machine):
    """Once nothing is happening, what the manager reports is exactly what is running."""
    await asyncio.sleep(200)  # A load goes on after its caller has been cancelled.
    status, models = machine.manager.status(), machine.manager.list()
    listed = [entry.replica for model in models for entry in model.pool.replicas]
    assert set(machine.running) == {replica for replica in listed if replica.state == "ready"}
    assert {each.state for each in status.models.values()} <= {"loaded", "unloaded"}
    loaded = [name for name, each in status.models.items() if each.state == "loaded"]
    assert sorted(model.name for model in status.resident) == sorted(loaded)
    assert set(CONFIGURED) <= {model.name for model in models}
    assert not any(entry.num_requests for model in models for entry in model.pool.replicas)


@given(machines(), scripts(any_actions))
def test_the_manager_is_safe_and_recovers_from_any_sequence(setup, script):
    async def scenario():
        recipes, limits = setup
        async with run_machine(*recipes, **limits) as machine:
            with watch_instances(machine):
                await collect_errors(await play(machine, script))
                await check_at_rest(machine)
                machine.faults.clear()
                await asyncio.sleep(LOAD_RETRY_SECONDS)
                for name in CONFIGURED:
                    await machine.manager.load(name, None, {})
                    await machine.request(name)

    run_in_virtual_time(scenario())


@given(machines(), scripts(faultless_actions))
def test_without_a_fault_no_call_for_a_configured_model_fails(setup, script):
    async def scenario():
        recipes, limits = setup
        async with run_machine(*recipes, **limits) as machine:
            await asyncio.sleep(5)  # Until a start-up model is ready, its requests get 503.
            errors = await collect_errors(await play(machine, script))
            assert [error for error in errors if error[1] in CONFIGURED] == []
            assert {error.status for *_, error in errors} <= {400, 404}
            unloaded = {name for _, (action, name, _) in script if action == "unload"}
            await check_at_rest(machine)
            if recipes[0].pinned and "a" not in unloaded:
                assert "a" in machine.loaded

    run_in_virtual_time(scenario())


@given(machines(), scripts(any_actions), delays)
def test_closing_at_any_moment_stops_every_replica_and_answers_every_caller(setup, script, delay):
    async def scenario():
        recipes, limits = setup
        async with run_machine(*recipes, **limits) as machine:
            calls = await play(machine, script)
            await asyncio.sleep(delay)
        starts = machine.starts.copy()
        await collect_errors(calls)
        assert machine.starts == starts and not machine.running

    run_in_virtual_time(scenario())

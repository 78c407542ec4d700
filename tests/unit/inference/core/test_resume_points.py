"""Later prompts resume from the cache, even with few state slots or a small window pool."""

import itertools

import pytest

from berth.inference.core.capacity import Capacity
from berth.inference.core.scheduler import Scheduler, SchedulerRequest
from berth.inference.executor_interface import KVCacheSpec
from berth.inference.sampling.strategy import Branch

FULL = {KVCacheSpec(): 1024}
# Each has room for one running sequence and for four resume points.
CAPACITIES = {
    "recurrent": Capacity(FULL, 64, num_state_slots=5),
    "window": Capacity(FULL | {KVCacheSpec(32): 16}, 64),
    "both": Capacity(FULL | {KVCacheSpec(32): 16}, 64, num_state_slots=5),
}
ASSISTANT, THINK = [1, 2, 3], [4, 5]
_tokens = itertools.count(10)


def write(num_tokens):
    """Return text that no other has anything in common with."""
    return list(itertools.islice(_tokens, num_tokens))


@pytest.fixture(params=CAPACITIES)
def ask(request):
    """A function that runs a prompt to a given output, and returns its number of cached tokens."""
    scheduler = Scheduler(CAPACITIES[request.param])

    def ask(prompt, output, **fields):
        request, tokens = SchedulerRequest(0, prompt, len(output) + 1, **fields), list(output)
        scheduler.add_request(request)
        while scheduler.waiting or scheduler.running:
            _, (scheduled,) = scheduler.schedule()
            goes_on = scheduled.needs_logits and tokens
            scheduler.update_from_output(scheduled, [Branch(0, [tokens.pop(0)])] if goes_on else [])
        return request.num_cached_tokens

    return ask


def assert_near(num_cached, history):
    """At most a block is lost, and the few tokens at a prompt's end that a template may change."""
    assert len(history) - 24 < num_cached <= len(history)


def test_a_turn_resumes_after_the_last_answer_if_the_template_keeps_it(ask):
    history = []
    for _ in range(6):
        prompt, answer = history + write(35) + ASSISTANT, write(50)
        assert ask(prompt, answer) == len(history) // 16 * 16
        history = prompt + answer


def test_a_turn_resumes_before_long_thoughts_that_the_template_drops(ask):
    history, previous = write(300), []
    for length in (31, 32, 33, 44, 45, 46):
        prompt, answer = history + write(length) + ASSISTANT, write(20)
        assert_near(ask(prompt + THINK, write(300) + answer), previous)
        history, previous = prompt + answer, prompt


@pytest.mark.parametrize("resends_thoughts", [True, False])
def test_a_turn_resumes_at_the_last_user_message_after_a_chain_of_tool_calls(ask, resends_thoughts):
    ask(system := write(300), write(5))
    turn = system + write(100) + ASSISTANT
    prompt, reusable, without_thoughts = turn, system, turn
    for step in range(12):
        thoughts, call, result = write(40), write(20), write(120) + ASSISTANT
        assert_near(ask(prompt + THINK, thoughts + call, continues_turn=step > 0), reusable)
        reusable = prompt + THINK + (thoughts + call if resends_thoughts else [])
        prompt = prompt + THINK + (thoughts if resends_thoughts else []) + call + result
        without_thoughts = without_thoughts + call + result
    assert_near(ask(without_thoughts + write(30), write(5)), turn)


def test_conversations_share_a_system_prompt_once_two_have_parted_after_it(ask):
    system = write(200)
    num_cached = [ask(system + write(150), write(40)) for _ in range(8)]
    assert num_cached[2:] == [192] * 6
    history = system
    for _ in range(30):
        history = history + write(40)
        ask(history, write(5))
    assert ask(system + write(150), write(5)) == 192


@pytest.mark.parametrize(("num_changed", "max_recomputed"), [(30, 272), (250, 272), (900, 2064)])
def test_a_long_prompt_with_a_changed_end_resumes_near_it(ask, num_changed, max_recomputed):
    prompt = write(3000)
    ask(prompt, write(5))
    assert ask(prompt[:-num_changed] + write(num_changed), write(5)) > 3000 - max_recomputed


def test_an_idle_conversation_survives_the_long_prompts_and_answers_of_another(ask):
    ask(idle := write(1000), write(5))
    history = []
    for _ in range(4):
        history = history + write(400) + ASSISTANT
        ask(history + THINK, write(200))
    assert_near(ask(idle + write(40), write(5)), idle)


def test_new_conversations_displace_long_ones_that_have_gone_idle(ask):
    for _ in range(5):
        ask(write(1500), write(5))
    histories = [[], []]
    for _ in range(8):
        previous, histories = histories, [history + write(64) for history in histories]
        num_cached = [ask(history + THINK, write(5)) for history in histories]
    assert_near(min(num_cached), previous[0])


def test_a_beam_search_saves_the_end_of_its_prompt():
    scheduler = Scheduler(Capacity(FULL, num_state_slots=4))
    prompt = write(60)
    for request_id in range(2):
        request = SchedulerRequest(request_id, prompt, 1, num_seqs=3)
        scheduler.add_request(request)
        scheduler.update_from_output(scheduler.schedule()[1][0], [])
    assert request.num_cached_tokens == 48

"""N-gram speculation, on a fake executor."""

import numpy as np

from berth.inference.core.engine import MAX_SPECULATIVE_BATCH_TOKENS, EngineCore
from berth.inference.core.scheduler_request import SchedulerRequest
from berth.inference.core.sequence import Sequence
from berth.inference.core.speculation.ngram_proposer import NgramProposer
from berth.inference.core.speculation.proposer import Draft
from berth.inference.executor_interface import SamplingMetadata
from tests.support.engines import (
    FakeExecutor,
    SimulatedClock,
    final_outputs,
    make_request,
    run_requests,
)


def speculate(next_token_id, request):
    """Check that speculation leaves the output unchanged, and return its statistics."""
    executor = FakeExecutor(lambda seen: np.arange(200) == next_token_id(seen))
    clock = SimulatedClock()
    clock.charge(executor, step_seconds=1, row_seconds=0.08)
    limit = MAX_SPECULATIVE_BATCH_TOKENS
    engine = EngineCore(executor, 512, max_speculative_batch_tokens=limit, clock=clock)
    (speculative,), (plain,) = (
        run_requests(e, [request]) for e in (engine, EngineCore(executor, 512))
    )
    assert final_outputs(speculative) == final_outputs(plain)
    return engine.scheduler.make_stats()


def look_up(token_ids, num_tokens):
    request = SchedulerRequest(0, token_ids, 99, sequences=[Sequence(token_ids, None, {})])
    proposer, draft = NgramProposer(), Draft(request, [], SamplingMetadata())
    while len(draft.token_ids) < num_tokens and (token := proposer.propose([draft])[0]):
        draft.token_ids.append(token.token_id)
    return draft.token_ids


def test_a_proposal_is_what_followed_the_longest_match():
    assert look_up([1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3], 2) == [4, 5]


def test_a_proposal_continues_a_loop():
    assert look_up([1, 2] * 20, 5) == [1, 2, 1, 2, 1]


def test_nothing_is_proposed_without_a_match():
    assert look_up([1, 2, 3], 5) == look_up([1], 5) == []


def test_copying_the_prompt_takes_a_fifth_of_the_steps():
    stats = speculate(lambda seen: (seen[-1] + 1) % 200, make_request(range(200), max_tokens=150))
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 150 * 4 / 5


def test_speculation_backs_off_when_drafts_are_rejected():
    """Every pair of tokens has been seen before, and says nothing about what follows it."""
    stats = speculate(lambda seen: hash(tuple(seen)) % 12, make_request([1], max_tokens=600))
    assert 0 < stats.num_draft_tokens - stats.num_accepted_tokens < 600 / 10

import pytest

from berth.inference.core.engine import MAX_SPECULATIVE_BATCH_TOKENS, EngineCore
from berth.inference.sampling.ngram_proposer import NgramProposer
from tests.support.engines import (
    TableExecutor,
    final_outputs,
    load_executor,
    make_request,
    run_requests,
)


class Counted:
    def __init__(self, executor):
        self.kv_cache_specs, self._executor = executor.kv_cache_specs, executor
        self.steps = self.rows = 0

    def execute_model(self, step, queries):
        self.steps, self.rows = self.steps + 1, self.rows + len(step.input_ids)
        return self._executor.execute_model(step, queries)


def both_ways(executor, jobs, blocks=512):
    """The answers must be the same. Returns the work with guesses, and without."""
    counts, answers = [], []
    for rows in (MAX_SPECULATIVE_BATCH_TOKENS, 0):
        counts.append(Counted(executor))
        results = run_requests(
            EngineCore(counts[-1], blocks, max_speculative_batch_tokens=rows), jobs
        )
        updates = [[u for item in progress for u in item.outputs] for progress in results]
        answers.append(
            [("".join(u.text for u in us), [e for u in us for e in u.logprobs]) for us in updates]
        )
        answers[-1].append([(e.tokens, e.finish_reason) for p in results for e in final_outputs(p)])
    assert answers[0] == answers[1]
    return counts


def test_a_guess_is_what_followed_the_longest_match():
    assert NgramProposer([1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3]).propose(8) == [4, 5]
    assert NgramProposer([1, 2] * 20).propose(5) == [1, 2, 1, 2, 1]
    assert NgramProposer([1, 2, 3]).propose(5) == NgramProposer([1]).propose(5) == []


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6, "seed": 3, "top_logprobs": 2},
        {"frequency_penalty": 0.05, "min_tokens": 30, "stop_tokens": frozenset({257, 258})},
        {"stream": True, "stop": ("bbbbbbbbba", "abbbbbbb")},
    ],
)
@pytest.mark.parametrize("variant", ["llama", "mistral"])
def test_answers_do_not_change(random_checkpoint, variant, options):
    few = {"logit_bias": {1: 12.0, 2: 12.0}, "spell": lambda token, first: b"ab"[token % 2 :][:1]}
    jobs = [make_request([1, 2, 2, 1] * n, max_tokens=50 + n, **few, **options) for n in (2, 9)]
    executor = load_executor(random_checkpoint(variant), "int8")
    guessing, plain = both_ways(executor, jobs)
    assert guessing.rows > plain.rows or guessing.steps < plain.steps
    both_ways(executor, jobs, blocks=7)  # where they are preempted


def one_hot(token):
    return [float(each == token) for each in range(200)]


def test_copying_takes_few_steps():
    executor = TableExecutor(lambda tokens: one_hot((tokens[-1] + 1) % 200))
    guessing, plain = both_ways(executor, [make_request(range(200), max_tokens=150)])
    assert guessing.steps < plain.steps / 5


def test_it_backs_off_where_guesses_fail():
    """Every pair has been seen before, and tells nothing of what follows."""
    executor = TableExecutor(lambda tokens: one_hot(hash(tuple(tokens)) % 12))
    guessing, plain = both_ways(executor, [make_request([1], max_tokens=600)])
    assert guessing.rows < 1.1 * plain.rows

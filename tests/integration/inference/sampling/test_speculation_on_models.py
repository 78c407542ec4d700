"""Speculation leaves the CPU executor's output unchanged."""

import pytest

from berth.inference.core.engine import MAX_SPECULATIVE_BATCH_TOKENS, EngineCore
from tests.support.engines import final_outputs, load_executor, make_request, run_requests


def summarize(outputs):
    """Return a request's result, regardless of how its stream was divided into outputs."""
    deltas = [completion for output in outputs for completion in output.outputs]
    (last,) = final_outputs(outputs)
    logprobs = [entry for delta in deltas for entry in delta.logprobs]
    return "".join(delta.text for delta in deltas), logprobs, last.token_ids, last.finish_reason


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 0.6, "seed": 3, "top_logprobs": 2},
        {"frequency_penalty": 0.05, "min_tokens": 30, "stop_token_ids": frozenset({257, 258})},
        {"stream": True, "stop": ("bbbbbbbbba", "abbbbbbb")},
    ],
)
@pytest.mark.parametrize("variant", ["llama", "mistral"])
def test_the_output_is_the_same_with_and_without_speculation(random_checkpoint, variant, params):
    # With only two likely tokens, the text repeats itself and drafts are proposed.
    params = params | {
        "logit_bias": {1: 12.0, 2: 12.0},
        "detokenize": lambda i, _: b"ab"[i % 2 :][:1],
    }
    requests = [make_request([1, 2, 2, 1] * n, max_tokens=50 + n, **params) for n in (2, 9)]
    executor = load_executor(random_checkpoint(variant), "int8")
    for num_blocks in (512, 7):  # With 7 blocks, long outputs are preempted.
        limit = MAX_SPECULATIVE_BATCH_TOKENS
        engine = EngineCore(executor, num_blocks, max_speculative_batch_tokens=limit)
        speculative = run_requests(engine, requests)
        plain = run_requests(EngineCore(executor, num_blocks), requests)
        assert list(map(summarize, speculative)) == list(map(summarize, plain))
        assert engine.scheduler.make_stats().num_draft_tokens

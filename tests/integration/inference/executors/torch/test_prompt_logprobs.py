"""Prompt log probabilities from both executors, compared with transformers in float32."""

import random

import numpy as np
import pytest
import torch

from berth.inference.core.engine import EngineCore
from berth.inference.executors.torch import sampler
from tests.support import checkpoints
from tests.support.engines import (
    EXECUTORS,
    final_outputs,
    load_executor,
    make_request,
    run_requests,
)

PROMPT = random.Random(0).choices(range(259), k=300)
SETTINGS = {"temperature": 0.5, "repetition_penalty": 2, "logit_bias": {PROMPT[9]: 5.0}}
REQUESTS = [
    make_request(range(20), max_tokens=130),
    make_request(PROMPT, max_tokens=0, prompt_logprobs=3),
    make_request([*PROMPT[:200], 1, 2], max_tokens=9, n=2, prompt_logprobs=3, **SETTINGS),
    make_request(PROMPT[:65], max_tokens=30, num_beams=3, prompt_logprobs=0),
    make_request(PROMPT[:1], max_tokens=1, prompt_logprobs=1),
]


@pytest.mark.parametrize("kind", EXECUTORS)
@pytest.mark.parametrize("variant", ["llama", "gemma3"])  # Gemma has sliding windows.
def test_scores_match_transformers_cached_or_not(random_checkpoint, monkeypatch, variant, kind):
    monkeypatch.setattr(sampler, "_SCORING_PIECE_ROWS", 50)
    folder = random_checkpoint(variant)
    reference, executor = checkpoints.load_reference(folder), load_executor(folder, kind=kind)
    engine = EngineCore(executor, 512, max_num_scored_tokens=120)
    run_requests(engine, [make_request(PROMPT[:100], max_tokens=0)])  # It is cached, but unscored.
    first, second = run_requests(engine, REQUESTS), run_requests(engine, REQUESTS)
    assert second[1][-1].num_cached_tokens == 288

    for index, request in enumerate(REQUESTS[1:], 1):
        prompt, count = request.prompt_token_ids, request.params.prompt_logprobs
        with torch.no_grad():
            rows = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(1).numpy()
        for outputs in (first[index], second[index]):
            scores = outputs[-1].prompt_logprobs
            assert [each.token_id for each in scores] == prompt[1:]
            for row, (token_id, logprob, rank, top) in zip(rows, scores, strict=True):
                assert abs(logprob - row[token_id]) < 2e-4
                assert (row > logprob + 2e-4).sum() < rank <= (row > logprob - 2e-4).sum()
                assert np.allclose([p for _, p in top], -np.sort(-row)[:count], atol=2e-4)
                assert all(abs(p - row[i]) < 2e-4 for i, p in top)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_cpu_scores_are_the_same_to_the_bit_in_any_batch(random_checkpoint, precision):
    executor = load_executor(random_checkpoint("gemma3"), precision)
    alone = [run_requests(EngineCore(executor, 512), [each])[0] for each in REQUESTS]
    limits = {"max_num_scored_tokens": 2, "max_speculative_batch_tokens": 12}
    cramped = EngineCore(executor, 23, max_num_batched_tokens=33, **limits)
    for expected, outputs in zip(alone, run_requests(cramped, REQUESTS), strict=True):
        assert outputs[-1].prompt_logprobs == expected[-1].prompt_logprobs
        assert final_outputs(outputs) == final_outputs(expected)
    assert cramped.scheduler.make_stats().num_preemptions


@pytest.mark.parametrize("kind", EXECUTORS)
def test_greedy_tokens_score_as_the_best_in_a_prompt(random_checkpoint, kind):
    engine = EngineCore(load_executor(random_checkpoint("llama"), kind=kind), 512)
    (outputs,) = run_requests(engine, [make_request([5], max_tokens=20, top_logprobs=0)])
    (choice,) = final_outputs(outputs)
    request = make_request([5, *choice.token_ids], max_tokens=0, prompt_logprobs=1)
    ((output,),) = run_requests(engine, [request])
    for generated, scored in zip(choice.logprobs, output.prompt_logprobs, strict=True):
        assert (scored.rank, scored.top_logprobs) == (1, ((scored.token_id, scored.logprob),))
        assert abs(scored.logprob - generated.logprob) <= (0 if kind == "cpu" else 2e-4)

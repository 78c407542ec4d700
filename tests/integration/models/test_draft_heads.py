"""Each family's head for multi-token prediction: what it drafts, and what it leaves unchanged."""

import random
import shutil
from functools import cache

import numpy as np
import pytest

from berth.inference.core.engine import EngineCore
from berth.inference.core.scheduler_request import SchedulerRequest
from berth.inference.core.speculation.head_proposer import HeadProposer
from berth.inference.core.speculation.proposer import Draft
from berth.inference.executor_interface import KVCacheSpec, SamplingMetadata
from berth.inference.executors.factory import load_executor
from berth.inference.sampling.strategy import Branch
from tests.support.checkpoints import edit_tensors
from tests.support.draft_heads import LAYOUTS, ReferenceHead, make_predictable
from tests.support.engines import (
    compute_all_logits,
    final_outputs,
    make_config,
    make_request,
    run_requests,
)

PROMPT = random.Random(0).choices(range(256), k=300)
GREEDY = SamplingMetadata()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return cache(lambda name: ReferenceHead(tmp_path_factory.mktemp(name), name))


class Driver:
    """Steps a scheduler with random output tokens, and records what the head drafts before each.

    A step verifies other random drafts, and accepts any number of them.
    """

    def __init__(self, folder, **settings):
        engine = EngineCore.from_config(make_config(folder, threads=1, draft_head=True, **settings))
        self.executor, self.scheduler = engine.executor, engine.scheduler
        self.pool = self.scheduler.kv_cache.paged[KVCacheSpec()].pool
        self.proposer = HeadProposer(self.executor.draft_head, self.pool, 256)
        self.random, self.drafted = random.Random(1), {}

    def run(self, *requests):
        for request in requests:
            self.scheduler.add_request(request)
        while self.scheduler.running or self.scheduler.waiting:
            self._draft([each for each in self.scheduler.running if len(each.sequences) == 1])
            batch, scheduled = self.scheduler.schedule()
            self.executor.execute_model(batch, [])
            for each in scheduled:
                branches = self._choose_branches(each.request) if each.needs_logits else []
                self.scheduler.update_from_output(each, branches)
            self.proposer.observe(batch, scheduled)
        assert self.pool.num_free_blocks == self.pool.num_blocks

    def _draft(self, requests):
        drafts = {Draft(request, [], GREEDY): [] for request in requests}
        active = list(drafts)
        for _ in range(3):
            for draft, token in zip(active[:], self.proposer.propose(active), strict=True):
                if token:
                    draft.token_ids.append(token.token_id)
                    drafts[draft].append(token)
                else:
                    active.remove(draft)
        for draft, tokens in drafts.items():
            if tokens:
                self.drafted[tuple(draft.request.sequences[0].token_ids)] = tokens
                draft.request.draft_token_ids = self.random.choices(range(256), k=4)

    def _choose_branches(self, request):
        draft, length = request.draft_token_ids, len(request.sequences[0].token_ids)
        accepted = draft[: self.random.randint(0, len(draft))]
        if length + len(accepted) + 1 >= len(request.prompt_token_ids) + request.max_tokens:
            return []
        # A request with several sequences forks in every step, and keeps only one near the end.
        is_ending = length + 4 >= len(request.prompt_token_ids) + request.max_tokens
        count = 1 if is_ending else request.num_seqs
        return [Branch(0, [*accepted, self.random.randrange(256)]) for _ in range(count)]


def assert_drafts_match(driver, reference, at_least):
    assert len(driver.drafted) >= at_least
    for token_ids, tokens in driver.drafted.items():
        expected = reference.draft(token_ids, len(tokens))
        np.testing.assert_allclose(tokens, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", LAYOUTS)
def test_drafts_match_the_reference_after_accepted_and_rejected_ones(reference, name):
    driver = Driver(reference(name).folder)
    driver.run(SchedulerRequest(0, PROMPT[:12], 24))
    assert_drafts_match(driver, reference(name), at_least=5)


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3"])
def test_drafts_match_after_chunked_prefill_prefix_hits_forks_and_preemption(reference, name):
    driver = Driver(reference(name).folder, kv_cache_tokens=320)
    driver.run(SchedulerRequest(0, PROMPT, 3))
    # It leaves the cached prefix exactly at the end of a block.
    again = SchedulerRequest(1, [*PROMPT[:288], 7, 8, 9], 3)
    driver.run(again)
    assert again.num_cached_tokens == 288
    driver.run(SchedulerRequest(2, PROMPT[:9], 12, num_seqs=2))
    assert_drafts_match(driver, reference(name), at_least=3)

    driver = Driver(reference(name).folder, kv_cache_tokens=96)
    requests = [SchedulerRequest(i, PROMPT[i : i + 30], 24) for i in range(2)]
    driver.run(*requests)
    assert requests[1].num_preemptions
    assert_drafts_match(driver, reference(name), at_least=10)


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3"])
def test_a_good_heads_drafts_are_accepted_and_change_no_output(reference, tmp_path, name):
    folder = shutil.copytree(reference(name).folder, tmp_path / "model")
    make_predictable(folder, name)
    settings = [
        {"temperature": 0, "repetition_penalty": 2},
        {"temperature": 1, "top_logprobs": 2},
        {"temperature": 0, "num_beams": 2},
    ]
    outputs, stats = [], []
    for has_head in (True, False):
        executor = load_executor(make_config(folder, precision="int8", threads=1, draft_head=True))
        limit, head = (12, executor.draft_head) if has_head else (0, None)
        engine = EngineCore(executor, 64, max_speculative_batch_tokens=limit, draft_head=head)
        requests = [
            make_request(PROMPT[:20], max_tokens=40, ignore_eos=True, **x) for x in settings
        ]
        outputs.append([*map(final_outputs, run_requests(engine, requests))])
        stats.append(engine.scheduler.make_stats())
    assert outputs[0] == outputs[1]
    assert 30 < stats[0].num_accepted_tokens < stats[0].num_draft_tokens


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("name", ["qwen3_5_moe", "glm4_moe_lite", "nemotron_h"])
def test_the_models_logits_are_the_same_to_the_bit_with_a_head(reference, name, precision):
    folder = reference(name).folder
    configs = (make_config(folder, precision=precision, draft_head=x) for x in (True, False))
    with_head, without = map(load_executor, configs)
    assert with_head.draft_head and not without.draft_head
    logits = [compute_all_logits(each, PROMPT[:40], chunk=17) for each in (with_head, without)]
    np.testing.assert_array_equal(*logits)


@pytest.mark.parametrize(
    ("tensor", "edit", "problem"),
    [
        ("mtp.layers.0.mlp.up_proj.weight", None, "has no tensor"),
        ("mtp.norm.weight", None, "has no tensor"),
        ("mtp.fc.weight", lambda weight: weight[1:], "of shape"),
        ("mtp.fc.weight", lambda weight: weight * np.nan, "NaN"),
    ],
)
def test_a_model_runs_without_a_damaged_head(reference, tmp_path, caplog, tensor, edit, problem):
    folder = shutil.copytree(reference("qwen3_5").folder, tmp_path / "model")
    with edit_tensors(folder) as tensors:
        weight = tensors.pop(tensor)
        tensors |= {tensor: edit(weight)} if edit else {}
    executor = load_executor(make_config(folder, draft_head=True))
    assert executor.draft_head is None
    assert "runs without a draft head" in caplog.text and problem in caplog.text
    assert np.isfinite(compute_all_logits(executor, PROMPT[:4])).all()

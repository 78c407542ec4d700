"""On the CPU, a request's logits are the same to the bit, whatever else the engine is doing."""

import hashlib
import itertools
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from berth.inference.core.engine import MAX_SPECULATIVE_BATCH_TOKENS, EngineCore
from tests.support.engines import (
    compute_all_logits,
    final_outputs,
    load_executor,
    make_request,
    run_requests,
)
from tests.support.variants import RANDOM


class RecordingEngine:
    """An engine that records a digest of each row of logits, keyed by the tokens that led to it."""

    def __init__(self, executor, num_blocks, max_num_batched_tokens=256):
        self._executor = executor
        self._engine = EngineCore(executor, num_blocks, max_num_batched_tokens)
        self.digests = {}
        self.preempted_widths = set()  # of the requests that went on after a preemption
        self.max_distinct_widths = 0  # in one batch

    def run(self, requests):
        """Return the token ids and the score of each request's choices."""
        schedule, forward = self._engine.scheduler.schedule, self._executor.forward

        def schedule_and_record():
            batch, self._scheduled = schedule()
            return batch, self._scheduled

        def forward_and_record(batch):
            self._record(logits := forward(batch))
            return logits

        with (
            mock.patch.object(self._engine.scheduler, "schedule", schedule_and_record),
            mock.patch.object(self._executor, "forward", forward_and_record),
        ):
            results = run_requests(self._engine, requests)
        self.num_cached_tokens = [outputs[-1].num_cached_tokens for outputs in results]
        return [[(c.token_ids, c.score) for c in final_outputs(outputs)] for outputs in results]

    def _record(self, logits):
        sampled = [scheduled for scheduled in self._scheduled if scheduled.needs_logits]
        for scheduled in sampled:
            request = scheduled.request
            for row, sequence in enumerate(request.sequences, scheduled.first_logits_row):
                digest = hashlib.sha256(logits[row]).digest()
                assert self.digests.setdefault(tuple(sequence.token_ids), digest) == digest
            if request.num_preemptions:
                self.preempted_widths.add(len(request.sequences))
        widths = {scheduled.request.num_seqs for scheduled in sampled}
        self.max_distinct_widths = max(self.max_distinct_widths, len(widths))


def has_state(executor):
    return getattr(executor, "has_recurrent_state", False)


def assert_batch_invariant(folder, precision, **settings):
    rng = random.Random(0)
    prefix = [rng.randrange(256) for _ in range(70)]
    requests = [
        make_request(prefix, max_tokens=40, num_beams=3, n=3),
        make_request(prefix[:33], max_tokens=60),
        make_request([*prefix[:50], 1, 2], max_tokens=36, num_beams=5),
        make_request(prefix[::-1], max_tokens=40, n=4, temperature=1, top_p=0.9, seed=5),
        make_request(prefix[:9], max_tokens=40, num_beams=8, n=2),
        make_request(prefix[:2], max_tokens=90, temperature=0.7, seed=1),
    ]
    executor = load_executor(folder, precision, threads=1, **settings)
    digests, expected = {}, []
    for request in requests:
        alone = RecordingEngine(executor, 512)
        expected += alone.run([request])
        digests |= alone.digests

    # All together on more threads, and then again from the prefix cache.
    executor = load_executor(folder, precision, threads=3, **settings)
    together = RecordingEngine(executor, 512)
    assert together.run(requests) == expected
    assert together.digests == digests and together.max_distinct_widths == 5
    assert together.run(requests) == expected
    if has_state(executor):  # A prefix is reused only where the recurrent state was kept.
        assert any(together.num_cached_tokens)
    else:
        assert together.num_cached_tokens == [64, 32, 48, 64, 0, 0]

    # With chunked prefill, and with so few blocks that beam searches are preempted.
    small = RecordingEngine(executor, 34, max_num_batched_tokens=23)
    assert small.run(requests * 2) == expected * 2
    assert small.digests == digests and max(small.preempted_widths) > 1

    # With single sequences preempted. The salts keep them from sharing blocks.
    tiny = RecordingEngine(executor, 6)
    salted = [replace(requests[5], cache_salt=bytes([n])) for n in range(3)]
    assert tiny.run(salted) == [expected[5]] * 3
    assert tiny.preempted_widths == {1}
    assert all(digests[token_ids] == digest for token_ids, digest in tiny.digests.items())


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
@pytest.mark.parametrize("variant", [name for name in RANDOM if RANDOM[name].is_thorough])
def test_every_kernel_is_batch_invariant(random_checkpoint, variant, precision, instruction_set):
    assert_batch_invariant(random_checkpoint(variant), precision)


@pytest.mark.parametrize("variant", [name for name in RANDOM if not RANDOM[name].is_thorough])
def test_the_other_families_are_batch_invariant(random_checkpoint, variant):
    assert_batch_invariant(random_checkpoint(variant), "float32")


@pytest.mark.parametrize("variant", ["gpt_oss", "deepseek_v3"])
def test_an_int8_kv_cache_is_batch_invariant(random_checkpoint, variant):
    assert_batch_invariant(random_checkpoint(variant), "int8", kv_precision="int8")


@pytest.mark.parametrize("variant", RANDOM)
def test_speculation_changes_no_bit(random_checkpoint, variant):
    """With only two likely tokens, the text repeats itself and drafts are proposed."""
    options = {"max_tokens": 40, "logit_bias": {1: 30.0, 2: 30.0}, "top_logprobs": 3}
    executor = load_executor(random_checkpoint(variant), "int8")
    results = []
    for limit in (0, MAX_SPECULATIVE_BATCH_TOKENS):
        engine = EngineCore(executor, 512, max_speculative_batch_tokens=limit)
        (outputs,) = run_requests(engine, [make_request([1, 2, 2, 1] * 9, **options)])
        results.append([x for output in outputs for each in output.outputs for x in each.logprobs])
    assert results[0] == results[1] and len(results[0]) == 40
    assert engine.scheduler.make_stats().num_draft_tokens


@pytest.mark.parametrize("variant", [name for name in RANDOM if RANDOM[name].is_thorough])
def test_step_times_change_a_long_prompts_chunks_but_no_bit(random_checkpoint, variant):
    rng, executor = random.Random(0), load_executor(random_checkpoint(variant), "int8")
    requests = [
        make_request(rng.choices(range(256), k=length), max_tokens=max_tokens, top_logprobs=3)
        for length, max_tokens in [(700, 4), (5, 30)]
    ]
    erratic_times = itertools.accumulate(rng.expovariate(100) for _ in itertools.count())
    results, chunk_sizes = [], []
    for clock in (None, erratic_times.__next__):
        with mock.patch.object(executor, "execute_model", wraps=executor.execute_model) as execute:
            results.append(run_requests(EngineCore(executor, 512, clock=clock), requests))
        chunk_sizes.append([len(call.args[0].input_ids) for call in execute.call_args_list])
    assert results[0] == results[1] and chunk_sizes[0] != chunk_sizes[1]


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_smollm2_is_batch_invariant(smollm, precision):
    assert_batch_invariant(smollm, precision)


@pytest.mark.parametrize("variant", ["llama", "qwen2"])
def test_a_long_sequence_gives_the_same_bits_on_one_thread_or_many(
    random_checkpoint, variant, instruction_set
):
    """With small chunks and several threads, attention gives each segment a task of its own."""
    folder, token_ids = random_checkpoint(variant), random.Random(0).choices(range(256), k=1020)
    np.testing.assert_array_equal(
        compute_all_logits(load_executor(folder, "int8", threads=1), token_ids, 256),
        compute_all_logits(load_executor(folder, "int8", threads=3), token_ids, 5),
    )

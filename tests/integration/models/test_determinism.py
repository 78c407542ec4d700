"""A request's logits are the same to the bit, whatever else the engine is doing."""

import hashlib
import random
from dataclasses import replace

import numpy as np
import pytest

from berth.inference.core.engine import EngineCore
from tests.support.engines import (
    compute_all_logits,
    final_outputs,
    load_executor,
    make_request,
    run_requests,
)


class Observed:
    """An engine that notes a digest of each row of logits under the tokens that led to it."""

    def __init__(self, executor, blocks, step_rows=256):
        self.kv_cache_specs, self._executor = executor.kv_cache_specs, executor
        self.engine = EngineCore(self, blocks, step_rows)
        self.digests, self.preempted_widths, self.widths_together = {}, set(), 0
        schedule = self.engine.scheduler.schedule

        def watch():
            step, self._scheduled = schedule()
            return step, self._scheduled

        self.engine.scheduler.schedule = watch

    def execute_model(self, step, queries):
        answers = self._executor.execute_model(step, queries)
        decoding = [work for work in self._scheduled if work.decodes]
        for work in decoding:
            for output, sequence in enumerate(work.request.sequences, work.first_output):
                digest = hashlib.sha256(self._executor._logits[output]).digest()
                assert self.digests.setdefault(tuple(sequence.tokens), digest) == digest
            if work.request.num_preemptions:
                self.preempted_widths.add(len(work.request.sequences))
        self.widths_together = max(
            self.widths_together, len({w.request.num_seqs for w in decoding})
        )
        return answers


def check_independence(folder, precision):
    rng = random.Random(0)
    stem = [rng.randrange(256) for _ in range(70)]
    jobs = [
        make_request(stem, max_tokens=40, num_beams=3, choices=3),
        make_request(stem[:33], max_tokens=60),
        make_request([*stem[:50], 1, 2], max_tokens=36, num_beams=5),
        make_request(stem[::-1], max_tokens=40, choices=4, temperature=1, top_p=0.9, seed=5),
        make_request(stem[:9], max_tokens=40, num_beams=8, choices=2),
        make_request(stem[:2], max_tokens=90, temperature=0.7, seed=1),
    ]

    def outcome(results):
        return [
            [(end.tokens, end.score) for end in final_outputs(progress)] for progress in results
        ]

    executor = load_executor(folder, precision, threads=1)
    digests, expected = {}, []
    for each in jobs:
        alone = Observed(executor, 512)
        expected += outcome(run_requests(alone.engine, [each]))
        digests |= alone.digests

    executor = load_executor(folder, precision, threads=3)
    mixed = Observed(executor, 512)
    assert outcome(run_requests(mixed.engine, jobs)) == expected
    assert mixed.digests == digests and mixed.widths_together == 5

    again = run_requests(mixed.engine, jobs)
    assert outcome(again) == expected
    assert [progress[-1].cached_tokens for progress in again] == [64, 32, 48, 64, 0, 0]

    cramped = Observed(executor, 34, step_rows=23)
    assert outcome(run_requests(cramped.engine, jobs * 2)) == expected * 2
    assert cramped.digests == digests and max(cramped.preempted_widths) > 1

    cramped = Observed(executor, 6)
    unshared = [replace(jobs[5], salt=bytes([n])) for n in range(3)]
    assert outcome(run_requests(cramped.engine, unshared)) == [expected[5]] * 3
    assert cramped.preempted_widths == {1}
    assert all(digests[tokens] == digest for tokens, digest in cramped.digests.items())


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
@pytest.mark.parametrize("variant", ["llama", "mistral", "qwen2", "qwen3_moe", "gemma3"])
def test_random_checkpoints(random_checkpoint, variant, precision, instruction_set):
    check_independence(random_checkpoint(variant), precision)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_smollm(smollm, precision):
    check_independence(smollm, precision)


@pytest.mark.parametrize("variant", ["llama", "qwen2"])
def test_segments_give_the_same_bits_on_one_thread_or_many(
    random_checkpoint, variant, instruction_set
):
    tokens = random.Random(0).choices(range(256), k=1020)
    found = [
        compute_all_logits(
            load_executor(random_checkpoint(variant), "int8", threads=threads), tokens, chunk
        )
        for threads, chunk in ((1, 256), (3, 5))
    ]
    np.testing.assert_array_equal(*found)

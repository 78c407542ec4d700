"""Results are the same to the bit on any number of threads. ThreadSanitizer runs these too."""

import random
import subprocess
import sys
import threading

import numpy as np
import pytest

from berth.inference.core.engine import EngineCore
from berth.inference.executor_interface import RandomSamplingParams, SamplingMetadata
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.sampler import sample_tokens
from tests.support.engines import compute_all_logits, load_executor, make_request, run_requests
from tests.support.kernels import ACTIVATIONS, int32, pack, random_normal, run_kernel

THREAD_COUNTS = (3, 8, 64)  # 64 threads form several of the pool's groups
FASTEST = _kernels.instruction_sets()[0]


@pytest.fixture(autouse=True)
def stop_threads():
    yield
    _kernels.set_threads(1)


@pytest.mark.parametrize("variant", ["llama", "qwen3_moe", "deepseek_v3", "qwen3_5", "nemotron_h"])
def test_dense_sparse_and_hybrid_models(random_checkpoint, variant):
    prompt = random.Random(0).choices(range(256), k=200)
    options = {"max_tokens": 3, "top_logprobs": 3}
    requests = [
        make_request(prompt[:20], num_beams=3, max_tokens=3),
        make_request(prompt[5:40], n=2, temperature=1, top_p=0.9, **options),
        make_request(prompt[:2], **options | {"max_tokens": 6}),  # It ends as a batch of one.
    ]
    executor = load_executor(random_checkpoint(variant), "int8")

    def run(threads):
        _kernels.set_threads(threads)
        logits = compute_all_logits(executor, prompt)
        return logits.tobytes(), run_requests(EngineCore(executor, 512), requests)

    expected = run(1)
    for threads in THREAD_COUNTS:
        assert run(threads) == expected


def test_sampling_a_row_in_parts():
    rows = list(random_normal(2, 70001) * 2)
    metadata = [
        SamplingMetadata(num_candidates=3, num_top_logprobs=20),
        SamplingMetadata(random_sample=RandomSamplingParams(0.8, 30000, 0.9, 0, 0.7)),
    ]
    _kernels.set_threads(1)
    expected = sample_tokens(FASTEST, rows, metadata)
    for threads in THREAD_COUNTS:
        _kernels.set_threads(threads)
        assert sample_tokens(FASTEST, rows, metadata) == expected
        for row, each, output in zip(rows, metadata, expected, strict=True):
            assert sample_tokens(FASTEST, [row], [each]) == [output]


def test_every_task_runs_once_in_a_very_large_region():
    _kernels.set_threads(40)
    x, ones = np.zeros((200_001, 1), np.float32), np.ones((200_001, 1), np.float32)
    run_kernel(FASTEST, "multiply", len(x), x, ones, ones, x, 0)
    assert (x == 1).all()


def test_two_callers_share_the_pool():
    _kernels.set_threads(20)
    arrays, ones = np.zeros((2, 50, 4), np.float32), np.ones((50, 4), np.float32)

    def add_ones(x):
        for rows in [*range(2, 51)] * 4:
            run_kernel(FASTEST, "multiply", rows, x, ones, ones, x, 0)

    callers = [threading.Thread(target=add_ones, args=(x,)) for x in arrays]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert (arrays == 4 * np.minimum(49, 50 - np.arange(50))[:, None]).all()


def test_the_pool_keeps_running_when_its_counters_wrap_around():
    """A new process's counters are 256 regions short of that."""
    script = f"""
import numpy as np
from berth.inference.executors.cpu import _kernels
_kernels.set_threads(2)
x, ones = np.zeros((8, 1), np.float32), np.ones((8, 1), np.float32)
program = _kernels.Program({FASTEST!r})
program.multiply(np.array([8], np.int32), x, ones, ones, x, 0)
for _ in range(600):
    program.run()
assert (x == 600).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def count_regions(program):
    _kernels.profile_threads(True)
    program.run()
    return _kernels.profile_threads(False)[0]


@pytest.mark.parametrize(
    ("second_input", "second_residual", "regions"), [(1, None, 1), (2, None, 2), (1, 2, 2)]
)
def test_a_norm_and_independent_layers_share_a_region(second_input, second_residual, regions):
    _kernels.set_threads(3)
    scales, weights = random_normal(64), random_normal(2, 64, 64)
    first, second = pack(weights[0], "int8"), pack(weights[1], "float32")

    def list_operations(a):
        residual = None if second_residual is None else a[second_residual]
        return [
            ("norm", a[1], a[0], scales, None, 1e-5),
            ("linear", a[2], a[1], first, None, None, 0),
            ("linear", a[3], a[second_input], second, None, residual, 0),
        ]

    fused, separate = random_normal(4, 9, 64), random_normal(4, 9, 64)
    program, counter = _kernels.Program(FASTEST), int32([9])
    for name, *arguments in list_operations(fused):
        getattr(program, name)(counter, *arguments)
    for name, *arguments in list_operations(separate):
        run_kernel(FASTEST, name, 9, *arguments)
    assert count_regions(program) == regions
    np.testing.assert_array_equal(fused, separate)


def test_the_experts_of_a_layer_share_a_region():
    _kernels.set_threads(3)
    x, logits, weights = random_normal(1, 64), random_normal(1, 8), random_normal(8 * 64, 64)
    matrix, program = pack(weights, "int8"), _kernels.Program(FASTEST)
    layers = (matrix, matrix, None, ACTIVATIONS["SILU_AND_MUL"]), (matrix, None, None, 0), 64
    routing = (4, 1, 1, False, True, 0, *np.ones((2, 8), np.float32))
    program.fused_moe(int32([1]), np.empty_like(x), x, logits, None, *layers, routing)
    assert count_regions(program) == 1

"""Plans for models on the CPU."""

import pytest

from tests.support.plans import (
    GIB,
    SMALL_LLAMA,
    WHISPER_LARGE,
    codes,
    describe_cpu,
    flag_value,
)
from tests.support.shapes import LLAMA_8B, LLAMA_70B, QWEN3_30B


@pytest.fixture
def on_cpu(plan):
    def replicas(cpu, *configs, **options):
        result = plan({"cpu": cpu, "devices": []}, *configs or [LLAMA_8B], **options)
        return [replica for model in result.models for replica in model.replicas]

    return replicas


def test_model_gets_its_full_context_if_it_fits(on_cpu):
    (replica,) = on_cpu(describe_cpu(128, 6))
    assert (flag_value(replica, "--precision"), replica.threads, replica.cpus) == ("int8", 6, ())
    assert replica.context == replica.kv_tokens == 131072
    norms, column_scales = 65 * 4096, 32 * (3 * 4096 + 14336) + 2 * 4096
    matrix_bytes = (8_030_261_248 - norms) * 33 // 32 + 4 * column_scales
    assert replica.memory.weights_bytes == matrix_bytes + 4 * norms


def test_context_is_shortened_if_memory_is_short(on_cpu):
    (replica,) = on_cpu(describe_cpu(16))
    assert 14 * GIB < replica.memory.total_bytes <= 14.4 * GIB
    assert replica.context == replica.kv_tokens < 131072


def test_given_context_and_threads_are_kept(on_cpu):
    (replica,) = on_cpu(describe_cpu(16), context=40000, threads=3)
    assert (replica.context, replica.kv_tokens, replica.threads) == (40000, 40000, 3)


def test_each_numa_node_gets_a_pinned_replica(on_cpu):
    assert [r.cpus for r in on_cpu(describe_cpu(256, 8, nodes=2))] == [(0, 1, 2, 3), (4, 5, 6, 7)]
    assert [r.cpus for r in on_cpu(describe_cpu(256, 8, nodes=2), replicas=3)] == [
        (0, 1),
        (4, 5, 6, 7),
        (2, 3),
    ]
    assert len({r.devices for r in on_cpu(describe_cpu(256, 8, nodes=2), LLAMA_8B, LLAMA_8B)}) == 2


def test_model_too_large_for_a_numa_node_spans_them(on_cpu):
    (replica,) = on_cpu(describe_cpu(128, 8, nodes=2), LLAMA_70B)
    assert (replica.threads, replica.cpus) == (8, ())


def test_vllm_is_told_its_cache_and_cores(on_cpu):
    _, second = on_cpu(describe_cpu(256, 8, nodes=2), QWEN3_30B, engine="vllm")
    assert second.env["VLLM_CPU_OMP_THREADS_BIND"] == "4-7"
    assert int(second.env["VLLM_CPU_KVCACHE_SPACE"]) * GIB == second.memory.kv_bytes >= 12 * GIB


@pytest.mark.parametrize(
    ("gib", "options", "code", "remedy"),
    [
        (16, {"context": 131072}, "insufficient_memory", "shorter_context"),
        (16, {"precision": "float32"}, "insufficient_memory", "lower_precision"),
        (16, {"replicas": 2}, "too_many_replicas", "lower_replicas"),
        (16, {"kv_tokens": 131072}, "insufficient_memory", "lower_kv_tokens"),
        (64, {"kv_tokens": 1024, "concurrency": 8}, "concurrency_too_high", "automatic_kv_tokens"),
        (4, {}, "insufficient_memory", "smaller_model"),
    ],
)
def test_model_that_does_not_fit_is_refused_with_a_remedy(refusal, gib, options, code, remedy):
    error = refusal({"cpu": describe_cpu(gib), "devices": []}, LLAMA_8B, **options)
    assert error.code == code and remedy in codes(error.remedies)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"context": 4096, "kv_tokens": 1024}, "conflicting_options"),
        ({"tensor_parallel": 2}, "invalid_parallelism"),
    ],
)
def test_impossible_settings_are_refused(refusal, options, code):
    assert refusal({"cpu": describe_cpu(64), "devices": []}, LLAMA_8B, **options).code == code


def test_a_kv_cache_below_the_shortest_context_is_not_blamed_on_memory(refusal):
    error = refusal({"cpu": describe_cpu(64), "devices": []}, LLAMA_8B, kv_tokens=64)
    assert "--kv-tokens 64 cannot hold one context of 256 tokens" in str(error)
    assert codes(error.remedies) == ["automatic_kv_tokens"]


def test_more_threads_than_cores_get_a_warning(plan):
    result = plan({"cpu": describe_cpu(64, 4), "devices": []}, SMALL_LLAMA, threads=3, replicas=2)
    assert codes(result.warnings) == ["too_many_threads"]


def test_whisper_shares_a_gpu_or_moves_to_the_cpu_if_allowed(plan, refusal):
    both = plan("RTX-A6000", WHISPER_LARGE, LLAMA_8B, context="8k").models
    assert [model.replicas[0].device_ids for model in both] == [["cuda:0"]] * 2
    error = refusal("RTX-4090+16GiB-RAM", WHISPER_LARGE, LLAMA_8B, context="8k")
    assert "on_demand" in codes(error.remedies)

    result = plan("RTX-4090+16GiB-RAM", WHISPER_LARGE, LLAMA_8B, context="8k", device="gpu,cpu")
    speech, text = result.models
    (replica,) = speech.replicas
    assert (speech.engine, speech.context, text.engine, text.context) == (
        "builtin",
        448,
        "vllm",
        8192,
    )
    scale_bytes = 4 * 32 * (9 * 1280 + 2 * 5120)
    assert replica.memory.weights_bytes == pytest.approx(1.54e9 * 33 / 32 + scale_bytes, rel=0.01)
    assert (
        1 < int(flag_value(replica, "--windows")) < 16 and replica.memory.total_bytes < 14.4 * GIB
    )
    assert result.warnings[0].code == "cpu_fallback"


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({}, {}, ["thread_per_core"]),
        ({"slow_cores": 4}, {}, ["thread_per_core", "slow_cores_unused"]),
        ({"cores": 2}, {}, ["threads_within_quota"]),
        ({"slow_cores": 4}, {"threads": 3}, []),
    ],
)
def test_the_plan_explains_its_threads(plan, changes, options, expected):
    hardware = {"cpu": describe_cpu(64, 4) | changes, "devices": []}
    (model,) = plan(hardware, LLAMA_8B, **options).models
    assert [code for code in codes(model.reasons) if "thread" in code or "core" in code] == expected

import pytest

from berth.errors import InputError
from tests.support.plans import GIB, flag, host
from tests.support.shapes import LLAMA_8B, LLAMA_70B, QWEN3_30B


@pytest.fixture
def on_cpu(plan):
    def replicas(cpu, *configs, **options):
        placement = plan({"cpu": cpu, "devices": []}, *configs or [LLAMA_8B], **options)
        return [replica for model in placement.models for replica in model.replicas]

    return replicas


def test_with_room_it_takes_the_models_context(on_cpu):
    (replica,) = on_cpu(host(128, 6))
    assert (flag(replica, "--precision"), replica.threads, replica.cpus) == ("int8", 6, ())
    assert replica.context == replica.kv_tokens == 131072
    assert replica.memory.weights_bytes == 8_030_261_248 * 33 // 32


def test_short_of_room_it_shortens_the_context(on_cpu):
    (replica,) = on_cpu(host(16))
    assert 14 * GIB < replica.memory.total_bytes <= 14.4 * GIB
    assert replica.context == replica.kv_tokens < 131072


def test_given_values_are_kept(on_cpu):
    (replica,) = on_cpu(host(16), context=40000, threads=3)
    assert (replica.context, replica.kv_tokens, replica.threads) == (40000, 40000, 3)


def test_a_replica_for_each_numa_node(on_cpu):
    assert [r.cpus for r in on_cpu(host(256, 8, nodes=2))] == [(0, 1, 2, 3), (4, 5, 6, 7)]
    assert [r.cpus for r in on_cpu(host(256, 8, nodes=2), replicas=3)] == [
        (0, 1),
        (4, 5, 6, 7),
        (2, 3),
    ]
    assert len({r.devices for r in on_cpu(host(256, 8, nodes=2), LLAMA_8B, LLAMA_8B)}) == 2


def test_one_that_no_node_holds_spans_them(on_cpu):
    (replica,) = on_cpu(host(128, 8, nodes=2), LLAMA_70B)
    assert (replica.threads, replica.cpus) == (8, ())


def test_vllm_is_told_its_cache_and_cores(on_cpu):
    _, second = on_cpu(host(256, 8, nodes=2), QWEN3_30B, engine="vllm")
    assert second.env["VLLM_CPU_OMP_THREADS_BIND"] == "4-7"
    assert int(second.env["VLLM_CPU_KVCACHE_SPACE"]) * GIB == second.memory.kv_bytes >= 12 * GIB


@pytest.mark.parametrize(
    ("gib", "options", "advice"),
    [
        (16, {"context": 131072}, "a shorter context"),
        (16, {"precision": "float32"}, "leaving out --precision float32"),
        (16, {"replicas": 2}, "--replicas 1"),
        (4, {}, "smaller model"),
        (64, {"context": 4096, "kv_tokens": 1024}, "cannot hold one"),
        (64, {"tensor_parallel": 2}, "does not split"),
    ],
)
def test_or_refused_with_advice(on_cpu, gib, options, advice):
    with pytest.raises(InputError, match=advice):
        on_cpu(host(gib), **options)


WHISPER_LARGE = {"model_type": "whisper", "vocab_size": 51866, "num_mel_bins": 128, "d_model": 1280}
for half in ("encoder", "decoder"):
    WHISPER_LARGE |= {f"{half}_layers": 32, f"{half}_attention_heads": 20, f"{half}_ffn_dim": 5120}


def test_whisper_beside_a_language_model(plan):
    both = plan("RTX-A6000", WHISPER_LARGE, LLAMA_8B, context="8k").models
    assert [model.replicas[0].device_ids for model in both] == [["cuda:0"]] * 2
    with pytest.raises(InputError, match=r"does not fit beside(.|\n)*--on-demand"):
        plan("RTX-4090+16GiB-RAM", WHISPER_LARGE, LLAMA_8B, context="8k")

    placement = plan("RTX-4090+16GiB-RAM", WHISPER_LARGE, LLAMA_8B, context="8k", device="gpu,cpu")
    speech, text = placement.models
    (replica,) = speech.replicas
    assert (speech.engine, speech.context, text.engine, text.context) == (
        "builtin",
        448,
        "vllm",
        8192,
    )
    assert replica.memory.weights_bytes == pytest.approx(1.54e9 * 33 / 32, rel=0.01)
    assert 1 < int(flag(replica, "--windows")) < 16 and replica.memory.total_bytes < 14.4 * GIB
    assert "RUNS ON THE CPU" in placement.warnings[0]

"""`--kv-precision`, which each engine either honors or refuses."""

import pytest

from tests.support.plans import GIB, SMALL_LLAMA, WHISPER_LARGE, flag_value
from tests.support.shapes import LLAMA_8B, write_dense_gguf

LAPTOP = "8 cores+16GiB RAM"
HEADS = 32 * 2 * 8  # Llama 8B's cached heads of 128 values, for each token


@pytest.mark.parametrize(
    ("precision", "kv_precision", "head_bytes"),
    [
        ("int8", "auto", 256),
        ("float32", "auto", 512),
        ("float32", "float16", 256),
        ("int4", "int8", 132),
    ],
)
def test_the_builtin_engine_counts_the_caches_type(plan, precision, kv_precision, head_bytes):
    options = {"precision": precision, "kv_precision": kv_precision}
    replica = plan("32 cores+256GiB RAM", LLAMA_8B, **options).models[0].replicas[0]
    assert replica.memory.kv_bytes == replica.kv_tokens * HEADS * head_bytes
    given = flag_value(replica, "--kv-precision") if "--kv-precision" in replica.command else "auto"
    assert given == kv_precision


def test_cross_attention_is_counted_in_whole_blocks_with_scales(plan):
    replica = plan(LAPTOP, WHISPER_LARGE, kv_precision="int8").models[0].replicas[0]
    (pool,) = (pool for pool in replica.cache_pools if pool.kind == "cross_attention")
    assert pool.size_bytes == pool.capacity * 32 * 2 * 20 * 1504 * 68


def test_a_shortened_context_mentions_the_option_which_nearly_doubles_it(plan, refusal):
    usual, small = (plan(LAPTOP, LLAMA_8B, kv_precision=x).models[0] for x in ("auto", "int8"))
    assert small.context == pytest.approx(usual.context * 256 / 132, abs=512)
    assert "--kv-precision int8" in " ".join(usual.reasons)
    assert "--kv-precision" not in " ".join(small.reasons)
    remedies = refusal(LAPTOP, LLAMA_8B, context=small.context).remedies
    assert "Use --kv-precision int8 for an 8-bit KV cache." in remedies


def test_pytorch_and_vllm_refuse_what_they_cannot_do(plan, refusal):
    on_torch = {"engine": "builtin", "executor": "torch"}
    for options, fix in [
        ({"kv_precision": "int8", **on_torch}, "--executor cpu"),
        ({"kv_precision": "float16", **on_torch}, "add --precision float16"),
        ({"kv_precision": "int8"}, "--kv-cache-dtype fp8"),
    ]:
        error = refusal("H100", SMALL_LLAMA, **options)
        assert error.code == "unsupported_option" and fix in str(error)
    result = plan("H100", SMALL_LLAMA, kv_precision="float16", precision="float16", **on_torch)
    assert flag_value(result.models[0].replicas[0], "--precision") == "float16"
    result = plan("H100", SMALL_LLAMA, kv_precision="int8", engine="builtin")
    assert result.models[0].replicas[0].backend == "cpu"


def test_llamacpp_gets_its_own_flags(plan, refusal, tmp_path):
    path = write_dense_gguf(tmp_path / "model.gguf", 4)
    replica = plan("H100", path, kv_precision="int8").models[0].replicas[0]
    assert flag_value(replica, "-ctk") == flag_value(replica, "-ctv") == "q8_0"
    assert replica.memory.kv_bytes == 5 * GIB * 17 / 32
    error = refusal("H100", path, kv_precision="int8", engine_args="--cache-type-v q4_0")
    assert error.code == "conflicting_options" and "--cache-type-v" in str(error)
    error = refusal("H100", path, kv_precision="int8", engine_args="-fa off")
    assert "flash attention" in str(error)

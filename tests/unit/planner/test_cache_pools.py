"""The built-in engine's pools and weights, for models with several kinds of state."""

import pytest

from berth.checkpoints.store import open_checkpoint
from berth.engines.builtin.weights import count_weights_bytes
from berth.protocol.engine_limits import GPU_MAX_NUM_BATCHED_TOKENS, MAX_NUM_SEQS, count_state_slots
from tests.support.adapters import CPU, estimate, gpu, make_config
from tests.support.plans import GIB, SMALL_LLAMA, WHISPER_LARGE, codes, flag_value
from tests.support.shapes import AWQ, GEMMA3_27B, QWEN3_5_9B, write_config

LAPTOP, SERVER = "8 cores+16GiB RAM", "32 cores+256GiB RAM"
# Qwen3.5-9B has 24 layers of Gated DeltaNet, each with a matrix for each head and 3 past inputs.
STATE_BYTES = 24 * (32 * 128 * 128 + 3 * 8192) * 4
GPT_OSS_20B = {
    **{"model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "head_dim": 64},
    **{"intermediate_size": 2880, "num_local_experts": 32, "num_experts_per_tok": 4},
    **{"num_hidden_layers": 24, "num_attention_heads": 64, "num_key_value_heads": 8},
    **{"sliding_window": 128, "quantization_config": {"quant_method": "mxfp4"}},
}


@pytest.fixture
def replica(plan):
    """Returns the JSON of the first replica, with its pools' capacities by kind."""

    def plan_replica(hardware, config, **options):
        result = plan(hardware, config, engine="builtin", **options)
        content = result.to_json()["models"][0]["replicas"][0]
        pools = content["cache_pools"]
        assert sum(pool["size_bytes"] for pool in pools) == content["memory"]["kv_bytes"]
        content["context"] = result.models[0].context
        return content | {pool["kind"]: pool["capacity"] for pool in pools}

    return plan_replica


def read_flag(replica, name):
    return int(replica["command"][replica["command"].index(name) + 1])


def test_sliding_layers_keep_only_their_windows(replica, tmp_path):
    gemma, layer_bytes = open_checkpoint(write_config(tmp_path, GEMMA3_27B)), 2 * 16 * 128 * 2
    tight = gpu(67)  # It holds one context, and little more.
    least = estimate("builtin", gemma, [tight], make_config(context=131072), context=131072)
    full, window = least.cache_pools
    assert (full.capacity, full.size_bytes) == (131072, 10 * GIB) and not least.shortfall_bytes
    assert window.size_bytes == 52 * window.capacity * layer_bytes
    assert 4 * 1024 < window.capacity < 5 * 1024 + GPU_MAX_NUM_BATCHED_TOKENS  # 4 beams, 1 step

    h100 = replica("H100", GEMMA3_27B)
    assert h100["context"] == 131072 <= h100["full_attention"] == read_flag(h100, "--kv-tokens")
    assert 16 * 1024 < h100["sliding_window"] == read_flag(h100, "--window-tokens")
    assert h100["memory"]["weights_bytes"] == pytest.approx(2 * 27.01e9, rel=0.001)  # text only


@pytest.mark.parametrize("options", [{}, {"context": 8192}])
def test_a_context_that_fills_the_memory_leaves_windows_for_four_beams(replica, options):
    found = replica("8 cores+31GiB RAM", GEMMA3_27B, **options)
    assert found["context"] < 131072 and found["sliding_window"] > 4 * 1024


def test_a_model_with_only_windows_counts_its_contexts_by_them(replica):
    mistral = SMALL_LLAMA | {"model_type": "mistral", "max_position_embeddings": 32768}
    found = replica(LAPTOP, mistral | {"sliding_window": 4096}, concurrency=20)
    assert "full_attention" not in found and found["full_contexts"] == 20
    assert 20 * 4096 < found["sliding_window"] < 21 * 4096
    assert replica(LAPTOP, mistral, kv_tokens=300000)["sliding_window"] == 300000


@pytest.mark.parametrize(
    ("hardware", "running", "saved"), [(LAPTOP, 16, 8), (SERVER, 32, 32), ("H200", 192, 192)]
)
def test_a_hybrid_gets_slots_that_suit_the_machine(replica, hardware, running, saved):
    found = replica(hardware, QWEN3_5_9B)
    assert (found["max_num_seqs"], found["saved_states"]) == (running, saved)
    assert read_flag(found, "--max-num-seqs") == running and found["context"] > 65536
    num_slots = read_flag(found, "--state-slots")
    assert num_slots == count_state_slots(running) + saved
    token_bytes = 8 * 2 * 4 * 256 * 2
    assert found["memory"]["kv_bytes"] == found["kv_tokens"] * token_bytes + num_slots * STATE_BYTES


def test_saved_states_are_kept_as_given_and_trade_against_the_context(replica):
    none, many = (replica(LAPTOP, QWEN3_5_9B, saved_states=count) for count in (0, 40))
    assert (none["saved_states"], many["saved_states"]) == (0, 40)
    assert none["context"] - many["context"] == pytest.approx(40 * STATE_BYTES / 32768, abs=256)


def test_default_slots_never_cost_a_given_context(replica, refusal):
    longest = replica(LAPTOP, QWEN3_5_9B)["context"] + 23 * STATE_BYTES // 32768 - 256
    found = replica(LAPTOP, QWEN3_5_9B, context=longest)
    assert (found["max_num_seqs"], found["saved_states"]) == (1, 0)
    error = refusal(LAPTOP, QWEN3_5_9B, context=longest, saved_states=4)
    assert "Use --saved-states 0 in place of 4." in error.remedies
    assert "is for 6 recurrent states" in str(error)


def test_concurrency_and_a_recipes_beams_each_get_a_slot(replica, refusal, tmp_path):
    assert replica(LAPTOP, QWEN3_5_9B, context=256, concurrency=70)["max_num_seqs"] == 70
    error = refusal(LAPTOP, QWEN3_5_9B, context=256, concurrency=150)
    assert error.code == "concurrency_too_high" and "lower_concurrency" in codes(error.remedies)
    error = refusal(SERVER, QWEN3_5_9B, context=256, concurrency=200, replicas=1)
    assert f"Use --concurrency {MAX_NUM_SEQS} in place of 200." in error.remedies

    write_config(tmp_path / "model", QWEN3_5_9B)
    (recipe := tmp_path / "r.yaml").write_text("source: ./model\nsampling: {num_beams: 40}")
    assert replica(LAPTOP, recipe)["max_num_seqs"] == 40


def test_saved_states_are_not_ignored_in_silence(plan, refusal):
    assert refusal("H100", QWEN3_5_9B, saved_states=4).code == "unsupported_option"
    (model,) = plan(LAPTOP, SMALL_LLAMA, saved_states=4).models
    assert any("--saved-states does not apply" in reason for reason in model.reasons)


def test_a_hybrid_leaves_room_for_a_second_model_at_any_concurrency(plan):
    hybrid, _ = plan(LAPTOP, QWEN3_5_9B, SMALL_LLAMA, context=1024, concurrency=32).models
    assert hybrid.replicas[0].max_num_seqs == 32


def test_whisper_has_a_pool_for_cross_attention(replica):
    assert replica(SERVER, WHISPER_LARGE)["cross_attention"] == 16


def test_unquantized_layers_beside_quantized_experts_become_int8_by_default(plan):
    def load(config, **options):
        (replica,) = plan(SERVER, config, **options).models[0].replicas
        return flag_value(replica, "--precision"), replica.memory.weights_bytes

    experts = 24 * 32 * 3 * 2880**2 * 4.5 / 8
    others = 24 * 2880 * 2 * (4096 + 512) + 2 * 201088 * 2880
    small = 4 * 24 * 32 * 4 * 2880  # The routers, and the experts' biases.
    for options, precision, weight_bytes in [
        ({}, "mixed", 33 / 32),
        ({"precision": "stored"}, "stored", 2),
    ]:
        expected = pytest.approx(experts + others * weight_bytes + small, rel=0.001)
        assert load(GPT_OSS_20B, **options) == (precision, expected)
    assert load(SMALL_LLAMA | AWQ)[0] == "stored"


def test_small_windows_are_not_starved_by_a_shortened_context(replica):
    found = replica(LAPTOP, GPT_OSS_20B | {"max_position_embeddings": 131072})
    assert found["context"] < 131072 and found["sliding_window"] > 16 * 128


def test_a_model_too_large_for_one_gpu_is_pointed_to_an_engine_that_splits_it(refusal):
    assert "Use --engine vllm." in refusal("4xL40S", GEMMA3_27B, engine="builtin").remedies


def test_mixed_counts_float_weights_and_their_column_scales_as_int8_does(tmp_path):
    checkpoint = open_checkpoint(write_config(tmp_path, SMALL_LLAMA))
    mixed, int8 = (count_weights_bytes(checkpoint, each) for each in ("mixed", "int8"))
    assert mixed == pytest.approx(int8, abs=1)


def test_a_matrix_is_padded_to_whole_panels_and_groups(tmp_path):
    def count_bytes(width):
        folder = write_config(tmp_path / str(width), SMALL_LLAMA | {"intermediate_size": width})
        return estimate("builtin", open_checkpoint(folder), [CPU]).device_memory[0].weights_bytes

    assert count_bytes(33) == count_bytes(64) > count_bytes(32)


@pytest.mark.parametrize("config", [QWEN3_5_9B, GPT_OSS_20B])
def test_vllm_keeps_the_gpus(plan, config):
    assert plan("H100", config).models[0].engine == "vllm"

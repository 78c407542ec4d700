"""Plans for safetensors models on vLLM."""

import re

import pytest

from tests.support.plans import (
    GIB,
    codes,
    describe_gpu,
    flag_value,
    parallel_configs,
    replica_devices,
)
from tests.support.shapes import AWQ, LLAMA_8B, LLAMA_70B, QWEN3_30B

SEVEN_HEADS = LLAMA_70B | {"num_attention_heads": 49, "num_key_value_heads": 7, "head_dim": 128}


@pytest.mark.parametrize(
    ("hardware", "options", "layout"),
    [
        ("8xH100", {}, ["TP1"] * 8),
        ("4xRTX-6000-Ada", {}, ["TP2"] * 2),
        ("4xRTX-6000-Ada-ECC", {}, ["TP2"] * 2),
        ("4xRTX-6000-Ada", {"concurrency": 6}, ["TP4"]),
        ("4xRTX-6000-Ada-ECC", {"concurrency": 6}, ["TP4"]),
        ("4xRTX-6000-Ada", {"engine_args": "-tp=4"}, ["TP4"]),
        ("8xH100", {"replicas": 3}, ["TP1"] * 3),
        ("3xRTX-5090", {}, ["TP1 x PP3"]),
        ("6xRTX-5090", {}, ["TP4"]),
        ("6xRTX-5090", {"replicas": 2}, ["TP1 x PP3"] * 2),
        ("H100+2xL40S+RTX-4090", {}, ["TP1", "TP2"]),
        ("L40S+2xRTX-4090", {}, ["TP1 x PP3"]),
    ],
)
def test_30b_moe_gets_the_smallest_split_that_holds_its_full_context(
    plan, hardware, options, layout
):
    result = plan(hardware, QWEN3_30B, **options)
    assert parallel_configs(result) == layout and result.models[0].context == 131072
    assert result.models[0].full_contexts >= options.get("concurrency", len(layout))


def test_old_vllm_gets_fewer_sequences_so_that_it_starts(plan):
    (replica, *_) = plan("8xH100", QWEN3_30B, engine_version="0.10.1").models[0].replicas
    assert int(flag_value(replica, "--max-num-seqs")) <= 256 and replica.kv_tokens >= 131072
    # With its own defaults, that version does not start on one GPU.
    defaults = "--max-num-seqs 1024 --gpu-memory-utilization 0.9"
    result = plan("8xH100", QWEN3_30B, engine_version="0.10.1", engine_args=defaults)
    assert parallel_configs(result)[0] == "TP2"


def test_command_has_the_split_the_context_and_the_device_mask(plan):
    second = plan("4xRTX-6000-Ada", QWEN3_30B, engine_args="--seed=-1").models[0].replicas[1]
    assert second.command[:2] == ("vllm", "serve") and flag_value(second, "--seed") == "-1"
    assert [flag_value(second, f) for f in ("--tensor-parallel-size", "--max-model-len")] == [
        "2",
        "131072",
    ]
    assert second.env["CUDA_VISIBLE_DEVICES"] == "2,3"
    assert second.env["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


def test_refusal_gives_the_shortfall_and_remedies_that_work(plan, refusal):
    error = refusal("RTX-4090", QWEN3_30B)
    assert error.code == "insufficient_memory" and re.search(r"3\d\.\d GiB more", str(error))
    remedies = {remedy.code: remedy for remedy in error.remedies}  # the last of each code
    assert (
        f"{plan('RTX-4090', QWEN3_30B | AWQ).models[0].context:,}" in remedies["quantized_weights"]
    )
    more = int(re.search(r"\d+", remedies["more_gpus"])[0])
    assert plan(f"{1 + more}xRTX-4090", QWEN3_30B).models[0].context == 131072
    assert plan(f"{more}xRTX-4090", QWEN3_30B).models[0].context < 131072


def test_context_is_the_longest_that_fits_and_a_longer_one_is_refused(plan, refusal):
    (model,) = plan("RTX-4090", LLAMA_8B).models
    assert 32768 < model.context < 131072 and "context_shortened" in codes(model.reasons)
    remedy = refusal("RTX-4090", LLAMA_8B, context=model.context + 256).remedies[0]
    assert remedy.code == "shorter_context" and f"--context {model.context} " in remedy
    with_fp8 = plan("RTX-4090", LLAMA_8B, engine_args="--kv-cache-dtype fp8").models[0].context
    assert with_fp8 == pytest.approx(2 * model.context, rel=0.01)


def test_shortened_context_leaves_a_margin_and_adds_no_pipeline_stages(plan):
    (replica,) = plan("2xH100", LLAMA_70B).models[0].replicas
    assert str(replica.parallel) == "TP2" and 1.05 < replica.full_contexts < 1.3


def test_an_earlier_model_leaves_room_for_a_later_one(plan):
    result = plan("6xH100", LLAMA_70B, LLAMA_70B, context="128k")
    assert parallel_configs(result, 0) == parallel_configs(result, 1) == ["TP1 x PP3"]


def test_wider_tensor_split_beats_a_long_pipeline(plan):
    large = LLAMA_70B | {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126}
    assert parallel_configs(plan("16xH100", large)) == ["TP8 x PP2"]


def test_requested_replicas_may_have_different_splits(plan):
    gpus = [describe_gpu(n, 80, free_gib=free) for n, free in enumerate([40, 80, 40, 80])]
    assert parallel_configs(plan({"devices": gpus}, QWEN3_30B, replicas=3, context="32k")) == [
        "TP2",
        "TP1",
        "TP1",
    ]


def test_no_remedy_moves_the_model_to_the_cpu_without_saying_so(refusal):
    remedies = refusal("T4", LLAMA_8B).remedies  # a T4 has no FP8
    assert "quantized_kv_cache" not in codes(remedies) and "FP8" not in " ".join(remedies)


def test_longer_context_is_no_reason_to_leave_the_gpu(plan):
    assert replica_devices(plan("RTX-4090", LLAMA_8B, device="gpu,cpu")) == [["cuda:0"]]


def test_flag_that_rules_out_the_gpus_gets_a_warning(plan):
    (warning,) = plan("2xT4", LLAMA_8B, engine_args="--kv-cache-dtype fp8").warnings
    assert warning.code == "cpu_fallback" and "compute capability" in warning


def test_options_of_each_alternative_give_that_layout(plan):
    for hardware, config in [("4xRTX-6000-Ada", QWEN3_30B), ("4xRTX-4090", LLAMA_8B)]:
        others = plan(hardware, config).models[0].alternatives
        assert others
        for other in others:
            words = other.options.split()
            options = {
                k[2:].replace("-", "_"): v for k, v in zip(words[::2], words[1::2], strict=True)
            }
            model = plan(hardware, config, **options).models[0]
            assert f"{len(model.replicas)} x {model.replicas[0].parallel}" == other.layout
            assert (model.context, model.full_contexts) == (other.context, other.full_contexts)


@pytest.mark.parametrize(
    ("config", "tensor", "dimension"),
    [
        (QWEN3_30B, 3, "32 attention heads"),
        (SEVEN_HEADS | {"num_attention_heads": 28}, 2, "7 KV heads"),
        (QWEN3_30B | AWQ, 4, "768.*AWQ.*128.*1, 2"),
    ],
)
def test_tensor_parallel_size_that_does_not_divide_is_refused(refusal, config, tensor, dimension):
    error = refusal("8xH100", config, tensor_parallel=tensor)
    assert error.code == "invalid_parallelism" and re.search(dimension, str(error))


def test_expert_or_pipeline_parallelism_fits_shapes_that_do_not_divide(plan):
    result = plan("4xL4", QWEN3_30B | AWQ, tensor_parallel=4, engine_args="-ep")
    assert parallel_configs(result) == ["TP4"]
    assert parallel_configs(plan("4xH100", SEVEN_HEADS)) == ["TP1 x PP3"]


def test_pipeline_stages_on_mixed_gpus_are_uneven(plan):
    (replica,) = plan("L40S+2xRTX-4090", QWEN3_30B).models[0].replicas
    large, *small = map(int, replica.env["VLLM_PP_LAYER_PARTITION"].split(","))
    assert large + sum(small) == 48 and large > 1.5 * max(small)


def test_tensor_parallel_groups_follow_the_fastest_links(plan):
    gpus = [describe_gpu(n, 48, links={"fabric": pair}) for n, pair in enumerate("abba")]
    assert replica_devices(plan({"devices": gpus}, QWEN3_30B)) == [
        ["cuda:0", "cuda:3"],
        ["cuda:1", "cuda:2"],
    ]


def test_busy_gpus_are_left_out_until_they_are_needed(plan):
    gpus = [describe_gpu(0, 80, free_gib=60), describe_gpu(1, 80)]
    result = plan({"devices": gpus}, LLAMA_8B)
    assert replica_devices(result) == [["cuda:1"]] and result.unused["cuda:0"].code == "busy"
    busy = plan({"devices": gpus}, LLAMA_8B, replicas=2).models[0].replicas[0]
    assert float(flag_value(busy, "--gpu-memory-utilization")) * 80 < 59.5


def test_models_share_a_gpu_or_divide_the_machine(plan):
    first, second = (m.replicas[0] for m in plan("H100", LLAMA_8B, LLAMA_8B).models)
    assert (
        0.9 < sum(float(flag_value(r, "--gpu-memory-utilization")) for r in (first, second)) < 0.98
    )
    assert first.context == second.context == 131072
    result = plan("8xH100", LLAMA_8B, LLAMA_70B)
    assert (parallel_configs(result, 0), parallel_configs(result, 1)) == (["TP1"] * 4, ["TP4"])


def test_given_memory_utilization_is_kept_with_a_warning_or_refused(plan, refusal):
    result = plan("H100", LLAMA_8B, engine_args="--gpu-memory-utilization 0.995")
    (warning,) = result.warnings
    assert "0.995" in warning
    assert result.models[0].replicas[0].command.count("--gpu-memory-utilization") == 1
    busy = {"devices": [describe_gpu(0, 80, free_gib=60)]}
    error = refusal(busy, LLAMA_8B, engine_args="--gpu_memory_utilization=.9")
    assert error.code == "insufficient_memory"


def test_only_the_attention_layers_of_a_hybrid_model_take_kv_cache(plan):
    hybrid = LLAMA_8B | {"full_attention_interval": 4, "linear_num_value_heads": 32}
    hybrid |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    replica = plan("H100", hybrid).models[0].replicas[0]
    assert replica.memory.kv_bytes / replica.full_contexts == pytest.approx(4 * GIB, rel=0.03)


def test_old_gpus_get_float16_or_the_builtin_engine(plan, refusal):
    assert flag_value(plan("2xT4", LLAMA_8B).models[0].replicas[0], "--dtype") == "float16"
    (model,) = plan("P40+128GB-RAM", LLAMA_8B).models
    assert (model.engine, model.replicas[0].device_ids) == ("builtin", ["cuda:0"])
    assert flag_value(model.replicas[0], "--precision") == "float16"
    error = refusal("P40+128GB-RAM", LLAMA_8B, engine="vllm", device="gpu")
    assert error.code == "no_usable_device" and "compute capability" in str(error)


@pytest.mark.parametrize(
    ("options", "code", "figures", "remedy"),
    [
        ({"replicas": 3}, "too_many_replicas", "2 of the 3", "--replicas 2"),
        (
            {"concurrency": 40, "context": "128k"},
            "concurrency_too_high",
            "9 of the 40",
            "--concurrency 9",
        ),
        (
            {"concurrency": 6, "replicas": 2, "context": "128k"},
            "concurrency_too_high",
            "4 of the 6",
            "--concurrency 4",
        ),
        ({"tensor_parallel": 8}, "too_few_gpus", "8 GPUs", "4 more"),
        (
            {"tensor_parallel": 1, "pipeline_parallel": 1},
            "insufficient_memory",
            "GiB",
            "--tensor-parallel",
        ),
    ],
)
def test_settings_that_do_not_fit_are_refused_with_a_remedy(
    refusal, options, code, figures, remedy
):
    error = refusal("4xRTX-6000-Ada", QWEN3_30B, **options)
    assert error.code == code and figures in str(error) and remedy in " ".join(error.remedies)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"tensor_parallel": 2, "engine_args": "-tp 4"}, "conflicting_options"),
        ({"engine_args": "--port 1"}, "reserved_flag"),
        ({"engine_args": "--max-num-seqs many"}, "invalid_engine_flags"),
        ({"context": "1000k"}, "context_too_long"),
        ({"precision": "int8"}, "unsupported_option"),
        ({"engine_version": "new"}, "invalid_engine_version"),
    ],
)
def test_invalid_settings_are_refused(refusal, options, code):
    assert refusal("4xRTX-6000-Ada", QWEN3_30B, **options).code == code

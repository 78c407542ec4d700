import re

import pytest

from berth.errors import InputError
from tests.support.plans import GIB, card, flag, groups, splits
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
def test_a_30b_mixture_at_131072_tokens(plan, hardware, options, layout):
    placement = plan(hardware, QWEN3_30B, **options)
    assert splits(placement) == layout and placement.models[0].context == 131072
    assert placement.models[0].full_contexts >= options.get("concurrency", len(layout))


def test_an_old_vllms_sampler_is_reined_in(plan):
    (replica, *_) = plan("8xH100", QWEN3_30B, engine_version="0.10.1").models[0].replicas
    assert int(flag(replica, "--max-num-seqs")) <= 256 and replica.kv_tokens >= 131072
    # With its own defaults that version does not start.
    its_own = "--max-num-seqs 1024 --gpu-memory-utilization 0.9"
    assert (
        splits(plan("8xH100", QWEN3_30B, engine_version="0.10.1", engine_args=its_own))[0] == "TP2"
    )


def test_the_command(plan):
    second = plan("4xRTX-6000-Ada", QWEN3_30B, engine_args="--seed=-1").models[0].replicas[1]
    assert second.command[:2] == ("vllm", "serve") and flag(second, "--seed") == "-1"
    assert [flag(second, f) for f in ("--tensor-parallel-size", "--max-model-len")] == [
        "2",
        "131072",
    ]
    assert second.env["CUDA_VISIBLE_DEVICES"] == "2,3"
    assert second.env["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


def test_a_refusal_says_by_how_much_and_each_remedy_works(plan):
    with pytest.raises(InputError, match=r"it is 3\d\.\d GiB short") as refusal:
        plan("RTX-4090", QWEN3_30B)
    message = str(refusal.value)
    context = re.search(r"4-bit AWQ or GPTQ, with a context of ([\d,]+)", message)[1]
    assert f"{plan('RTX-4090', QWEN3_30B | AWQ).models[0].context:,}" == context
    more = int(re.search(r"(\d+) more cards like NVIDIA GeForce RTX 4090$", message, re.M)[1])
    assert plan(f"{1 + more}xRTX-4090", QWEN3_30B).models[0].context == 131072
    assert plan(f"{more}xRTX-4090", QWEN3_30B).models[0].context < 131072


def test_the_context_is_the_longest_that_fits_and_a_given_one_is_kept_or_refused(plan):
    (model,) = plan("RTX-4090", LLAMA_8B).models
    assert 32768 < model.context < 131072 and "longest that fits" in " ".join(model.reasons)
    with pytest.raises(InputError, match=f"a shorter context: --context {model.context}"):
        plan("RTX-4090", LLAMA_8B, context=model.context + 256)
    halved = plan("RTX-4090", LLAMA_8B, engine_args="--kv-cache-dtype fp8").models[0].context
    assert halved == pytest.approx(2 * model.context, rel=0.01)


def test_a_cut_context_leaves_a_margin_and_is_no_reason_for_stages(plan):
    (replica,) = plan("2xH100", LLAMA_70B).models[0].replicas
    assert str(replica.parallel) == "TP2" and 1.05 < replica.full_contexts < 1.3


def test_an_earlier_model_leaves_room_for_a_later_one(plan):
    placement = plan("6xH100", LLAMA_70B, LLAMA_70B, context="128k")
    assert splits(placement, 0) == splits(placement, 1) == ["TP1 x PP3"]


def test_more_cards_are_better_than_a_long_pipeline(plan):
    large = LLAMA_70B | {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126}
    assert splits(plan("16xH100", large)) == ["TP8 x PP2"]


def test_replicas_that_are_asked_for_may_differ(plan):
    cards = [card(n, 80, free_gib=free) for n, free in enumerate([40, 80, 40, 80])]
    assert splits(plan({"devices": cards}, QWEN3_30B, replicas=3, context="32k")) == [
        "TP2",
        "TP1",
        "TP1",
    ]


def test_the_cpu_is_no_hidden_remedy_and_no_way_to_a_longer_context(plan):
    with pytest.raises(InputError) as refusal:
        plan("T4", LLAMA_8B)
    assert "FP8" not in str(refusal.value) and "8-bit cache" not in str(refusal.value)
    assert groups(plan("RTX-4090", LLAMA_8B, device="gpu,cpu")) == [["cuda:0"]]
    (warning,) = plan("2xT4", LLAMA_8B, engine_args="--kv-cache-dtype fp8").warnings
    assert "FP8 cache needs compute capability" in warning


def test_runner_ups_can_be_asked_for(plan):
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
    ("config", "tensor", "problem"),
    [
        (QWEN3_30B, 3, "32 attention heads"),
        (SEVEN_HEADS | {"num_attention_heads": 28}, 2, "7 KV heads"),
        (QWEN3_30B | AWQ, 4, "768 over 4 is not a multiple of the AWQ group of 128. Give 1, 2"),
    ],
)
def test_splits_that_do_not_divide(plan, config, tensor, problem):
    with pytest.raises(InputError, match=problem):
        plan("8xH100", config, tensor_parallel=tensor)


def test_whole_experts_need_not_divide_and_stages_stand_in(plan):
    assert splits(plan("4xL4", QWEN3_30B | AWQ, tensor_parallel=4, engine_args="-ep")) == ["TP4"]
    assert splits(plan("4xH100", SEVEN_HEADS)) == ["TP1 x PP3"]


def test_stages_on_unlike_cards_are_uneven(plan):
    (replica,) = plan("L40S+2xRTX-4090", QWEN3_30B).models[0].replicas
    large, *small = map(int, replica.env["VLLM_PP_LAYER_PARTITION"].split(","))
    assert large + sum(small) == 48 and large > 1.5 * max(small)


def test_groups_follow_the_links(plan):
    cards = [card(n, 48, links={"fabric": pair}) for n, pair in enumerate("abba")]
    assert groups(plan({"devices": cards}, QWEN3_30B)) == [
        ["cuda:0", "cuda:3"],
        ["cuda:1", "cuda:2"],
    ]


def test_busy_cards_are_left_out_until_they_are_needed(plan):
    cards = [card(0, 80, free_gib=60), card(1, 80)]
    placement = plan({"devices": cards}, LLAMA_8B)
    assert groups(placement) == [["cuda:1"]] and "busy" in placement.unused["cuda:0"]
    busy = plan({"devices": cards}, LLAMA_8B, replicas=2).models[0].replicas[0]
    assert float(flag(busy, "--gpu-memory-utilization")) * 80 < 59.5


def test_models_share_a_card_or_take_their_part_of_the_machine(plan):
    first, second = (m.replicas[0] for m in plan("H100", LLAMA_8B, LLAMA_8B).models)
    assert 0.9 < sum(float(flag(r, "--gpu-memory-utilization")) for r in (first, second)) < 0.98
    assert first.context == second.context == 131072
    placement = plan("8xH100", LLAMA_8B, LLAMA_70B)
    assert (splits(placement, 0), splits(placement, 1)) == (["TP1"] * 4, ["TP4"])


def test_a_given_share_is_kept_with_a_warning_or_refused(plan):
    placement = plan("H100", LLAMA_8B, engine_args="--gpu-memory-utilization 0.995")
    assert "beyond its share" in placement.warnings[0]
    assert placement.models[0].replicas[0].command.count("--gpu-memory-utilization") == 1
    with pytest.raises(InputError, match="does not fit"):
        plan(
            {"devices": [card(0, 80, free_gib=60)]},
            LLAMA_8B,
            engine_args="--gpu_memory_utilization=.9",
        )


def test_only_some_layers_of_a_hybrid_cost_cache(plan):
    hybrid = LLAMA_8B | {"full_attention_interval": 4, "linear_num_value_heads": 32}
    hybrid |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    replica = plan("H100", hybrid).models[0].replicas[0]
    assert replica.memory.kv_bytes / replica.full_contexts == pytest.approx(4 * GIB, rel=0.03)


def test_old_cards(plan):
    assert flag(plan("2xT4", LLAMA_8B).models[0].replicas[0], "--dtype") == "float16"
    (model,) = plan("P40+128GB-RAM", LLAMA_8B).models
    assert (model.engine, model.replicas[0].device_ids) == ("builtin", ["cuda:0"])
    assert flag(model.replicas[0], "--precision") == "float16"
    with pytest.raises(InputError, match="compute capability"):
        plan("P40+128GB-RAM", LLAMA_8B, engine="vllm", device="gpu")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"replicas": 3}, r"room for 2 of the 3 replicas(.|\n)*--replicas 2"),
        (
            {"concurrency": 40, "context": "128k"},
            r"holds 9 of the 40 contexts(.|\n)*--concurrency 9",
        ),
        ({"concurrency": 6, "replicas": 2, "context": "128k"}, "holds 4 of the 6"),
        ({"tensor_parallel": 8}, "takes 8 like GPUs; 4 can be used"),
        ({"tensor_parallel": 1, "pipeline_parallel": 1}, "leaving out --tensor-parallel"),
        ({"tensor_parallel": 2, "engine_args": "-tp 4"}, "contradicts --tensor-parallel 2"),
        ({"engine_args": "--port 1"}, "--port is one that Berth sets"),
        ({"engine_args": "--max-num-seqs many"}, "--max-num-seqs is 'many'"),
        ({"context": "1000k"}, "beyond the model's 131072"),
        ({"precision": "int8"}, "for the built-in engine"),
        ({"engine": "llamacpp"}, "is in safetensors"),
        ({"engine_version": "new"}, "such as 0.10.1"),
    ],
)
def test_what_cannot_be_kept_is_refused(plan, options, problem):
    with pytest.raises(InputError, match=problem):
        plan("4xRTX-6000-Ada", QWEN3_30B, **options)

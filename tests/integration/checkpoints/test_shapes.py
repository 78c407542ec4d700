"""Sizes from a config, against the models that transformers builds from it."""

import json
from pathlib import Path

import pytest

from berth.checkpoints.checkpoint import locate
from berth.checkpoints.config_shape import shape_from_config
from berth.errors import InputError
from tests.support.checkpoints import edit_json
from tests.support.shapes import AWQ, LLAMA_8B, QWEN3_30B, write_config

# Each class's defaults are those of a released model, but for these.
AS_RELEASED = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "mistral3": {"tie_word_embeddings": False},
}
TEXT_FAMILIES = """llama mistral mixtral qwen2 qwen3 qwen2_moe qwen3_moe qwen3_next qwen3_5_text
qwen3_5_moe_text gemma gemma2 gemma3_text gemma4_text gpt_oss deepseek_v3 glm4 glm4_moe phi phi3
llama4_text cohere2 olmo2 granite granitemoe gpt2 gpt_neox falcon starcoder2 smollm3 minimax_m2
ernie4_5_moe seed_oss bamba nemotron_h"""
VISION_FAMILIES = "gemma3 llava mistral3 qwen2_5_vl qwen3_vl qwen3_5 qwen3_5_moe"


def shape_of(config):
    return shape_from_config(config, Path("config.json"))[0]


@pytest.mark.parametrize("family", TEXT_FAMILIES.split() + VISION_FAMILIES.split())
def test_weights_are_counted_as_transformers_builds_them(family):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(family, **AS_RELEASED.get(family, {}))
    auto = transformers.AutoModelForCausalLM
    if family in VISION_FAMILIES.split():
        auto = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        built = sum(weight.numel() for weight in auto.from_config(config).parameters())
    saved = json.loads(config.to_json_string())
    assert shape_of(saved).weights == pytest.approx(built, rel=0.01)


def test_a_mixture_of_experts_to_the_weight():
    assert shape_of(QWEN3_30B).weights + 48 * 2 * 128 == 30_532_122_624  # with its head norms


def test_which_layers_have_which_cache():
    hybrid = LLAMA_8B | {"model_type": "qwen3_5_text", "linear_num_value_heads": 32}
    hybrid |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    layers = shape_of({"model_type": "qwen3_5", "text_config": hybrid}).layers
    assert [index for index, x in enumerate(layers) if x.attention] == list(range(3, 32, 4))
    assert layers[0].recurrence.state_values == 32 * 128 * 128

    sliding = shape_of(LLAMA_8B | {"model_type": "gemma3_text", "sliding_window": 1024}).layers
    assert [layer.attention.window for layer in sliding[:6]] == [1024] * 5 + [None]

    latent = shape_of(LLAMA_8B | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}).layers[0].attention
    assert (latent.kv_heads, latent.key_size + latent.value_size) == (1, 576)


@pytest.mark.parametrize(
    ("section", "method", "bits", "step"),
    [
        (AWQ["quantization_config"], "awq", 4.15625, 128),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, "gptq", 8, 1),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8", 8.002, 128),
        ({"quant_method": "mxfp4"}, "mxfp4", 4.25, 1),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "fp4", 4.5, 16),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"g": {"weights": {"num_bits": 8, "type": "float"}}},
            },
            *("fp8", 8, 1),
        ),
    ],
)
def test_quantisation(section, method, bits, step):
    scheme = shape_of(QWEN3_30B | {"quantization_config": section}).quantization
    assert (scheme.method, scheme.bits, scheme.input_multiple) == (
        method,
        pytest.approx(bits, 1e-3),
        step,
    )


def test_modules_left_unquantised():
    names = ["lm_head", "re:.*self_attn.*", "model.layers.1.", "model.layers.2.mlp.gate", "visual"]
    section = AWQ["quantization_config"] | {"modules_to_not_convert": names}
    layers = shape_of(LLAMA_8B | {"quantization_config": section}).layers
    exempt = [{matrix.role for matrix in layer.matrices if matrix.exempt} for layer in layers[:3]]
    assert exempt == [{"attention"}, {"attention", "mlp"}, {"attention"}]


def test_headers_correct_what_the_config_does_not_tell(folder):
    assert locate(str(folder)).shape.layer_scale == pytest.approx(1, abs=0.02)
    edit_json(folder / "config.json", intermediate_size=400)
    source = locate(str(folder))
    assert source.shape.layer_scale < 0.5 and "headers" in source.shape_source
    for path in folder.glob("*.safetensors"):
        path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert locate(str(folder)).shape_source == "config.json alone"


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": True}, "num_hidden_layers"),
        ({"hidden_size": -1}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_key_value_heads": 5}, "multiple of num_key_value_heads"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"rope_scaling": {"factor": float("inf")}}, "rope_scaling.factor"),
        ({"quantization_config": {"bits": "four"}}, "quantization_config.bits"),
        ({"quantization_config": {"bits": 0}}, "quantization_config.bits"),
        ({"vision_config": []}, "vision_config"),
    ],
)
def test_a_broken_config_is_refused_by_name(tmp_path, change, problem):
    with pytest.raises(InputError, match=rf"config\.json: .*{problem}"):
        locate(str(write_config(tmp_path, LLAMA_8B | change)))

from pathlib import Path

import pytest

from berth.checkpoints.config_shape import shape_from_config
from berth.checkpoints.store import open_checkpoint
from tests.support.errors import raises_code
from tests.support.shapes import AWQ, LLAMA_8B, QWEN3_30B, write_config


def make_shape(config):
    return shape_from_config(config, Path("config.json"))[0]


def test_a_mixture_of_experts_has_its_exact_parameter_count():
    assert (
        make_shape(QWEN3_30B).num_params + 48 * 2 * 128 == 30_532_122_624
    )  # The term adds the QK norms.


def test_hybrid_sliding_and_mla_layers_get_their_own_cache_shapes():
    hybrid = LLAMA_8B | {"model_type": "qwen3_5_text", "linear_num_value_heads": 32}
    hybrid |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    layers = make_shape({"model_type": "qwen3_5", "text_config": hybrid}).layers
    assert [index for index, x in enumerate(layers) if x.attention] == list(range(3, 32, 4))
    assert layers[0].recurrence.state_values == 32 * 128 * 128

    sliding = make_shape(LLAMA_8B | {"model_type": "gemma3_text", "sliding_window": 1024}).layers
    assert [layer.attention.window for layer in sliding[:6]] == [1024] * 5 + [None]

    latent = (
        make_shape(LLAMA_8B | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}).layers[0].attention
    )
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
def test_each_quantization_config_gives_its_method_and_bits(section, method, bits, step):
    scheme = make_shape(QWEN3_30B | {"quantization_config": section}).quantization
    assert (scheme.method, scheme.bits, scheme.input_multiple) == (
        method,
        pytest.approx(bits, 1e-3),
        step,
    )


def test_ignored_modules_are_marked_unquantized():
    names = ["lm_head", "re:.*self_attn.*", "model.layers.1.", "model.layers.2.mlp.gate", "visual"]
    section = AWQ["quantization_config"] | {"modules_to_not_convert": names}
    layers = make_shape(LLAMA_8B | {"quantization_config": section}).layers
    exempt = [
        {matrix.role for matrix in layer.matrices if matrix.unquantized} for layer in layers[:3]
    ]
    assert exempt == [{"attention"}, {"attention", "mlp"}, {"attention"}]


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
    with raises_code("file_invalid", match=rf"config\.json: .*{problem}"):
        open_checkpoint(write_config(tmp_path, LLAMA_8B | change))

"""What Qwen3.5, Qwen3-Next and Mixtral refuse, in a config and in a GGUF."""

import numpy as np
import pytest

from berth.checkpoints.store import open_checkpoint
from berth.errors import InputError
from berth.inference.executors.loader import WeightLoader
from berth.models.registry import build_model_definition, unsupported_reason
from tests.support.checkpoints import SHAPE
from tests.support.tiny_gguf import write_tiny_gguf

SSM = {"conv_kernel": 4, "state_size": 8, "group_count": 1, "time_step_rank": 2, "inner_size": 16}
KEYS = {f"ssm.{key}": value for key, value in SSM.items()}
KEYS |= {"rope.dimension_sections": [2, 1, 1, 0]}
SHAPES = {"attn_qkv": (32, 32), "attn_gate": (16, 32), "ssm_beta": (2, 32), "ssm_alpha": (2, 32)}
SHAPES |= {"ssm_conv1d": (32, 4), "ssm_norm": 8, "ssm_out": (32, 16), "post_attention_norm": 32}
TENSORS = {f"blk.0.{name}.weight": np.ones(shape, "f4") for name, shape in SHAPES.items()}
TENSORS |= {"blk.0.ssm_a": -np.ones(2, "f4"), "blk.0.ssm_dt.bias": np.ones(2, "f4")}
for absent in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm"):
    TENSORS[f"blk.0.{absent}.weight"] = None


@pytest.fixture
def open_gguf(tmp_path):
    """Return a function that opens a GGUF with one layer of Gated DeltaNet, and these changes."""
    return lambda keys, tensors: open_checkpoint(
        write_tiny_gguf(tmp_path / "m.gguf", KEYS | keys, TENSORS | tensors, "qwen35")
    )


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_text", "output_gate_type", "tanh"),
        ("qwen3_5_text", "is_causal", False),
        ("qwen3_5_text", "linear_num_value_heads", 24),
        ("qwen3_5_text", "layer_types", ["sliding_attention"] * 3),
        ("qwen3_5_moe_text", "num_experts_per_tok", 257),
        ("qwen3_next", "layer_scale", True),
        ("qwen3_next", "qkv_bias", True),
        ("qwen3_next", "hidden_act", "gelu"),
        ("mixtral", "num_experts_per_tok", 9),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(make_checkpoint, model_type, key, value):
    assert key in unsupported_reason(make_checkpoint(model_type, **{key: value}))
    text = SHAPE | {"model_type": model_type, key: value}
    assert key in unsupported_reason(make_checkpoint(model_type, text_config=text))


@pytest.mark.parametrize(("outer", "inner"), [(True, False), (False, True), (False, False)])
def test_either_section_of_a_multimodal_config_ties_the_embeddings(make_checkpoint, outer, inner):
    text = SHAPE | {"model_type": "qwen3_5_text", "tie_word_embeddings": inner}
    checkpoint = make_checkpoint("qwen3_5", text_config=text, tie_word_embeddings=outer)
    assert bool(build_model_definition(checkpoint).lm_head.tied_with) == (outer or inner)


@pytest.mark.parametrize(
    ("keys", "tensors", "reason"),
    [
        ({"rope.dimension_sections": [1, 1, 1, 1]}, {}, "qwen35.rope.dimension_sections"),
        ({"rope.dimension_sections": [0, 0, 0, 0]}, {}, "qwen35.rope.dimension_sections"),
        ({"rope.dimension_sections": 4}, {}, "qwen35.rope.dimension_sections"),
        ({"attention.recurrent_layers": [True, True]}, {}, "qwen35.attention.recurrent_layers"),
        ({"ssm.inner_size": 17}, {}, "qwen35.ssm.inner_size"),
        ({"block_count": 2}, {}, "no tensor blk.1."),
        ({}, {"blk.1.nextn.enorm.weight": np.ones(32, "f4")}, "has the tensor blk.1.nextn"),
        ({}, {"cls.output.weight": np.ones((2, 32), "f4")}, "has the tensor cls.output.weight"),
    ],
)
def test_a_gguf_that_berth_would_compute_wrongly_is_unsupported(open_gguf, keys, tensors, reason):
    assert reason in unsupported_reason(open_gguf(keys, tensors))


def test_a_ggufs_list_of_recurrent_layers_overrides_its_interval(open_gguf):
    checkpoint = open_gguf({"full_attention_interval": 1, "attention.recurrent_layers": [True]}, {})
    assert checkpoint.model_config["layer_types"] == ["linear_attention"]
    assert checkpoint.shape.layers[0].recurrence and not checkpoint.shape.layers[0].attention


def test_a_ggufs_decay_rates_may_be_zero_but_not_positive(open_gguf):
    def read_a_log(*stored):
        checkpoint = open_gguf({}, {"blk.0.ssm_a": np.array(stored, "f4")})
        spec = build_model_definition(checkpoint).layers[0].self_attn.spec
        return WeightLoader(checkpoint).read_parameter(spec.a_log)

    assert np.exp(read_a_log(0, -3)) == pytest.approx([0, 3])
    with pytest.raises(InputError, match=r"linear_attn\.A_log"):
        read_a_log(1, -3)

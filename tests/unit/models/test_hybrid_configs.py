"""The config keys of LFM2, Granite and Nemotron-H that no comparison with transformers reaches."""

import math

import pytest

from berth.models.registry import build_model_definition, unsupported_reason

BASES = {
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba"], "mamba_n_heads": 6},
    "nemotron_h": {"hybrid_override_pattern": "M*E"},
}


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("lfm2", "architectures", ["Lfm2BidirectionalModel"]),
        ("lfm2", "layer_types", ["conv"] * 3),
        ("lfm2", "layer_types", ["conv", "sliding_attention", "full_attention"]),
        ("lfm2_moe", "num_experts_per_tok", 33),
        ("granitemoehybrid", "layer_types", None),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("granitemoehybrid", "normalization_function", "layernorm"),
        ("granitemoehybrid", "mamba_d_head", 25),
        ("granitemoehybrid", "num_experts_per_tok", 0),
        ("granitemoehybrid", "time_step_limit", [1, 0.5]),
        ("granitemoehybrid", "time_step_limit", [0, math.nan]),
        ("nemotron_h", "hybrid_override_pattern", "M-E"),
        ("nemotron_h", "hybrid_override_pattern", "M*G"),
        ("nemotron_h", "hybrid_override_pattern", "M*E-"),
        ("nemotron_h", "intermediate_size", [64, 96]),
        ("nemotron_h", "mlp_hidden_act", "silu"),
        ("nemotron_h", "mamba_hidden_act", "gelu"),
        ("nemotron_h", "attention_bias", True),
        ("nemotron_h", "sliding_window", 64),
        ("nemotron_h", "mlp_bias", True),
        ("nemotron_h", "n_shared_experts", 2),
        ("nemotron_h", "n_group", 3),
        ("nemotron_h", "num_experts_per_tok", 9),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(make_checkpoint, model_type, key, value):
    assert unsupported_reason(make_checkpoint(model_type, **BASES[model_type])) is None
    checkpoint = make_checkpoint(model_type, **BASES[model_type] | {key: value})
    assert key in unsupported_reason(checkpoint).replace(str(checkpoint.path), "")


@pytest.mark.parametrize(
    ("settings", "limits"),
    [
        ({"time_step_limit": [0.0, math.inf]}, (0, math.inf)),
        ({"time_step_limit": [0.0, {"__float__": "Infinity"}]}, (0, math.inf)),
        ({"time_step_limit": [0.0, None]}, (0, math.inf)),
        ({"time_step_min": 0.001, "time_step_max": 0.1}, (0, math.inf)),
        ({"mamba_dt_limit": [0.5, 2]}, (0.5, 2)),
    ],
)
def test_only_the_stated_limits_clamp_a_time_step(make_checkpoint, settings, limits):
    checkpoint = make_checkpoint("nemotron_h", **BASES["nemotron_h"], **settings)
    assert build_model_definition(checkpoint).mixers[0].scan.dt_limits == limits


@pytest.mark.parametrize(
    ("settings", "width"),
    [
        ({"block_ff_dim": 6656}, 4608),  # LFM2-350M
        ({"block_ff_dim": 10752, "block_auto_adjust_ff_dim": False}, 10752),  # LFM2-2.6B
        ({"intermediate_size": 100, "block_ffn_dim_multiplier": None}, 66),
    ],
)
def test_lfm2_adjusts_its_mlp_width(make_checkpoint, settings, width):
    model = build_model_definition(make_checkpoint("lfm2", **BASES["lfm2"], **settings))
    assert model.layers[0].mlp.down_proj.in_features == width

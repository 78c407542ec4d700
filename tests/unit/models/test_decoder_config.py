"""How decoder-only families read their sliding windows, RoPE settings and attention scale."""

import pytest

from berth.models.registry import build_model_definition


@pytest.fixture
def load_attention(make_checkpoint):
    def load(model_type, **settings):
        model = build_model_definition(make_checkpoint(model_type, **settings))
        return [layer.self_attn for layer in model.layers]

    return load


@pytest.mark.parametrize(
    ("model_type", "settings", "windows"),
    [
        ("llama", {"sliding_window": 8}, [None] * 3),
        ("mistral", {}, [4096] * 3),
        ("mistral", {"sliding_window": 0}, [None] * 3),
        ("mistral", {"sliding_window": None}, [None] * 3),
        ("mistral", {"use_sliding_window": False, "max_window_layers": 2}, [4096] * 3),
        ("qwen2", {"sliding_window": 8, "max_window_layers": 0}, [None] * 3),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 2}, [None, None, 4096]),
        ("gemma3_text", {"sliding_window_pattern": 2}, [4096, None, 4096]),
    ],
)
def test_sliding_windows_follow_each_familys_rules(load_attention, model_type, settings, windows):
    layers = load_attention(model_type, num_attention_heads=8, **settings)
    assert [layer.spec.sliding_window for layer in layers] == windows


def test_rope_scaling_added_by_hand_keeps_the_saved_theta(load_attention):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    layers = load_attention("llama", rope_scaling=yarn, rope_parameters={"rope_theta": 1e6})
    rope = layers[0].rope.config
    assert (rope.rope_type, rope.factor, rope.rope_theta) == ("yarn", 4, 1e6)


def test_gemma3_has_its_own_scale_and_a_rope_for_each_kind_of_layer(load_attention):
    layers = load_attention("gemma3_text", sliding_window_pattern=2, query_pre_attn_scalar=64)
    assert [layer.rope.config.rope_theta for layer in layers] == [1e4, 1e6, 1e4]
    assert {layer.spec.scale for layer in layers} == {1 / 8}


@pytest.mark.parametrize(
    ("sections", "thetas"),
    [
        ({"sliding_attention": {"rope_theta": 50}}, [50, 1e6, 50]),
        ({"sliding_attention": {"rope_theta": 50}, "full_attention": None}, [50, 1e6, 50]),
        ({"sliding_attention": {}, "full_attention": {"rope_theta": 70}}, [3e4, 70, 3e4]),
    ],
)
def test_gemma3_takes_the_default_for_a_missing_rope_section(load_attention, sections, thetas):
    settings = {"sliding_window_pattern": 2, "rope_local_base_freq": 3e4}
    layers = load_attention("gemma3_text", rope_parameters=sections, **settings)
    assert [layer.rope.config.rope_theta for layer in layers] == thetas

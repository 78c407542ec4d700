import pytest

from berth.checkpoints.normalize import normalize_config


def test_the_file_overrides_family_defaults_which_override_the_callers():
    config = {"model_type": "qwen3", "max_position_embeddings": 99}
    result = normalize_config(config, {"head_dim": 1, "rms_norm_eps": 0.5})
    assert (result["max_position_embeddings"], result["head_dim"]) == (99, 128)
    assert result["rms_norm_eps"] == 0.5


def test_an_explicit_null_turns_a_default_off():
    assert normalize_config({"model_type": "mistral"})["sliding_window"] == 4096
    config = {"model_type": "mistral", "sliding_window": None}
    assert normalize_config(config)["sliding_window"] is None


@pytest.mark.parametrize(
    ("family", "key", "written", "effective"),
    [
        ("llama", "sliding_window", 8, None),
        ("mistral", "use_sliding_window", False, True),
        ("gemma3_text", "max_window_layers", 2, 0),
    ],
)
def test_a_key_that_a_family_ignores_is_overridden(family, key, written, effective):
    assert normalize_config({"model_type": family, key: written})[key] == effective


def test_a_nested_language_model_inherits_from_the_outer_config():
    config = {"model_type": "llava", "vocab_size": 7, "text_config": {"model_type": "llama"}}
    result = normalize_config(config | {"hidden_size": 1})
    assert (result["model_type"], result["vocab_size"], result["hidden_size"]) == ("llama", 7, 4096)

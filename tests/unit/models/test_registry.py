"""The registry, and each family's support check."""

import json

import pytest

from berth.errors import InputError
from berth.models.registry import MODEL_TYPES, build_model_definition, unsupported_reason
from tests.support.checkpoints import SHAPE

WHISPER_SIZES = {"num_mel_bins": 80, "d_model": 48} | {
    f"{half}_{key}": size
    for half in ("encoder", "decoder")
    for key, size in (("layers", 2), ("attention_heads", 3), ("ffn_dim", 50))
}
# The keys that a family needs beyond the shared shape.
FAMILY_KEYS = {
    "granitemoehybrid": {"mamba_n_heads": 6, "layer_types": ["mamba", "attention", "mamba"]},
    "nemotron_h": {"hybrid_override_pattern": "M*E"},
}


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_registered_type_loads_for_its_checkpoints_task(make_checkpoint, model_type):
    checkpoint = make_checkpoint(model_type, **WHISPER_SIZES, **FAMILY_KEYS.get(model_type, {}))
    assert unsupported_reason(checkpoint) is None
    assert build_model_definition(checkpoint).task == checkpoint.shape.task


@pytest.mark.parametrize(
    ("model_type", "settings", "subject"),
    [
        ("gpt2", {}, "model_type"),
        ("llava", {"text_config": SHAPE | {"model_type": "llama"}}, "model_type"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("llama", {"rope_scaling": {"rope_type": "mrope"}}, "rope_type"),
        ("llama", {"rope_theta": 0.5}, "rope_theta"),
        ("llama", {"head_dim": 25}, "head_dim"),
        ("llama", {"head_dim": 578}, "head_dim"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ("phi3", {"partial_rotary_factor": 0.3}, "RoPE"),
        ("phi3", {"rope_scaling": {"type": "su", "long_factor": [1.0]}}, "long_factor"),
        ("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 3}, "num_experts_per_tok"),
        ("gemma3_text", {"hidden_activation": "silu"}, "hidden_act"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("ministral3", {"is_causal": False}, "is_causal"),
        ("bert", {"architectures": ["BertForSequenceClassification"]}, "classifier"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"hidden_act": "relu"}, "hidden_act"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"hidden_size": 6 * 600}, "heads"),
        ("whisper", WHISPER_SIZES | {"scale_embedding": True}, "scale_embedding"),
        ("whisper", WHISPER_SIZES | {"activation_function": "relu"}, "activation_function"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(make_checkpoint, model_type, settings, subject):
    checkpoint = make_checkpoint(model_type, **settings)
    assert subject in unsupported_reason(checkpoint).replace(str(checkpoint.path), "")
    with pytest.raises(InputError) as caught:
        build_model_definition(checkpoint)
    assert caught.value.code == "unsupported_model"


@pytest.mark.parametrize(
    ("model_type", "modules", "pooling_mode", "subject"),
    [
        ("bert", ["Transformer", "Pooling", "Dense"], "mean", "Dense"),
        ("bert", ["Transformer", "Pooling"], "lasttoken", "lasttoken"),
        ("qwen3", ["Transformer", "Pooling"], "mean", "embedding"),
    ],
)
def test_an_unsupported_embedding_pipeline_is_refused(
    make_checkpoint, tmp_path, model_type, modules, pooling_mode, subject
):
    (tmp_path / "modules.json").write_text(json.dumps([{"type": name} for name in modules]))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": pooling_mode}))
    assert subject in unsupported_reason(make_checkpoint(model_type))


def test_a_damaged_modules_file_is_named_in_the_refusal(make_checkpoint, tmp_path):
    (tmp_path / "modules.json").write_text("[1]")
    assert "modules.json" in unsupported_reason(make_checkpoint("bert"))

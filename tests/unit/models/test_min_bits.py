"""The small matrices that stay above int4, and their difference from a vocabulary."""

import pytest

from berth.models.registry import build_model_definition
from berth.models.tracing import compute_model_sizes

MAMBA = {"mamba_n_heads": 6, "layer_types": ["mamba", "attention", "mamba"]}


@pytest.mark.parametrize(
    ("model_type", "keys", "expected"),
    [
        ("qwen3_5_text", {}, {"in_proj_b", "in_proj_a"}),
        ("qwen3_next", {}, {"in_proj_b", "in_proj_a"}),
        ("granitemoehybrid", MAMBA, {"in_proj.dt"}),
        ("deepseek_v3", {}, {"k_b_proj.*", "v_b_proj.*"}),
    ],
)
def test_sensitive_rows_stay_in_int8_and_do_not_count_as_vocabulary(
    make_checkpoint, model_type, keys, expected
):
    keys = keys | {"tie_word_embeddings": False}
    if model_type.startswith("qwen"):
        keys["full_attention_interval"] = 2
    model = build_model_definition(make_checkpoint(model_type, **keys))
    sizes = compute_model_sizes(model)
    kept = (name for spec in sizes.matrices if spec.min_bits == 8 for name in spec.parts)
    assert {name.split(".", 4)[-1] for name in kept if ".layers." in name} == expected
    assert sizes.num_vocabulary_parameters == 2 * model.config.vocab_size * model.config.hidden_size

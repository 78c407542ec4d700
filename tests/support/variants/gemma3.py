"""Gemma 3."""

from tests.support.variants.definitions import GELU_TOLERANCE, Converted, Published, Random

SCALING = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA = SCALING | {"sliding_window": 21}


def spell_as_transformers_4(config, tensors):
    del config["rope_parameters"], config["layer_types"]
    config |= SCALING | {"sliding_window_pattern": 2}


RANDOM = {
    "gemma3": Random(
        "gemma3_text",
        {"sliding_window_pattern": 2, "query_pre_attn_scalar": 40, "tie_word_embeddings": False}
        | GEMMA,
        wrappers=("gemma3",),
        spellings={"transformers 4": spell_as_transformers_4},
        is_thorough=True,
    ),
}
CONVERTED = {
    "gemma3": Converted(
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 7, "head_dim": 64, "query_pre_attn_scalar": 64},
        "Q4_K_M",
        "Q4_K Q6_K",
        tolerance=GELU_TOLERANCE,
    ),
    # Only its 62 layers say that this size scales queries by hidden_size / num_attention_heads.
    "gemma3-27b": Converted(
        "gemma3_text",
        GEMMA
        | {"num_hidden_layers": 62, "hidden_size": 48, "intermediate_size": 16}
        | {"num_attention_heads": 2, "head_dim": 16, "query_pre_attn_scalar": 24},
        tolerance=GELU_TOLERANCE,
    ),
}
TEXT_4B = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
PUBLISHED = {
    "gemma-3-4b": Published(
        {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", **TEXT_4B}},
        3.88,
        unused="vision_tower|multi_modal_projector",
    ),
}

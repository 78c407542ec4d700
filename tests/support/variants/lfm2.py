"""LFM2, its mixture of experts, and the language model of LFM2-VL."""

from tests.support.variants.definitions import ABSENT, Converted, Published, Random, rope


def list_layer_types(num_layers, *with_attention):
    return ["full_attention" if i in with_attention else "conv" for i in range(num_layers)]


def spell_as_first_released(config, tensors):
    """The first configs state `block_ff_dim`, which overrides `intermediate_size`."""
    config["theta"] = config.pop("rope_parameters")["rope_theta"]
    config["tie_embedding"] = config.pop("tie_word_embeddings")
    config |= {"block_ff_dim": config["intermediate_size"], "intermediate_size": 7}
    config |= {"layer_types": None, "full_attn_idxs": [1]}


COMMON = {"layer_types": list_layer_types(3, 1), "num_hidden_layers": 3, "norm_eps": 1e-3}
COMMON |= rope("default")
EXPERTS = {"num_dense_layers": 1, "num_experts": 6, "num_experts_per_tok": 3}

RANDOM = {
    # The MLP's width is 100 -> 66 -> 85 -> 90.
    "lfm2": Random(
        "lfm2",
        COMMON | {"conv_bias": True, "block_ffn_dim_multiplier": 1.3, "block_multiple_of": 10},
        wrappers=("lfm2_vl",),
        spellings={"first released": spell_as_first_released},
    ),
    "lfm2_moe": Random(
        "lfm2_moe",
        COMMON
        | EXPERTS
        | {"moe_intermediate_size": 22, "routed_scaling_factor": 1.7, "conv_L_cache": 4}
        | {"tie_word_embeddings": False},
    ),
}
# Two gates amplify the rounding of activations, which llama.cpp does more coarsely for K-quants.
CONVERTED = {
    "lfm2": Converted("lfm2", COMMON | {"intermediate_size": 700}, "Q4_0", "Q4_0", tokenizer="bpe"),
    "lfm2_moe": Converted(
        "lfm2_moe",
        COMMON | EXPERTS | {"moe_intermediate_size": 256, "head_dim": ABSENT},
        "Q5_0",
        "Q5_0",
        tokenizer="bpe",
    ),
}
SIZES = {"vocab_size": 65536, "hidden_size": 2048, "num_attention_heads": 32}
DENSE = SIZES | {"model_type": "lfm2", "num_hidden_layers": 16, "block_ff_dim": 12288}
DENSE |= {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}
MOE = SIZES | {"model_type": "lfm2_moe", "num_hidden_layers": 24, "intermediate_size": 7168}
MOE |= {"layer_types": list_layer_types(24, 2, 6, 10, 14, 18, 21)}
PUBLISHED = {
    "LFM2-1.2B": Published(DENSE, 1.17),
    "LFM2-VL-1.6B": Published(
        {"model_type": "lfm2_vl", "text_config": DENSE},
        1.17,
        unused="vision_tower|multi_modal_projector",
    ),
    "LFM2-8B-A1B": Published(MOE, 8.34),
}

"""Qwen3.5, dense and with experts, and Qwen3-Next."""

from tests.support import checkpoints
from tests.support.variants.definitions import (
    ABSENT,
    SCALED,
    TIED,
    Converted,
    Published,
    Random,
    rope,
)

LINEAR, FULL = "linear_attention", "full_attention"
NOT_LOADED = r"^(model\.visual|mtp)\."


def delta_net(num_key_heads, num_value_heads, key_size, value_size):
    heads = {"linear_num_key_heads": num_key_heads, "linear_num_value_heads": num_value_heads}
    return heads | {"linear_key_head_dim": key_size, "linear_value_head_dim": value_size}


def experts(count, top_k, width, shared_width):
    widths = {"moe_intermediate_size": width, "shared_expert_intermediate_size": shared_width}
    return widths | {"num_experts": count, "num_experts_per_tok": top_k}


def add_mtp_layer(tensors, layer):
    """Add a multi-token prediction layer, which has the tensors of an attention layer and more."""
    prefix, norm = f"model.layers.{layer}.", tensors["model.norm.weight"]
    for name in [name for name in tensors if name.startswith(prefix)]:
        tensors[name.replace(prefix, "mtp.layers.0.")] = tensors[name].clone()
    for shift, name in enumerate(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"), 1):
        tensors[f"mtp.{name}.weight"] = norm.roll(shift)
    tensors["mtp.fc.weight"] = norm.new_empty(len(norm), 2 * len(norm)).normal_(0, 0.05)


def spell_as_qwen3_5(config, tensors):
    config |= {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []}
    config |= {"mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}
    add_mtp_layer(tensors, config["layer_types"].index(FULL))


def spell_as_transformers_4(config, tensors):
    """Qwen3-Next's config has an interval in place of `layer_types`, and no RoPE section."""
    add_mtp_layer(tensors, config.pop("layer_types").index(FULL))
    config |= {"full_attention_interval": 2, "rope_scaling": None, "use_sliding_window": False}
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]


def prepare_as_published(folder):
    """Add an MTP layer, and make the converter write the layout that llama.cpp's build 9222 reads.

    That build needs the interval, and the projections unstacked, as for a quantized checkpoint.
    """
    with checkpoints.edit_tensors(folder) as tensors:
        add_mtp_layer(tensors, 1)
    keys = {"full_attention_interval": 2, "quantization_config": {"bits": 32}}
    checkpoints.edit_json(folder / "config.json", **keys)
    checkpoints.edit_json(folder / "tokenizer_config.json", unk_token="<pad>", pad_token="<pad>")


def prepare_without_mtp(folder):
    checkpoints.edit_json(folder / "config.json", full_attention_interval=2)


def restore_fused_projections(tensors, saved):
    """Qwen3-Next's first GGUFs have `in_proj_qkvz` as it is."""
    del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
    tensors["blk.0.ssm_in.weight"] = saved["model.layers.0.linear_attn.in_proj_qkvz.weight"]


OUR_KEYS = {"tiled_value_heads": "It describes a GGUF's order of heads, and is Berth's own."}
MROPE = {"mrope_section": [2, 2, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.5}
RANDOM = {
    "qwen3_5": Random(
        "qwen3_5_text",
        delta_net(2, 6, 20, 12)
        | rope("default", **MROPE)
        | {"layer_types": [LINEAR, FULL, LINEAR]},
        wrappers=("qwen3_5",),
        spellings={"published": spell_as_qwen3_5},
        differing_keys=OUR_KEYS,
        is_thorough=True,
    ),
    "qwen3_5_moe": Random(
        "qwen3_5_moe_text",
        delta_net(3, 3, 16, 24)
        | experts(7, 3, 22, 30)
        | rope("yarn", **SCALED)
        | {"layer_types": [LINEAR, LINEAR, FULL], "intermediate_size": ABSENT}
        | {"attention_bias": True, "linear_conv_kernel_dim": 3},
        wrappers=("qwen3_5_moe",),
        spellings={"published": spell_as_qwen3_5},
    ),
    "qwen3_next": Random(
        "qwen3_next",
        delta_net(2, 6, 20, 12)
        | experts(7, 3, 22, 30)
        | rope("default")
        | {"full_attention_interval": 2, "mlp_only_layers": [1], "norm_topk_prob": False},
        spellings={"published": spell_as_transformers_4},
        differing_keys=OUR_KEYS,
    ),
}

HYBRID = delta_net(2, 8, 32, 32) | {"full_attention_interval": 2, "head_dim": 64}
HYBRID_MOE = HYBRID | experts(4, 2, 256, 512)
WITH_MTP = {"tokenizer": "bpe", "prepare": prepare_as_published}
NO_MTP = {"tokenizer": "bpe", "prepare": prepare_without_mtp, "converter_flags": ("--no-mtp",)}
CONVERTED = {
    "qwen3_5": Converted("qwen3_5_text", HYBRID | TIED, "Q4_K_M", "Q4_K Q6_K", **WITH_MTP),
    "qwen3_5-stacked": Converted(
        "qwen3_5_text",
        HYBRID | {"layer_types": [FULL, LINEAR]} | rope("default", partial_rotary_factor=1.0),
        tokenizer="bpe",
        converter_flags=("--no-mtp", "--fuse-qkv"),
        llama_cpp_difference="Build 9222 knows neither these stacks nor a list of layer types.",
    ),
    "qwen3_5_moe": Converted(
        "qwen3_5_moe_text",
        HYBRID_MOE | {"intermediate_size": ABSENT},
        "Q5_K_M",
        "Q5_K",
        converter_flags=("--fuse-gate-up-exps",),
        **WITH_MTP,
    ),
    "qwen3_next": Converted("qwen3_next", HYBRID_MOE, "Q4_K_M", "Q4_K", **NO_MTP),
    "qwen3_next-fused": Converted(
        "qwen3_next",
        HYBRID | experts(4, 2, 32, 64),
        edit_gguf=restore_fused_projections,
        **NO_MTP,
    ),
}

QWEN3_5_4B = (
    {"model_type": "qwen3_5_text", "hidden_size": 2560, "intermediate_size": 9216}
    | {"num_hidden_layers": 32, "num_attention_heads": 16, "vocab_size": 248320}
    | TIED
)
PUBLISHED = {
    "Qwen3.5-4B": Published(
        {"model_type": "qwen3_5", "text_config": QWEN3_5_4B} | TIED, 4.2, unused=NOT_LOADED
    ),
    "Qwen3.6-27B": Published("Qwen3.6-27B-NVFP4", 26.9, unused=NOT_LOADED),
    "Qwen3.5-35B-A3B": Published("Qwen3.5-35B-A3B", 34.7, is_stacked=True, unused=NOT_LOADED),
    "Qwen3-Next-80B-A3B": Published("Qwen3-Next-80B-A3B-Instruct", 79.7),
}

"""DeepSeek-V3, Kimi K2 and GLM-4.7-Flash."""

import re
from functools import partial

from tests.support.variants.definitions import (
    ABSENT,
    SCALED,
    Converted,
    Published,
    Random,
    rope,
)

HEADS = {"head_dim": ABSENT, "num_attention_heads": 6, "num_key_value_heads": 6}
ODD = HEADS | {"kv_lora_rank": 44, "qk_nope_head_dim": 20, "qk_rope_head_dim": 12}
ODD |= {"v_head_dim": 28, "moe_intermediate_size": 22}
BLOCKS = HEADS | {"kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32}
BLOCKS |= {"v_head_dim": 128, "moe_intermediate_size": 256}
GROUPS = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
GROUPS |= {"first_k_dense_replace": 1, "n_shared_experts": 2}
UNGROUPED = {"n_routed_experts": 5, "num_experts_per_tok": 2, "q_lora_rank": None}
# The shared expert and a scale of 2.5 would otherwise make each layer far larger than the last.
DRAWS = {r"experts\.down_proj": (0, 0.04)}


def add_draft_layer(tensors, index):
    """Add a layer for multi-token prediction. `tensors` may hold shapes in place of values."""
    last, layer = f"model.layers.{index - 1}.", f"model.layers.{index}."
    tensors |= {k.replace(last, layer): x for k, x in tensors.items() if k.startswith(last)}
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{layer}{norm}.weight"] = tensors["model.norm.weight"]
    for copy, module in (("embed_tokens", "model.embed_tokens"), ("shared_head.head", "lm_head")):
        tensors[f"{layer}{copy}.weight"] = tensors[f"{module}.weight"]


def as_released(config, tensors, model_type="deepseek_v3"):
    """The publishers' files were saved with their own code, and by transformers 4."""
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "model_type": model_type}
    config["rope_scaling"] = {re.sub("^rope_", "", key): x for key, x in scaling.items()}
    config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    for key in ("rope_interleave", "head_dim", "qk_head_dim"):
        del config[key]
    add_draft_layer(tensors, config["num_hidden_layers"])


def prepare_glm(folder):
    """Add the draft layer, and the tokens that the converter looks for."""
    from tokenizers import Tokenizer

    from tests.support.checkpoints import edit_json, edit_tensors  # It imports this package.

    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    with edit_tensors(folder) as tensors:
        add_draft_layer(tensors, 2)
        tensors |= {name: tensor.clone() for name, tensor in tensors.items()}
        norm = tensors["model.norm.weight"]
        for shift, name in enumerate(("enorm", "hnorm", "shared_head.norm"), 1):
            tensors[f"model.layers.2.{name}.weight"] = norm.roll(shift)
        eh_proj = norm.new_empty(len(norm), 2 * len(norm)).normal_(0, 0.05)
        tensors["model.layers.2.eh_proj.weight"] = eh_proj
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["[gMASK]", "<|user|>", "<|observation|>", "<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))


def write_unsplit_gguf(source, model, path):
    """Rewrite a GGUF of `model` as the converter wrote it before it split kv_b_proj."""
    import gguf

    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "deepseek2")
    config = model.config
    sizes = {"key_length": config.qk_head_dim, "value_length": config.v_head_dim}
    sizes["head_count_kv"] = config.num_attention_heads
    for key, field in reader.fields.items():
        if not re.search(r"^GGUF\.|^general\.architecture|_mla$", key):
            value = sizes.get(key.removeprefix("deepseek2.attention."), field.contents())
            writer.add_key_value(key, value, *field.types)
    for tensor in reader.tensors:
        if not re.search("attn_[kv]_b", tensor.name):
            writer.add_tensor(tensor.name, tensor.data)
    for index, layer in enumerate(model.model.layers):
        writer.add_tensor(f"blk.{index}.attn_kv_b.weight", layer.self_attn.kv_b_proj.weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


RANDOM = {
    "deepseek_v3": Random(
        "deepseek_v3",
        ODD | GROUPS | {"q_lora_rank": 36} | rope("yarn", **SCALED, mscale=1.2, mscale_all_dim=0.7),
        draws=DRAWS,
        wrappers=("kimi_k25",),
        spellings={"as released": as_released, "Kimi": partial(as_released, model_type="kimi_k2")},
    ),
    "glm4_moe_lite": Random(
        "glm4_moe_lite",
        ODD
        | UNGROUPED
        | {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False}
        | {"mlp_layer_types": ["sparse", "dense", "sparse"], "rms_norm_eps": 0.01},
        draws=DRAWS,
    ),
}
CONVERTED = {
    "deepseek_v3": Converted(
        "deepseek_v3",
        BLOCKS
        | GROUPS
        | {"q_lora_rank": 256, "scoring_func": "sigmoid"}
        | rope("yarn", **SCALED, mscale=0.7, mscale_all_dim=0.7),
        "Q4_K_M",
        "Q4_K Q5_0",
        tokenizer="bpe",
    ),
    "glm4_moe_lite": Converted(
        "glm4_moe_lite",
        BLOCKS | UNGROUPED | {"vocab_size": 324},
        tokenizer="bpe",
        prepare=prepare_glm,
        llama_cpp_difference="It infers the sigmoid router only from the real model's sizes.",
    ),
}
PUBLISHED = {
    "GLM-4.7-Flash": Published(
        "GLM-4.7-Flash", 29.94, edit=partial(add_draft_layer, index=47), unused=r"layers\.47\."
    ),
    "DeepSeek-V3": Published(
        "DeepSeek-V3",
        671.03,
        is_stacked=True,
        edit=partial(add_draft_layer, index=61),
        unused=r"layers\.61\.",
    ),
    "Kimi-K2.5": Published("Kimi-K2.5", 1026.41, is_stacked=True, unused="vision|projector"),
}

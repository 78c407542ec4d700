"""Nemotron-H, Nemotron Nano 2 and Nemotron 3."""

import json
import math

from tests.support.variants.definitions import ABSENT, Converted, Published, Random

_LETTERS = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
_EXPERT_KEYS = ("n_routed_experts", "num_experts_per_tok", "n_group", "topk_group")


def spell_as_released(config, tensors):
    """NVIDIA's configs have a pattern, a bare `Infinity`, and no keys for absent experts."""
    pattern = "".join(_LETTERS[name] for name in config.pop("layers_block_type"))
    config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    config |= {"time_step_limit": [0.0, math.inf], "rope_theta": 10000}
    config["norm_eps"] = config["layer_norm_epsilon"]
    for key in list(config):
        if "E" not in pattern and (key in _EXPERT_KEYS or key.startswith("moe_")):
            del config[key]


def spell_as_first_released(config, tensors):
    spell_as_released(config, tensors)
    config["attention_head_dim"] = config.pop("head_dim")


def spell_with_singular_embedding(config, tensors):
    tensors["backbone.embedding.weight"] = tensors.pop("backbone.embeddings.weight")


def prepare_as_released(folder):
    """With another `model_type`, the converter reads the file, and not transformers' defaults."""
    config = json.loads((folder / "config.json").read_text())
    spell_as_released(config, {})
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "remote_code"}))


def add_prediction_layers(shapes):
    """transformers drops these, which are an attention layer and a layer of experts."""
    for name, shape in list(shapes.items()):
        for source, target in (("backbone.layers.7.", 0), ("backbone.layers.1.", 1)):
            if name.startswith(source):
                shapes[name.replace(source, f"mtp.layers.{target}.")] = shape


def prepare_with_prediction_layers(folder):
    from tests.support.checkpoints import edit_json, edit_tensors

    prepare_as_released(folder)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    with edit_tensors(folder) as tensors:
        for name, tensor in list(tensors.items()):
            for source, target in (("backbone.layers.2.", 0), ("backbone.layers.1.", 1)):
                if name.startswith(source):
                    tensors[name.replace(source, f"mtp.layers.{target}.")] = tensor.clone()
        norm = tensors["backbone.norm_f.weight"]
        for shift, name in enumerate(("0.enorm", "0.hnorm", "1.final_layernorm"), 1):
            tensors[f"mtp.layers.{name}.weight"] = norm.roll(shift)
        eh_proj = norm.new_empty(len(norm), 2 * len(norm)).normal_(0, 0.05)
        tensors["mtp.layers.0.eh_proj.weight"] = eh_proj


COMMON = {"num_hidden_layers": ABSENT, "chunk_size": 32, "layer_norm_epsilon": 1e-3}
SMALL = COMMON | {"mamba_num_heads": 6, "mamba_head_dim": 10, "n_groups": 3, "ssm_state_size": 12}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "routed_scaling_factor": 2.5}
SMALL_EXPERTS = EXPERTS | {"moe_intermediate_size": 22, "moe_shared_expert_intermediate_size": 36}
# Some steps are then below `time_step_min`, which must not limit them, and A makes that matter.
TINY_STEPS = {"dt_bias": (-4, 4), "A_log": (1, 3)}

RANDOM = {
    "nemotron_h": Random(
        "nemotron_h",
        SMALL
        | SMALL_EXPERTS
        | {"hybrid_override_pattern": "M-*EM", "use_bias": True}
        | {"moe_latent_size": 20, "n_group": 4, "topk_group": 2},
        draws=TINY_STEPS,
        wrappers=("NemotronH_Nano_VL_V2",),
        spellings={
            "first released": spell_as_first_released,
            "singular embedding": spell_with_singular_embedding,
        },
        is_thorough=True,
    ),
}
FOR_GGUF = COMMON | {"mamba_num_heads": 4, "mamba_head_dim": 64, "n_groups": 2, "head_dim": 64}
FOR_GGUF |= {"ssm_state_size": 16}
LATENT = FOR_GGUF | EXPERTS | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 64}
LATENT |= {"moe_intermediate_size": 96, "moe_shared_expert_intermediate_size": 128}
CONVERTED = {
    "nemotron_h": Converted(
        "nemotron_h",
        FOR_GGUF | {"hybrid_override_pattern": "M-*M-", "mlp_bias": True},
        "Q4_K_M",
        "Q4_K Q6_K",
        tokenizer="bpe",
        prepare=prepare_as_released,
    ),
    "nemotron_h-latent": Converted(
        "nemotron_h",
        LATENT | {"n_group": 4, "topk_group": 2},
        tokenizer="bpe",
        prepare=prepare_as_released,
    ),
    "nemotron_h-mtp": Converted(
        "nemotron_h",
        LATENT | {"moe_latent_size": None},
        tokenizer="bpe",
        prepare=prepare_with_prediction_layers,
        llama_cpp_difference="Build 9222 cannot load this family's prediction layers.",
    ),
}
NANO = {"model_type": "nemotron_h", "vocab_size": 131072, "head_dim": 128}
PUBLISHED = {
    "Nemotron-Nano-9B-v2": Published(
        NANO
        | {"hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"}
        | {"num_hidden_layers": 56, "hidden_size": 4480, "intermediate_size": 15680}
        | {"num_attention_heads": 40, "mamba_head_dim": 80},
        8.89,
    ),
    "Nemotron-3-Nano-30B-A3B": Published(
        NANO
        | {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"}
        | {"num_hidden_layers": 52, "hidden_size": 2688, "intermediate_size": 1856}
        | {"num_attention_heads": 32, "num_key_value_heads": 2, "mamba_num_heads": 64}
        | {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
        | {"moe_shared_expert_intermediate_size": 3712},
        31.6,
    ),
    "Nemotron-3-Super-120B-A12B": Published(
        "NVIDIA-Nemotron-3-Super-120B-A12B-FP8", 120.7, edit=add_prediction_layers, unused="^mtp"
    ),
}

"""Granite: dense, with experts, and with Mamba-2 layers."""

import json

from tests.support.variants.definitions import ABSENT, TIED, Converted, Published, Random, rope

_RELEASED_NAMES = {"linear_attention": "mamba", "full_attention": "attention"}


def spell_as_released(config, tensors):
    config["layer_types"] = [_RELEASED_NAMES[name] for name in config["layer_types"]]
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    del config["time_step_limit"]


def prepare_as_released(folder):
    """The converter knows the layer types only by the names that IBM's configs have."""
    config = json.loads((folder / "config.json").read_text())
    spell_as_released(config, {})
    (folder / "config.json").write_text(json.dumps(config))


SCALES = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 1.5}
SCALES |= {"attention_multiplier": 0.11, "rms_norm_eps": 1e-3}
HYBRID = SCALES | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
SMALL = HYBRID | {"mamba_n_heads": 6, "mamba_d_state": 10, "mamba_chunk_size": 32}
SMALL |= {"shared_intermediate_size": 44}
ROPE = {"position_embedding_type": "rope"} | rope("default")

RANDOM = {
    "granite": Random("granite", SCALES | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": Random("granitemoe", SCALES | EXPERTS),
    "granite4": Random(
        "granitemoehybrid",
        SMALL | EXPERTS | TIED | {"position_embedding_type": "nope"},
        spellings={"released": spell_as_released},
    ),
    "granite4-options": Random(
        "granitemoehybrid",
        SMALL
        | NO_EXPERTS
        | ROPE
        | {"mamba_n_groups": 2, "mamba_d_conv": 3, "mamba_expand": 1, "attention_bias": True}
        | {"mamba_proj_bias": True, "mamba_conv_bias": False, "time_step_limit": (0.3, 1.1)},
        generate_options={"use_cache": False},  # Its cached steps leave out the limits.
    ),
}
# The converter drops `head_dim`, and for a model without experts it reads only one MLP width.
FOR_GGUF = {"head_dim": ABSENT, "mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32}
FOR_GGUF |= {"shared_intermediate_size": 512}
RELEASED = {"tokenizer": "bpe", "prepare": prepare_as_released}
CONVERTED = {
    "granitemoe": Converted("granitemoe", SCALES | EXPERTS | {"intermediate_size": 64}),
    "granite4": Converted(
        "granitemoehybrid",
        HYBRID | FOR_GGUF | EXPERTS | TIED | {"intermediate_size": 256},
        "Q4_K_M",
        "Q4_K Q6_K",
        **RELEASED,
    ),
    "granite4-attention": Converted(
        "granitemoehybrid",
        SCALES | FOR_GGUF | NO_EXPERTS | ROPE | {"layer_types": ["attention"] * 2},
        **RELEASED,
    ),
}
COMMON = TIED | {"model_type": "granitemoehybrid", "vocab_size": 100352, "num_hidden_layers": 40}
COMMON |= {"layer_types": ["attention" if i % 10 == 5 else "mamba" for i in range(40)]}
COMMON |= {"mamba_d_state": 128, "num_key_value_heads": 8}
MICRO = COMMON | NO_EXPERTS | {"intermediate_size": 8192, "shared_intermediate_size": 8192}
PUBLISHED = {
    "granite-4.0-h-tiny": Published(
        COMMON
        | {"hidden_size": 1536, "intermediate_size": 512, "shared_intermediate_size": 1024}
        | {"num_attention_heads": 12, "num_key_value_heads": 4, "mamba_n_heads": 48}
        | {"num_local_experts": 64, "num_experts_per_tok": 6},
        6.94,
    ),
    "granite-4.0-h-micro": Published(
        MICRO | {"hidden_size": 2048, "num_attention_heads": 32, "mamba_n_heads": 64}, 3.19
    ),
    "granite-4.0-micro": Published(
        MICRO | {"hidden_size": 2560, "num_attention_heads": 40, "layer_types": ["attention"] * 40},
        3.4,
    ),
}

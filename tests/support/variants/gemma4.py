"""Gemma 4."""

import json
import string

from tokenizers import Tokenizer, decoders, models

from tests.support.variants.definitions import GELU_TOLERANCE, Converted, Published, Random


def layer_types(pattern):
    kinds = [{"s": "sliding_attention", "F": "full_attention"}[letter] for letter in pattern]
    return {"layer_types": kinds, "num_hidden_layers": len(kinds)}


ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 700.0},
    "full_attention": {"rope_type": "proportional", "rope_theta": 90, "partial_rotary_factor": 0.3},
}
# The scores are not scaled, so the norms' weights decide how sharp attention is.
DRAWS = {r"[qk]_norm": (0.5, 0.12), "router.proj": (0, 1)}
# No published model has both E2B's parts and the experts, but each is independent of the rest.
EVERY_PART = {"sliding_window": 21, "final_logit_softcapping": 5.0, "rope_parameters": ROPE}
EVERY_PART |= layer_types("sFsF") | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
EVERY_PART |= {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
DENSE = layer_types("sF") | {"sliding_window": 21, "tie_word_embeddings": False}
DENSE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}


def spell_as_published(config, tensors):
    """The published files name the full layers' sizes, and keep weights that no layer uses."""
    *_, overrides = config.pop("per_layer_config").values()
    config["global_head_dim"] = overrides["head_dim"]
    config["num_global_key_value_heads"] = overrides.get("num_key_value_heads")
    for index in range(config["num_hidden_layers"])[::-1][: config["num_kv_shared_layers"]]:
        for name in ("k_proj", "v_proj", "k_norm"):
            tensors[f"model.layers.{index}.self_attn.{name}.weight"] = tensors["model.norm.weight"][
                :2
            ].clone()


def unstack_experts(config, tensors):
    """Quantization libraries save a module for each expert."""
    for name in [name for name in tensors if ".experts." in name]:
        experts, _, stack = name.rpartition(".")
        parts = stack.removesuffix("_proj").split("_")
        for index, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{experts}.{index}.{part}_proj.weight"] = rows


PUBLISHED_SPELLING = {"as published": spell_as_published}
RANDOM = {
    "gemma4": Random(
        "gemma4_text",
        EVERY_PART
        | {"num_attention_heads": 4, "global_head_dim": 40, "moe_intermediate_size": 20}
        | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 260}
        | {"rms_norm_eps": 0.01},  # It is large enough to show whether it is rescaled rightly.
        draws=DRAWS,
        wrappers=("gemma4",),
        spellings=PUBLISHED_SPELLING | {"unstacked": unstack_experts},
    ),
    "gemma4-unified": Random(
        "gemma4_unified_text",
        DENSE | {"num_attention_heads": 2, "global_head_dim": 512, "attention_bias": True},
        draws=DRAWS,
        wrappers=("gemma4_unified",),
        spellings=PUBLISHED_SPELLING,
    ),
}


def write_tokenizer(folder):
    """The converter reads a BPE vocabulary with byte fallback from tokenizer.json."""
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    special = ["<pad>", "<bos>", "<eos>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "\n", "\u2581", "ab"]
    tokens += (string.ascii_letters + string.digits)[: size - len(tokens)]
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, [("a", "b")], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback()])
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer.model").unlink()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


CONVERTED = {
    "gemma4": Converted(
        "gemma4_text",
        EVERY_PART
        | {"global_head_dim": 64, "intermediate_size": 256, "moe_intermediate_size": 96}
        | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 320},
        "Q4_K_M",
        "Q4_K Q6_K",
        draws=DRAWS,
        prepare=write_tokenizer,
        tolerance=GELU_TOLERANCE,
    ),
    "gemma4-dense": Converted(
        "gemma4_text",
        DENSE
        | {"global_head_dim": 64, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 5.0},
        draws=DRAWS,
        prepare=write_tokenizer,
        tolerance=GELU_TOLERANCE,
    ),
}


def publish(model_type, pattern, sizes):
    text_config = {"model_type": f"{model_type}_text", **layer_types(pattern), **sizes}
    return {"model_type": model_type, "text_config": text_config}


def add_unused_weights(shapes):
    for name in [name for name in shapes if "q_proj" in name]:
        shapes.setdefault(name.replace("q_proj", "k_norm"), (256,))
        for letter in "kv":
            shapes.setdefault(name.replace("q_proj", f"{letter}_proj"), (256, 1536))


E2B = {"hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1}
E2B |= {"num_kv_shared_layers": 20, "use_double_wide_mlp": True}
E4B = {"hidden_size": 2560, "intermediate_size": 10240, "num_key_value_heads": 2}
E4B |= {"num_kv_shared_layers": 18}
LARGE = {"attention_k_eq_v": True, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
DENSE_12B = LARGE | {"hidden_size": 3840, "intermediate_size": 15360, "num_attention_heads": 16}
DENSE_12B |= {"num_key_value_heads": 8, "num_global_key_value_heads": 1}
DENSE_31B = LARGE | {"hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32}
DENSE_31B |= {"num_key_value_heads": 16, "num_global_key_value_heads": 4}
PUBLISHED = {
    "gemma-4-e2b": Published(
        publish("gemma4", "ssssF" * 7, E2B),
        4.63,
        edit=add_unused_weights,
        unused=r"layers\.(1[5-9]|[23][0-9])\.self_attn\.[kv]_",
    ),
    "gemma-4-e4b": Published(publish("gemma4", "sssssF" * 7, E4B), 7.46),
    "gemma-4-12b": Published(publish("gemma4_unified", "sssssF" * 8, DENSE_12B), 11.91),
    "gemma-4-26b-a4b": Published("gemma-4-26B-A4B", 25.23, unused="vision"),
    "gemma-4-31b": Published(publish("gemma4", "sssssF" * 10, DENSE_31B), 30.7),
}

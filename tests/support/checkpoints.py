"""Small random checkpoints that transformers writes, and a few real ones from the hub."""

import contextlib
import json
from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

# No size is a multiple of a kernel's tile, and head_dim is not hidden_size / num_attention_heads.
SHAPE = {
    "vocab_size": 259,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 512,
    "bos_token_id": 256,
    "eos_token_id": [257, 258],
}
_ROPE_SCALING = {"factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 5e4}
# Each variant is a model_type and the settings that exercise what is special about it.
VARIANTS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3-rope": (
        "llama",
        {
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **_ROPE_SCALING,
            },
        },
    ),
    "llama-yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", **_ROPE_SCALING}}),
    "mistral": ("mistral", {"sliding_window": 21}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"num_key_value_heads": 1, "head_dim": 128}),
    "qwen3_moe": (
        "qwen3_moe",
        {
            **{"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 22},
            **{"norm_topk_prob": True, "mlp_only_layers": [1]},
        },
    ),
    "phi3": (
        "phi3",
        {"head_dim": 12, "sliding_window": 50, "partial_rotary_factor": 0.5, "pad_token_id": 0},
    ),
    "smollm3": (
        "smollm3",
        {
            **{"no_rope_layers": [1, 0, 1], "use_sliding_window": True, "sliding_window": 21},
            **{"attention_bias": True, "mlp_bias": True, "pad_token_id": 0},
        },
    ),
    "gemma3": (
        "gemma3_text",
        {
            **{"sliding_window": 21, "sliding_window_pattern": 2, "query_pre_attn_scalar": 40},
            **{
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "tie_word_embeddings": False,
            },
        },
    ),
}


@cache
def download(repository):
    return Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"]))


def write_random(folder, family, settings, *, dtype="bfloat16", shard="100KB"):
    """Write a small causal language model in which every parameter is random."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1 if "norm" in name and "gemma" not in family else 0, 0.15)
        model.lm_head.weight[257:] *= 2.5  # so that answers end early, and at different lengths
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    write_byte_tokenizer(folder)
    return folder


def write_byte_tokenizer(folder):
    """Write a tokenizer with a token for each byte, so a non-ASCII character takes several."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    settings = {"eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@contextlib.contextmanager
def edit_tensors(folder):
    """Yield an unsharded checkpoint's tensors by name, and save the dict afterwards."""
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path, {"format": "pt"})


def load_reference(folder):
    """Load a checkpoint with transformers, in float32."""
    import torch
    from transformers import AutoModelForCausalLM

    options = {"dtype": torch.float32, "experts_implementation": "eager"}  # eager takes any width
    return AutoModelForCausalLM.from_pretrained(folder, **options).eval()

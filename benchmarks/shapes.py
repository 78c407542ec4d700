"""Random weights in Llama-3.2-3B's shape, with another model's tokenizer."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.peers import FOLDER

_HIDDEN, _INNER, _KV, _LAYERS, _VOCABULARY = 3072, 8192, 1024, 28, 128256
_CONFIG = {
    **{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": True},
    **{"hidden_size": _HIDDEN, "intermediate_size": _INNER, "num_hidden_layers": _LAYERS},
    **{"num_attention_heads": 24, "num_key_value_heads": 8, "vocab_size": _VOCABULARY},
    **{"max_position_embeddings": 8192, "rope_theta": 5e5, "rms_norm_eps": 1e-5},
    **{"bos_token_id": 1, "eos_token_id": 2},
}
_MATRICES = {
    **{f"self_attn.{name}_proj": (_HIDDEN, _HIDDEN) for name in "qo"},
    **{f"self_attn.{name}_proj": (_KV, _HIDDEN) for name in "kv"},
    **{f"mlp.{name}_proj": (_INNER, _HIDDEN) for name in ("gate", "up")},
    "mlp.down_proj": (_HIDDEN, _INNER),
}


def llama_3b(tokenizer: Path) -> Path:
    folder = FOLDER / "llama-3b-shape"
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    noise = (rng.standard_normal(2**26 + 1, np.float32) * 0.02).astype(ml_dtypes.bfloat16)

    def matrix(*shape):
        return np.resize(noise[rng.integers(2**25) :], shape)

    ones = np.ones(_HIDDEN, ml_dtypes.bfloat16)
    tensors = {"embed_tokens": matrix(_VOCABULARY, _HIDDEN), "norm": ones}
    for layer in range(_LAYERS):
        tensors |= {f"layers.{layer}.{name}": matrix(*shape) for name, shape in _MATRICES.items()}
        tensors |= {f"layers.{layer}.{n}_layernorm": ones for n in ("input", "post_attention")}
    named = {f"model.{name}.weight": tensor for name, tensor in tensors.items()}
    save_file(named, folder / "model.safetensors")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / name, folder)
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    return folder

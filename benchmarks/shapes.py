"""Random weights in the shapes of published models, with another model's tokenizer."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from gguf import GGUFReader
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

from benchmarks.peers import FOLDER, llama_source


@dataclass(frozen=True)
class Shape:
    """A model's `config.json`, apart from what has transformers' default."""

    name: str
    model_type: str
    config: dict
    converter_flags: tuple[str, ...] = ()
    vocabulary: str | None = None  # one of llama.cpp's, if its converter refuses SmolLM2's


LLAMA_3B = Shape(
    "llama-3b-shape",
    "llama",
    {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}
    | {"num_attention_heads": 24, "num_key_value_heads": 8, "vocab_size": 128256}
    | {"max_position_embeddings": 8192, "rope_theta": 5e5, "tie_word_embeddings": True},
)
QWEN3_5_4B = Shape(
    "qwen3.5-4b-shape",
    "qwen3_5_text",
    {"hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 32}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    | {"vocab_size": 248320, "tie_word_embeddings": True},
    converter_flags=("--no-mtp",),
)
GEMMA_4_E2B = Shape(
    "gemma-4-e2b-shape",
    "gemma4_text",
    {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35}
    | {"num_attention_heads": 8, "num_key_value_heads": 1, "num_kv_shared_layers": 20}
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
    | {"use_double_wide_mlp": True, "final_logit_softcapping": 30.0},
    vocabulary="gemma-4",
)
# This has 8 of the 24 layers, so that two servers fit in 16 GB.
GPT_OSS_20B = Shape(
    "gpt-oss-20b-shape", "gpt_oss", {"num_hidden_layers": 8, "num_local_experts": 32}
)


def write_checkpoint(shape: Shape, tokenizer: Path) -> Path:
    """Writes the shape in safetensors, unless it is there. `tokenizer` is a model's folder."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = FOLDER / shape.name
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    config = AutoConfig.for_model(shape.model_type, bos_token_id=1, eos_token_id=2, **shape.config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    sizes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if config.tie_word_embeddings:
        del sizes["lm_head.weight"]
    save_file(_draw_tensors(sizes, shape.model_type == "gpt_oss"), folder / "model.safetensors")

    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / name, folder)
    if shape.vocabulary:
        _write_vocabulary(shape.vocabulary, folder)
    content = config.to_dict() | {"architectures": [type(model).__name__]}
    if shape.model_type == "gpt_oss":
        content["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(content))
    return folder


def _draw_tensors(sizes: dict[str, tuple[int, ...]], has_mxfp4_experts: bool) -> dict:
    rng = np.random.default_rng(0)
    noise = (rng.standard_normal(2**26 + 1, np.float32) * 0.02).astype(ml_dtypes.bfloat16)
    tensors = {}
    for name, size in sizes.items():
        if has_mxfp4_experts and len(size) == 3:
            num_experts, in_features, out_features = size
            blocks = (num_experts, out_features, in_features // 32)
            tensors[f"{name}_blocks"] = rng.integers(256, size=(*blocks, 16), dtype=np.uint8)
            tensors[f"{name}_scales"] = np.full(blocks, 127 - 8, np.uint8)
        elif len(size) == 1 and not name.endswith("bias"):
            tensors[name] = np.ones(size, ml_dtypes.bfloat16)
        else:
            tensors[name] = np.resize(noise[rng.integers(2**25) :][: np.prod(size)], size)
    return tensors


def _write_vocabulary(name: str, folder: Path) -> None:
    fields = GGUFReader(llama_source() / f"models/ggml-vocab-{name}.gguf").fields
    tokens, merges = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "merges"))
    ids = {token: index for index, token in enumerate(tokens)}
    pairs = [tuple(merge.split(" ")) for merge in merges]
    tokenizer = Tokenizer(models.BPE(ids, pairs, byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback()])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"bos_token": "<bos>"}))

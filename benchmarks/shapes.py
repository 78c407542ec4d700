"""Random weights in the shapes of published models, with another model's tokenizer."""

import json
import math
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np
from gguf import GGUFReader
from tokenizers import Tokenizer, decoders, models

from benchmarks.peers import FOLDER, llama_server, llama_source

_LARGE_TENSOR_SIZE = 2**21  # The converter keeps no tensor of this many numbers in float32.


@dataclass(frozen=True)
class Shape:
    """A model's `config.json`, apart from what has transformers' default."""

    name: str
    model_type: str
    config: dict
    converter_flags: tuple[str, ...] = ()
    vocabulary: str | None = None  # one of llama.cpp's, if its converter refuses SmolLM2's

    def cut(self, num_layers: int) -> "Shape":
        """Returns the first layers, with a vocabulary no larger than SmolLM2's."""
        config = self.config | {"num_hidden_layers": num_layers, "vocab_size": 49152}
        return replace(self, name=f"{self.name}-{num_layers}-layers", config=config)


LLAMA_1B = Shape(
    "llama-1b-shape",
    "llama",
    {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    | {"max_position_embeddings": 8192, "rope_theta": 5e5, "tie_word_embeddings": True},
)
LLAMA_3B = Shape(
    "llama-3b-shape",
    "llama",
    {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}
    | {"num_attention_heads": 24, "num_key_value_heads": 8, "vocab_size": 128256}
    | {"max_position_embeddings": 8192, "rope_theta": 5e5, "tie_word_embeddings": True},
)
# This has 8 of the 48 layers. Its vocabulary is cut too, or the LM head would be 40% of a step.
QWEN3_30B_A3B = Shape(
    "qwen3-30b-a3b-shape",
    "qwen3_moe",
    {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 8}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": True, "vocab_size": 49152, "rope_theta": 1e6},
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
    folder = FOLDER / shape.name
    if not (folder / "config.json").exists():
        _write_folder(shape, tokenizer, folder, is_sparse=False)
    return folder


def write_gguf(shape: Shape, tokenizer: Path, file_type: str) -> Path:
    """Writes the shape with the tensor types of one of llama-quantize's file types, once."""
    path = FOLDER / f"{shape.name}-{file_type}.gguf"
    if not path.exists():
        tools = [llama_source() / "convert_hf_to_gguf.py"]
        tools += [llama_server(avx2=False).with_name("llama-quantize")]
        partial = path.with_suffix(".partial")
        with tempfile.TemporaryDirectory(dir=FOLDER) as parent:
            folder = Path(parent, shape.name)
            _write_folder(shape, tokenizer, folder, is_sparse=True)
            command = [sys.executable, Path(__file__).with_name("random_gguf.py"), *tools]
            command += [file_type, partial, folder, *shape.converter_flags]
            subprocess.run(command, check=True, stdout=sys.stderr)
        partial.rename(path)
    return path


def _write_folder(shape: Shape, tokenizer: Path, folder: Path, is_sparse: bool) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    folder.mkdir(parents=True, exist_ok=True)
    config = AutoConfig.for_model(shape.model_type, bos_token_id=1, eos_token_id=2, **shape.config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    sizes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if config.tie_word_embeddings:
        del sizes["lm_head.weight"]
    content = config.to_dict() | {"architectures": [type(model).__name__]}
    if shape.model_type == "gpt_oss":
        content["quantization_config"] = {"quant_method": "mxfp4"}
        sizes = _split_mxfp4_experts(sizes)
    _write_tensors(sizes, folder / "model.safetensors", is_sparse)

    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / name, folder)
    if shape.vocabulary:
        _write_vocabulary(shape.vocabulary, folder)
    (folder / "config.json").write_text(json.dumps(content))


def _split_mxfp4_experts(sizes: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    split = {}
    for name, size in sizes.items():
        if len(size) == 3:
            num_experts, in_features, out_features = size
            blocks = (num_experts, out_features, in_features // 32)
            split |= {f"{name}_blocks": (*blocks, 16), f"{name}_scales": blocks}
        else:
            split[name] = size
    return split


def _write_tensors(sizes: dict[str, tuple[int, ...]], path: Path, is_sparse: bool) -> None:
    """Writes one tensor at a time. A sparse file has holes in place of the large tensors."""
    header, end = {}, 0
    for name, size in sizes.items():
        dtype, item_bytes = ("U8", 1) if name.endswith(("_blocks", "_scales")) else ("BF16", 2)
        start, end = end, end + math.prod(size) * item_bytes
        header[name] = {"dtype": dtype, "shape": size, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    rng = np.random.default_rng(0)
    noise = (rng.standard_normal(2**23 + 1, np.float32) * 0.02).astype(ml_dtypes.bfloat16)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        data_start = file.tell()
        file.truncate(data_start + end)
        for name, size in sizes.items():
            if is_sparse and math.prod(size) >= _LARGE_TENSOR_SIZE:
                continue
            if name.endswith("_blocks"):
                tensor = rng.integers(256, size=size, dtype=np.uint8)
            elif name.endswith("_scales"):
                tensor = np.full(size, 127 - 8, np.uint8)
            elif len(size) == 1 and not name.endswith("bias"):
                tensor = np.ones(size, ml_dtypes.bfloat16)
            else:
                tensor = np.resize(noise[rng.integers(2**22) :][: math.prod(size)], size)
            file.seek(data_start + header[name]["data_offsets"][0])
            file.write(tensor.view(np.uint8))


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

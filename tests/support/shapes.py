"""Well-known models' dimensions, as config files and as GGUF files with no weights in them."""

import json
import math

import gguf

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 131072,
}
GEMMA3_27B = {
    "model_type": "gemma3",
    "text_config": {"model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504}
    | {"num_hidden_layers": 62, "num_attention_heads": 32, "num_key_value_heads": 16}
    | {"head_dim": 128, "sliding_window": 1024},
    "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27},
}
QWEN3_5_9B = {
    "model_type": "qwen3_5_text",
    **{"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288},
    **{"num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "max_position_embeddings": 262144,
}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
BITSANDBYTES = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_sparse_gguf(path, metadata, tensors, *, family="llama"):
    """Write a GGUF whose data is a hole in a sparse file. `tensors` maps names to Q8_0 shapes."""
    writer = gguf.GGUFWriter(path, family)
    for key, value in metadata.items():
        key = key if key.startswith(("split.", "general.", "tokenizer.")) else f"{family}.{key}"
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        (writer.add_string if isinstance(value, str) else add)(key, value)
    return finish_sparse_gguf(writer, path, {name: (s, "Q8_0") for name, s in tensors.items()})


def finish_sparse_gguf(writer, path, tensors):
    """Write the header and a hole for the data. `tensors` maps names to a shape and a type."""
    total_bytes = 0
    for name, (shape, type_name) in tensors.items():
        ggml_type = gguf.GGMLQuantizationType[type_name]
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
        size_bytes = math.prod(shape) // block_size * block_bytes
        writer.add_tensor_info(name, shape, "f4", size_bytes, ggml_type)
        total_bytes += math.ceil(size_bytes / 32) * 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(math.ceil(path.stat().st_size / 32) * 32 + total_bytes)
    return path


def write_dense_gguf(path, gigabytes, *, layers=40, context=32768, family="llama", **more):
    """Write a sparse GGUF whose layers total about `gigabytes`. `more` adds header keys."""
    metadata = {"block_count": layers, "context_length": context, "embedding_length": 4096}
    metadata |= {"attention.head_count": 32, "attention.head_count_kv": 8}
    metadata |= {"feed_forward_length": 14336, **more}
    rows = max(1, int(gigabytes * 1e9 / layers / 4352))
    part = "ffn_up_exps" if "expert_count" in more else "ffn_up"
    tensors = {f"blk.{index}.{part}.weight": (rows, 4096) for index in range(layers)}
    tensors |= dict.fromkeys(["token_embd.weight", "output.weight"], (32000, 4096))
    return write_sparse_gguf(path, metadata, tensors, family=family)

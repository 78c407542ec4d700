"""The real llama-server, real GGUF files for it, and fakes of builds for absent hardware."""

import json
import os
import shutil
from pathlib import Path

import gguf
import pytest

THREE_VULKAN_DEVICES = {"GGML_VK_VISIBLE_DEVICES": "0,0,0"}  # Mesa's software device, repeated.
_INSTALLED = Path(__file__).parents[2] / ".venv/llama.cpp/bin/llama-server"


def real_server():
    """Return the path of the real llama-server, or skip the test."""
    path = os.environ.get("BERTH_TEST_LLAMA_SERVER") or shutil.which(_INSTALLED)
    return Path(path) if path else pytest.skip("needs llama-server, which .ci/run installs")


def listing_stand_in(folder, listing, status=0):
    """Write a fake llama-server that prints a device listing and exits."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "listing").write_bytes(listing.encode())
    program = folder / "llama-server"
    program.write_text(f'#!/bin/sh\n/bin/cat "${{0%/*}}/listing"\nexit {status}\n')
    program.chmod(0o755)
    return program


def convert_smollm(folder, path, is_control=lambda token: token["special"], *, is_half=True):
    """Convert a SmolLM2 checkpoint, or a scripted model, to a float16 or float32 GGUF."""
    from safetensors.torch import load_file

    config, settings, tokenizer = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("config", "tokenizer_config", "tokenizer")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    added = tokenizer["added_tokens"]
    vocabulary = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    types = {token["id"]: 3 if is_control(token) else 4 for token in added}  # control, user-defined
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([types.get(index, 1) for index in range(len(vocabulary))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    end_ids = ends if isinstance(ends := config["eos_token_id"], list) else [ends]
    writer.add_eos_token_id(end_ids[0])
    if end_ids[1:]:
        writer.add_eom_token_id(end_ids[1])
    writer.add_chat_template(settings["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp's RoPE pairs adjacent values.
            weight = weight.view(count, 2, -1, weight.shape[1]).transpose(1, 2).flatten(0, 2)
        weight = weight.half() if is_half and weight.dim() == 2 else weight.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    return _finish_file(writer, path)


def convert_minilm(folder, path):
    """Convert a MiniLM checkpoint to a float32 GGUF with mean pooling."""
    from safetensors.numpy import load_file

    config, tokenizer = (
        json.loads((folder / f"{n}.json").read_text()) for n in ("config", "tokenizer")
    )
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])
    vocabulary = tokenizer["model"]["vocab"]
    writer.add_tokenizer_model("bert")
    # llama.cpp marks a word's start, where BERT marks its continuations.
    pieces = [
        p if p[0] == "[" != p else f"\u2581{p}" for p in sorted(vocabulary, key=vocabulary.get)
    ]
    writer.add_token_list([piece.removeprefix("\u2581##") for piece in pieces])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if "pooler" not in name and "position_ids" not in name:
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight", ".bias"]), weight)
    return _finish_file(writer, path)


def _finish_file(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

"""Shapes, compared with what transformers builds and what the gguf package reads."""

import json
from pathlib import Path

import gguf
import pytest

from berth.checkpoints.config_shape import shape_from_config
from berth.checkpoints.store import open_checkpoint

# Each config class defaults to a released model, except for these keys.
AS_RELEASED = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "lfm2_moe": {"layer_types": ["conv", "conv", "conv", "full_attention"] * 8},
    "gemma4_text": {"num_kv_shared_layers": 18, "use_double_wide_mlp": True},
    "nemotron_h": {"moe_latent_size": 1024},
    "mistral3": {"tie_word_embeddings": False},
}
TEXT_FAMILIES = """llama mistral mixtral qwen2 qwen3 qwen2_moe qwen3_moe qwen3_next qwen3_5_text
qwen3_5_moe_text gemma gemma2 gemma3_text gemma4_text gpt_oss deepseek_v3 glm4 glm4_moe phi phi3
llama4_text cohere2 olmo2 granite granitemoe gpt2 gpt_neox falcon starcoder2 smollm3 minimax_m2
ernie4_5_moe seed_oss bamba nemotron_h lfm2 lfm2_moe glm4_moe_lite granitemoehybrid ministral3"""
VISION_FAMILIES = "gemma3 llava mistral3 qwen2_5_vl qwen3_vl qwen3_5 qwen3_5_moe"


@pytest.mark.parametrize("family", TEXT_FAMILIES.split() + VISION_FAMILIES.split())
def test_weights_are_counted_as_transformers_builds_them(family):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(family, **AS_RELEASED.get(family, {}))
    auto = transformers.AutoModelForCausalLM
    if family in VISION_FAMILIES.split():
        auto = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        built = sum(weight.numel() for weight in auto.from_config(config).parameters())
    saved = json.loads(config.to_json_string())
    shape, _ = shape_from_config(saved, Path("config.json"))
    assert shape.num_params == pytest.approx(built, rel=0.01)


def test_a_real_gguf_has_the_sizes_that_the_gguf_package_reads(smollm_gguf):
    shape = open_checkpoint(smollm_gguf).shape
    assert shape.stored_bytes == sum(t.n_bytes for t in gguf.GGUFReader(smollm_gguf).tensors)
    assert (len(shape.layers), shape.vocab_size, shape.context) == (30, 49152, 8192)
    assert shape.tied_embeddings

"""Ministral 3 as Mistral ships it: in a multimodal model, in FP8 with a scale for each matrix."""

import json

import numpy as np
import torch
from safetensors.torch import save_file

from berth.checkpoints.store import open_checkpoint
from tests.support import checkpoints
from tests.support.engines import EXECUTORS, compute_all_logits, load_executor
from tests.support.shapes import write_config

TOKEN_IDS = list(range(200))


def test_the_published_fp8_layout_matches_its_decoded_weights(random_checkpoint, tmp_path):
    source = random_checkpoint("ministral3")
    model, tensors = checkpoints.load_reference(source).requires_grad_(False), {}
    for name, weight in model.named_parameters(prefix="language_model"):
        if name.endswith("_proj.weight"):
            scale = (weight.abs().max() / 440).bfloat16()
            tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scale
            tensors[name.replace("weight", "activation_scale")] = scale * 3
            weight.copy_(tensors[name].float() * scale)
        else:
            tensors[name] = weight.bfloat16()
    tensors["vision_tower.ln_pre.weight"] = torch.ones(2)
    quantization = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    quantization |= {"dequantize": False, "modules_to_not_convert": ["model.vision_tower"]}
    config = {"model_type": "mistral3", "quantization_config": quantization}
    config["text_config"] = json.loads((source / "config.json").read_text())
    save_file(tensors, write_config(tmp_path, config) / "model.safetensors")
    # The repositories also hold the weights under the names of Mistral's own library.
    save_file({"tok_embeddings.weight": torch.ones(2)}, tmp_path / "consolidated.safetensors")

    assert any("FP8" in stored.name for stored in open_checkpoint(tmp_path).stored_types)
    expected = model(torch.tensor([TOKEN_IDS])).logits[0]
    for kind in EXECUTORS:
        actual = compute_all_logits(load_executor(tmp_path, kind=kind), TOKEN_IDS)
        np.testing.assert_allclose(actual, expected, atol=5e-4)
    stored = compute_all_logits(load_executor(tmp_path, "stored"), TOKEN_IDS)
    assert np.median(np.abs(stored - expected.numpy())) < 0.05 * expected.std()

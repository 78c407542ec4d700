"""The parts of Qwen3.5 that the shared conformance tests cannot describe."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support import checkpoints
from tests.support.engines import EXECUTORS, compute_all_logits, load_executor
from tests.support.variants import RANDOM

TOKEN_IDS = list(range(3, 83))
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
VISION |= {"out_hidden_size": checkpoints.SHAPE["hidden_size"], "num_position_embeddings": 4}


def test_a_multimodal_model_with_a_sigmoid_gate_matches_transformers(tmp_path):
    """vLLM reads `output_gate_type`. transformers does not, so its norms are changed by hand."""
    text = checkpoints.SHAPE | RANDOM["qwen3_5"].settings | {"output_gate_type": "sigmoid"}
    sections = {"text_config": text, "vision_config": VISION, "tie_word_embeddings": True}
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model("qwen3_5", **sections))
    checkpoints.randomize(model, {}, lambda weight: 0.15)
    model.save_pretrained(tmp_path)
    for name, module in model.named_modules():
        if name.endswith("linear_attn.norm"):
            module.activation = "sigmoid"
    expected = model(torch.tensor([TOKEN_IDS])).logits[0]
    for kind in EXECUTORS:
        actual = compute_all_logits(load_executor(tmp_path, kind=kind), TOKEN_IDS)
        np.testing.assert_allclose(actual, expected, atol=5e-4)

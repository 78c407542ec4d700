"""gpt-oss as OpenAI ships it, with its experts in MXFP4."""

import shutil

import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from berth.checkpoints.schemes import MXFP4
from berth.checkpoints.store import open_checkpoint
from berth.inference.executors.loader import WeightLoader
from berth.models.registry import build_model_definition
from tests.support import checkpoints
from tests.support.engines import EXECUTORS, compute_all_logits, load_executor
from tests.support.variants import RANDOM

TOKEN_IDS = list(range(3, 63))
# Like the real 2,880, these widths are multiples of an MXFP4 block and not of 128.
SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2}


def write_mxfp4(folder):
    """Return a checkpoint with random codes, and its copy that transformers has decoded."""
    variant, quantized = RANDOM["gpt_oss"], folder / "quantized"
    settings = variant.settings | SIZES
    checkpoints.write_random(quantized, "gpt_oss", settings, variant.draws, shard="1GB")
    decoded = shutil.copytree(quantized, folder / "decoded")
    with checkpoints.edit_tensors(quantized) as packed, checkpoints.edit_tensors(decoded) as plain:
        for name in [name for name in plain if name.endswith("_proj")]:
            num_experts, inputs, outputs = packed.pop(name).shape
            grid, exponent = (num_experts, outputs, inputs // 32), 117 if "down" in name else 121
            blocks = torch.randint(256, (*grid, 16), dtype=torch.uint8)
            scales = torch.randint(exponent, exponent + 3, grid, dtype=torch.uint8)
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            plain[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    checkpoints.edit_json(quantized / "config.json", quantization_config={"quant_method": "mxfp4"})
    return quantized, decoded


def test_mxfp4_experts_keep_their_codes_and_match_transformers(tmp_path):
    quantized, decoded = write_mxfp4(tmp_path)
    checkpoint = open_checkpoint(quantized)
    experts = build_model_definition(checkpoint).layers[-1].mlp.experts
    for spec in (experts.gate_up_proj, experts.down_proj):
        assert {WeightLoader(checkpoint).find_scheme(spec, part) for part in spec.parts} == {MXFP4}

    with torch.no_grad():
        expected = checkpoints.load_reference(decoded)(torch.tensor([TOKEN_IDS])).logits[0].numpy()
    for kind in EXECUTORS:
        actual = compute_all_logits(load_executor(quantized, kind=kind), TOKEN_IDS)
        np.testing.assert_allclose(actual, expected, atol=5e-4)
    # The inputs of stored codes are rounded to 8 bits, which can tip a router at a few positions.
    stored = compute_all_logits(load_executor(quantized, "stored"), TOKEN_IDS)
    assert np.median(np.abs(stored - expected)) < 0.02


@pytest.mark.parametrize("is_up", [False, True])
def test_the_random_checkpoint_reaches_the_clamps(random_checkpoint, is_up):
    model, inputs = checkpoints.load_reference(random_checkpoint("gpt_oss")), []
    experts = model.model.layers[0].mlp.experts
    apply_gate = experts._apply_gate
    experts._apply_gate = lambda gate_up: inputs.append(gate_up) or apply_gate(gate_up)
    with torch.no_grad():
        model(torch.tensor([TOKEN_IDS]))
    values = torch.cat(inputs)[:, is_up::2].numpy()
    assert min((values > 7).mean(), (values < -7).mean(), (abs(values) < 3).mean()) > 0.03

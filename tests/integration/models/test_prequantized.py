"""Pre-quantized checkpoints against their libraries' decoding, and transformers' logits."""

import random
import shutil
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from berth.checkpoints.schemes import MXFP4, WIDENED, WeightScheme
from berth.checkpoints.store import open_checkpoint
from berth.models.registry import unsupported_reason
from tests.support import checkpoints
from tests.support.engines import compute_all_logits, load_executor
from tests.support.errors import raises_code
from tests.support.gguf_conversion import write_decoder
from tests.support.prequantized import (
    awq,
    compressed_tensors,
    fp8,
    gptq,
    scheme,
    write_quantized,
)
from tests.support.variants import CONVERTED

SHAPE = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "vocab_size": 288}
FAMILIES = {
    "llama": {"attention_bias": True},
    "phi3": {"pad_token_id": 0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64},
}
TOKEN_IDS = random.Random(0).choices(range(256), k=40)
DOWN = "model.layers.0.mlp.down_proj"  # It has 192 inputs.


def ct(preset, **weights):
    return compressed_tensors(scheme(preset, **weights))


def uint(bits, block, **options):
    return WeightScheme(f"uint{bits}", "bfloat16", block, **options)


BY_ROW = {"strategy": "channel", "group_size": None}
BY_TENSOR = {"strategy": "tensor", "group_size": None}
MIXED = compressed_tensors(
    scheme("W4A16", group_size=64),
    scheme("W8A16", ["re:.*(k|up)_proj$", "Embedding"], strategy="group", group_size=32),
    scheme("FP8_DYNAMIC", ["model.layers.1.self_attn.k_proj", "lm_head"]),
    ignore=["re:.*layers.0.self_attn.q_proj", "re:.*gate$"],
)
# Each format, and the scheme that holds `DOWN`.
FORMATS = {
    "awq": (awq(64), WeightScheme("uint4", "float16", 64, has_zero_points=True)),
    "gptq": (gptq(4, 128), WeightScheme("uint4", "float16", 128, zero_point=8)),
    "gptq-3": (gptq(3, sym=False), WeightScheme("uint4", "float16", has_zero_points=True)),
    "gptq-8": (gptq(8, -1, sym=False), WeightScheme("int8", "float16", 64, has_zero_points=True)),
    "gptq-desc-act": (gptq(desc_act=True), WIDENED),
    "gptq-group-16": (gptq(4, 16), WIDENED),
    "fp8-block": (fp8((32, 64)), WeightScheme("float8_e4m3fn", "float32", 64)),
    "fp8-e8m0": (fp8(scale_fmt="ue8m0"), WeightScheme("float8_e4m3fn", "bfloat16")),
    "fp8-tensor": (fp8(None), WeightScheme("float8_e4m3fn", "float32", 64)),
    "int4": (ct("W4A16", group_size=64), uint(4, 64, zero_point=8)),
    "int4-asymmetric": (ct("W4A16_ASYM", group_size=32), uint(4, 32, has_zero_points=True)),
    "int4-tensor": (ct("W4A16_ASYM", **BY_TENSOR), uint(4, 64, has_zero_points=True)),
    "int4-static-order": (ct("W4A16", group_size=32, actorder="weight"), uint(4, 32, zero_point=8)),
    "int2": (ct("W4A16", num_bits=2, group_size=32), uint(4, 32, zero_point=2)),
    "int5": (ct("W4A16_ASYM", num_bits=5, group_size=32), uint(5, 32, has_zero_points=True)),
    "int6": (ct("W4A16", num_bits=6, **BY_ROW), uint(6, 64, zero_point=32)),
    "int7": (ct("W4A16", num_bits=7, **BY_ROW), WeightScheme("int8", "bfloat16", 64)),
    "int8-packed": (
        ct("W8A16", symmetric=False, **BY_ROW),
        WeightScheme("int8", "bfloat16", 64, has_zero_points=True),
    ),
    "w8a8": (ct("W8A8"), WeightScheme("int8", "bfloat16", 64)),
    "w8a8-asymmetric": (
        ct("W8A8", symmetric=False),
        WeightScheme("int8", "bfloat16", 64, has_zero_points=True),
    ),
    "float8-tensor": (ct("FP8"), WeightScheme("float8_e4m3fn", "bfloat16", 64)),
    "float8-channel": (ct("FP8_DYNAMIC"), WeightScheme("float8_e4m3fn", "bfloat16", 64)),
    "float8-block": (ct("FP8_BLOCK"), WeightScheme("float8_e4m3fn", "bfloat16", 128)),
    "mxfp8": (ct("MXFP8"), WeightScheme("float8_e4m3fn", "bfloat16")),
    "mxfp4": (ct("MXFP4"), MXFP4),
    "nvfp4": (ct("NVFP4"), WIDENED),
    "mixed": (MIXED, uint(4, 64, zero_point=8)),
}
CASES = [("llama", name) for name in FORMATS]
CASES += [("phi3", "awq"), ("phi3", "float8-block")]
CASES += [("qwen3_moe", name) for name in ("gptq", "fp8-block", "mxfp4", "mixed")]
FAMILY_CASES = [(name, "fp8-block") for name in ("qwen3_5_moe", "qwen3_next", "deepseek_v3")]
FAMILY_CASES += [("glm4_moe_lite", "awq"), ("qwen3_next", "awq"), ("qwen3_5_moe", "gptq")]
FAMILY_CASES += [("ministral3", "fp8-tensor"), ("mixtral", "gptq"), ("gemma4", "int4")]
FAMILY_CASES += [("nemotron_h", "float8-channel"), ("granite4", "awq"), ("lfm2_moe", "gptq")]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    for family, folder in folders.items():
        checkpoints.write_random(folder, family, SHAPE | FAMILIES[family], shard="1GB")
        with checkpoints.edit_tensors(folder) as tensors:
            for name in tensors:  # Larger weights would amplify the rounding of activations.
                tensors[name] /= 4 if "_proj" in name else 1
    return folders


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("family", "name"), CASES)
def test_weights_and_logits_match_the_decoded_checkpoint(sources, tmp_path, family, name):
    fmt, expected_scheme = FORMATS[name]
    modules = "_proj|embed_tokens|lm_head" if fmt is MIXED else "_proj"
    quantized, decoded = write_quantized(sources[family], tmp_path, fmt, modules)
    checkpoint, weights = open_checkpoint(quantized), load_file(decoded / "model.safetensors")
    rounding = 2**-8 if name == "nvfp4" else 0  # The library decodes this one to bfloat16.
    for key, weight in weights.items():
        actual = checkpoint.tensor(key, tuple(weight.shape)).values().astype(np.float32)
        np.testing.assert_allclose(actual, weight.float(), rtol=rounding, err_msg=key)
    if family == "llama":
        assert checkpoint.weight_scheme(f"{DOWN}.weight") == expected_scheme
    types = checkpoint.stored_types
    assert sum(each.num_weights for each in types) == sum(x.numel() for x in weights.values())
    assert any(each.is_widened for each in types) == (expected_scheme is WIDENED)

    with torch.no_grad():
        expected = checkpoints.load_reference(decoded)(torch.tensor([TOKEN_IDS])).logits[0].numpy()
    # Integer codes are multiplied with int8 activations, and FP8 meets only a float16 KV cache.
    stored_error = 1e-3 if expected_scheme.code_type == "float8_e4m3fn" else 2e-2
    runs = ("cpu", "float32", 1e-5), ("torch", "float32", 1e-5), ("cpu", "stored", stored_error)
    for kind, precision, tolerance in runs:
        logits = compute_all_logits(load_executor(quantized, precision, kind=kind), TOKEN_IDS)
        assert relative_error(logits, expected) < tolerance + rounding, (kind, precision)


@pytest.mark.parametrize(("variant", "name"), FAMILY_CASES)
def test_each_family_runs_in_the_formats_that_it_is_published_in(tmp_path, variant, name):
    """A narrow matrix stays in floats, as it does in published checkpoints."""
    fmt = FORMATS[name][0]

    def pack(module, weight):
        return None if any(size % 32 for size in weight.shape) else fmt.pack(module, weight)

    write_decoder(tmp_path / "source", replace(CONVERTED[variant], prepare=None))
    quantized, decoded = write_quantized(
        tmp_path / "source", tmp_path, replace(fmt, pack=pack), r"_proj|_linear$|\.w[123]$"
    )
    assert any(each.scheme.scale_type for each in open_checkpoint(quantized).stored_types)
    expected = compute_all_logits(load_executor(decoded), TOKEN_IDS)
    for kind, precision, tolerance in ("torch", "float32", 1e-4), ("cpu", "stored", 5e-2):
        logits = compute_all_logits(load_executor(quantized, precision, kind=kind), TOKEN_IDS)
        # The median leaves out a position at which rounding tips a router's choice.
        assert np.median([*map(relative_error, logits, expected)]) < tolerance, kind


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("fp8-block", {"weight": "", "weight_scale_inv": "_scale_inv"}),  # as transformers has them
        ("fp8-tensor", {"weight": "", "weight_scale_inv": "_scale_inv"}),
        ("float8-channel", {"weight": ".weight", "weight_scale": ".weight_scale"}),  # as Granite
    ],
)
def test_quantized_experts_may_be_stacked(sources, tmp_path, name, keys):
    source = shutil.copytree(sources["qwen3_moe"], tmp_path / "source")
    with checkpoints.edit_tensors(source) as tensors:
        for gate in [key for key in tensors if "gate_proj" in key]:
            halves = [tensors.pop(gate), tensors.pop(gate.replace("gate_", "up_"))]
            tensors[gate.replace("gate_", "gate_up_")] = torch.cat(halves)
    quantized, _ = write_quantized(source, tmp_path, FORMATS[name][0])
    expected = compute_all_logits(load_executor(quantized, "stored"), TOKEN_IDS)
    with checkpoints.edit_tensors(quantized) as tensors:
        for layer, part, key in product(range(2), ("gate_up_proj", "down_proj"), keys):
            experts = f"model.layers.{layer}.mlp.experts"
            stack = [tensors.pop(f"{experts}.{index}.{part}.{key}") for index in range(4)]
            tensors[f"{experts}.{part}{keys[key]}"] = torch.stack(stack)
    actual = compute_all_logits(load_executor(quantized, "stored"), TOKEN_IDS)
    np.testing.assert_array_equal(actual, expected)


def test_stacked_mxfp4_experts_match_transformers(sources, tmp_path):
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(100, 140, (3, 10, 2), dtype=torch.uint8, generator=generator)
    experts = "model.layers.0.mlp.experts"
    tensors = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    save_file({f"{experts}.{k}": v for k, v in tensors.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((sources["qwen3_moe"] / "config.json").read_text())
    checkpoints.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    checkpoint = open_checkpoint(tmp_path)
    for expert, weight in enumerate(
        convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    ):
        name = f"{experts}.{expert}.down_proj.weight"
        assert checkpoint.weight_scheme(name) == MXFP4
        np.testing.assert_array_equal(checkpoint.tensor(name, (10, 64)).values(), weight.T)


@pytest.mark.parametrize(
    ("name", "key", "byte"),
    [
        ("awq", "scales", 0xFF),
        ("fp8-block", "weight", 0x7F),
        ("mxfp4", "weight_scale", 0xFF),
        ("nvfp4", "weight_global_scale", 0),
    ],
)
def test_weights_that_are_not_finite_are_refused(sources, tmp_path, name, key, byte):
    quantized, _ = write_quantized(sources["llama"], tmp_path, FORMATS[name][0])
    with checkpoints.edit_tensors(quantized) as tensors:
        tensors[f"{DOWN}.{key}"].view(-1).view(torch.uint8)[:4] = byte
    for kind, precision in (("cpu", "stored"), ("cpu", "int8"), ("torch", "float32")):
        with raises_code("non_finite_weights", DOWN):
            load_executor(quantized, precision, kind=kind)


@pytest.mark.parametrize("repository", [checkpoints.EMBEDDER, "openai/whisper-tiny"])
def test_an_encoder_is_known_to_be_quantized(tmp_path, repository):
    source, modules = checkpoints.download(repository), r"\.(query|value|q_proj|v_proj)$"
    quantized, decoded = write_quantized(source, tmp_path, awq(128), modules)
    checkpoint, reference = open_checkpoint(quantized), open_checkpoint(decoded)
    assert checkpoint.shape.quantization.method == "awq" and not unsupported_reason(checkpoint)
    assert "AWQ int4" in [each.name for each in checkpoint.stored_types]
    layer = "encoder.layer.0.attention.self.query.weight"
    name = "model.decoder.layers.0.self_attn.q_proj.weight" if "whisper" in repository else layer
    np.testing.assert_array_equal(checkpoint.tensor(name).values(), reference.tensor(name).values())

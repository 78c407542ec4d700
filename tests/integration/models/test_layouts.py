"""Each family loads under every set of tensor names that its publishers use."""

import json
import math
import re
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from berth.checkpoints.safetensors_files import list_tensors
from berth.checkpoints.store import open_checkpoint
from berth.inference.executors.loader import WeightLoader
from berth.models.layers import LinearSpec, NormSpec, ParameterSpec
from berth.models.registry import build_model_definition
from berth.models.tracing import collect_layer_specs, compute_model_sizes
from tests.support import checkpoints, hollow
from tests.support.engines import compute_all_logits, load_executor
from tests.support.errors import raises_code
from tests.support.shapes import write_config
from tests.support.variants import PUBLISHED, RANDOM

TOKEN_IDS = list(range(3, 63))
# The start of the language model's names in a multimodal model, now and in transformers 4.
PREFIXES = {"model.language_model.": r"^model\.", "language_model.": "^"}


def count_loaded_parameters(folder, unused):
    """Check that the model's parameters are those of the tensors that do not match `unused`."""
    tensors = [entry for name, entry in list_tensors(folder).items() if not re.search(unused, name)]
    sizes = compute_model_sizes(build_model_definition(open_checkpoint(folder)))
    assert sizes.num_parameters == sum(math.prod(entry.shape) for entry in tensors)
    return sizes.num_parameters


def list_layouts(folder, variant):
    """Yield the name, the config and the tensors of each other way to save a checkpoint."""

    def read():
        shards = [load_file(shard) for shard in folder.glob("*.safetensors")]
        tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
        return json.loads((folder / "config.json").read_text()), tensors

    yield "in memory", read()[0], checkpoints.load_reference(folder).state_dict()
    layouts = {"saved": read()}
    for name, respell in variant.spellings.items():
        respell(*layouts.setdefault(name, read()))
        yield name, *layouts[name]
    for name, (config, tensors) in layouts.items():
        for wrapper in variant.wrappers:
            for prefix, start in PREFIXES.items():
                nested = {re.sub(start, prefix, key): tensor for key, tensor in tensors.items()}
                nested["model.vision_tower.weight"] = torch.ones(2)
                outer = {"model_type": wrapper, "text_config": config}
                yield f"{name} in {wrapper}, as {prefix}", outer, nested


@pytest.mark.parametrize("variant", RANDOM)
def test_every_layout_gives_the_same_bits(random_checkpoint, tmp_path, variant):
    folder = random_checkpoint(variant)
    expected = compute_all_logits(load_executor(folder), TOKEN_IDS)
    for name, config, tensors in list_layouts(folder, RANDOM[variant]):
        copies = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(copies, write_config(tmp_path / name, config) / "model.safetensors")
        actual = compute_all_logits(load_executor(tmp_path / name), TOKEN_IDS)
        np.testing.assert_array_equal(actual, expected, err_msg=name)


@pytest.mark.parametrize("variant", RANDOM)
def test_tracing_counts_the_parameters_that_transformers_saves(random_checkpoint, variant):
    assert count_loaded_parameters(random_checkpoint(variant), RANDOM[variant].unused)


@pytest.mark.parametrize(
    ("name", "value", "is_harmless"),
    [
        ("model.layers.2.self_attn.q_proj.bias", 1, False),
        ("model.layers.0.self_attn.q_norm.weight", 0, False),
        ("model.layers.1.self_attn.sinks", 1, False),
        ("model.norm.bias", 1, False),
        ("lm_head.bias", 1, False),
        ("model.layers.2.self_attn.q_proj.bias", 0, True),  # AutoGPTQ writes these.
        ("model.layers.0.self_attn.rotary_emb.inv_freq", 1, True),
        ("model.layers.0.self_attn.k_scale", 1, True),
        ("model.layers.3.enorm.weight", 1, True),
        ("mtp.layers.0.input_layernorm.weight", 1, True),
        ("v_head.summary.weight", 1, True),
    ],
)
def test_a_tensor_that_is_left_over_in_a_layer_is_an_error(tmp_path, name, value, is_harmless):
    checkpoints.write_random(tmp_path, "llama", {}, shard="1GB")
    with checkpoints.edit_tensors(tmp_path) as tensors:
        tensors[name] = torch.full((144,), value, dtype=torch.bfloat16)
    with nullcontext() if is_harmless else raises_code("tensor_mismatch", name):
        assert np.isfinite(compute_all_logits(load_executor(tmp_path), TOKEN_IDS)).all()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.reference_data] * isinstance(model.config, str))
        for name, model in PUBLISHED.items()
    ],
)
def test_a_published_model_has_every_tensor_accounted_for(request, tmp_path, name):
    model, config = PUBLISHED[name], PUBLISHED[name].config
    if isinstance(config, str):
        path = request.getfixturevalue("reference_data") / "models" / config / "config.json"
        config = json.loads(path.read_text())
    for section in (config, config.get("text_config", {})):
        section.pop("quantization_config", None)
    shapes = hollow.list_saved_shapes(config, is_stacked=model.is_stacked)
    if model.edit:
        model.edit(shapes)
    folder = hollow.write_hollow(tmp_path, config, shapes)
    digits = len(str(model.billions).partition(".")[2])
    assert round(count_loaded_parameters(folder, model.unused) / 1e9, digits) == model.billions

    checkpoint, seen = open_checkpoint(folder), set()
    loader = WeightLoader(checkpoint)
    for spec in collect_layer_specs(build_model_definition(checkpoint)):
        if isinstance(spec, NormSpec):
            loader.read_norm(spec)
        elif isinstance(spec, ParameterSpec):
            loader.read_parameter(spec)
        elif isinstance(spec, LinearSpec):
            spec, last = loader.resolve_tie(spec), spec.num_experts - 1
            assert all(loader.find_scheme(spec, part) for part in spec.parts)
            kind = re.sub(r"\.[0-9]+\.", "", spec.name), spec.in_features, spec.out_features
            if kind not in seen:  # Reading checks the shapes, which are alike in most layers.
                seen.add(kind)
                loader.read_bias(spec, last)
                for end in np.cumsum([*spec.parts.values()]):
                    row = loader.open_weight(spec, last).values(slice(end - 1, end))
                    assert row.shape == (1, spec.in_features)
    (folder / "model.safetensors").unlink()

"""Parts that a checkpoint stores fused, stacked, transposed or under other names."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from berth.checkpoints import safetensors_files
from berth.checkpoints.schemes import GGML_SCHEMES, MXFP4
from berth.checkpoints.store import open_checkpoint
from berth.inference.executors.loader import WeightLoader
from berth.models.layers import FusedRows, LinearSpec
from berth.models.llama import LlamaModel
from berth.models.moe import declare_experts
from tests.support.checkpoints import SHAPE
from tests.support.errors import raises_code

RNG = np.random.default_rng(0)
GATE, UP = RNG.normal(size=(2, 3, 5, 32)).astype(np.float16)  # 3 experts, each of 5 rows
FUSED = np.concatenate([GATE, UP], axis=1)
INTERLEAVED = np.stack([GATE, UP], axis=2).reshape(3, 10, 32)
GPT_OSS = {"is_interleaved": True, "is_stack_transposed": True}


@pytest.fixture
def load(tmp_path):
    def load(tensors, **config):
        (tmp_path / "config.json").write_text(
            json.dumps({"model_type": "llama", **SHAPE, **config})
        )
        tensors = {f"model.{name}": np.ascontiguousarray(x) for name, x in tensors.items()}
        save_file(tensors, tmp_path / "model.safetensors")
        return WeightLoader(open_checkpoint(tmp_path))

    return load


@pytest.mark.parametrize(
    ("tensors", "options"),
    [
        ({"experts.gate_up_proj": FUSED}, {}),
        ({"experts.gate_up_proj.weight": FUSED}, {}),
        ({"experts.gate_up_proj.weight": FUSED.reshape(30, 32)}, {}),
        ({"input_linear.weight": FUSED}, {}),
        ({f"experts.{i}.gate_up_proj.weight": FUSED[i] for i in range(3)}, {}),
        ({"experts.gate_up_proj": INTERLEAVED.swapaxes(1, 2)}, GPT_OSS),
    ],
)
def test_experts_are_read_from_each_layout(load, monkeypatch, tensors, options):
    monkeypatch.setattr(LlamaModel, "renames", [("experts.gate_up_proj", "input_linear")])
    loader, (spec, _) = load(tensors), declare_experts("model.experts", 3, 32, 5, **options)
    sizes, read_array = [], safetensors_files.read_array
    monkeypatch.setattr(
        safetensors_files, "read_array", lambda x: sizes.append(x.size_bytes) or read_array(x)
    )
    for expert in range(3):
        np.testing.assert_array_equal(loader.read_weight(spec, expert), FUSED[expert])
        terms = loader.open_weight(spec, expert).terms(slice(3, 8))
        np.testing.assert_array_equal(terms.codes, FUSED[expert, 3:8])
    assert max(sizes) <= FUSED[0].nbytes
    assert {loader.find_scheme(spec, part) for part in spec.parts} == {GGML_SCHEMES["F16"]}


def test_interleaved_mxfp4_rows_and_their_biases_keep_their_stored_values(load):
    blocks = RNG.integers(256, size=(3, 10, 1, 16), dtype=np.uint8)
    scales = RNG.integers(120, 130, size=(3, 10, 1), dtype=np.uint8)
    stored = {"blocks": blocks, "scales": scales, "bias": INTERLEAVED[..., 0]}
    tensors = {f"experts.gate_up_proj_{key}": value for key, value in stored.items()}
    loader = load(tensors, quantization_config={"quant_method": "mxfp4"})
    spec, _ = declare_experts("model.experts", 3, 32, 5, bias=True, **GPT_OSS)
    order = [0, 2, 4, 6, 8, 1, 3, 5, 7, 9]
    terms = loader.open_weight(spec, 2).terms()
    np.testing.assert_array_equal(terms.codes[:, ::2], blocks[2, order, 0] & 15)
    np.testing.assert_array_equal(terms.scales, 2.0 ** (scales[2, order] - 128.0))
    np.testing.assert_array_equal(loader.read_bias(spec, 2), FUSED[2, :, 0])
    assert {loader.find_scheme(spec, part) for part in spec.parts} == {MXFP4}


def test_a_heads_rows_can_be_transposed(load):
    rows = FusedRows("model.kv_b_proj", 10, range(5), is_transposed=True)
    spec = LinearSpec({"model.k.*": 32}, 5, num_experts=3, fused={"model.k.*": rows})
    loader = load({"kv_b_proj.weight": FUSED.reshape(30, 32)})
    np.testing.assert_array_equal(loader.read_weight(spec, 1), GATE[1].T)


def test_a_stack_of_another_shape_or_no_stack_is_an_error(load):
    loader, specs = (
        load({"experts.gate_up_proj": FUSED}),
        declare_experts("model.experts", 4, 32, 5),
    )
    with raises_code("tensor_mismatch", "not .4, 10, 32"):
        loader.read_weight(specs[0])
    with raises_code("tensor_mismatch", "no tensor model.experts.0.down_proj.weight"):
        loader.read_weight(specs[1])


def test_a_part_can_have_rows_in_each_of_several_groups(load):
    rows = FusedRows("model.q_proj", 10, range(5, 10), num_groups=3)
    spec = LinearSpec({"model.gate": 15}, 32, bias=True, fused={"model.gate": rows})
    loader = load({"q_proj.weight": FUSED.reshape(30, 32), "q_proj.bias": FUSED[..., 0].ravel()})
    np.testing.assert_array_equal(loader.read_weight(spec), UP.reshape(15, 32))
    np.testing.assert_array_equal(loader.read_bias(spec), UP[..., 0].ravel())

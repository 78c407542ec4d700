"""Which GGUFs the built-in engine accepts, and how their config and tensors are read."""

import pickle
import struct

import gguf
import numpy as np
import psutil
import pytest

from berth.checkpoints.schemes import GGML_SCHEMES, WIDENED
from berth.checkpoints.store import open_checkpoint
from berth.models.registry import build_model_definition, unsupported_reason
from tests.support.errors import raises_code
from tests.support.tiny_gguf import TENSORS, write_tiny_gguf

Type = gguf.GGMLQuantizationType
QUERY = "model.layers.0.self_attn.q_proj.weight"
FACTORS = {"rope_freqs.weight": np.array([1, 2, 4, 8], "f4")}


def ones(*shape):
    return np.ones(shape, "f4")


@pytest.fixture
def open_tiny(tmp_path):
    return lambda *changes: open_checkpoint(write_tiny_gguf(tmp_path / "m.gguf", *changes))


@pytest.mark.parametrize(
    "keys",
    [
        {"expert_count": 0, "expert_used_count": 0, "tensor_data_layout": "Meta AI original pth"},
        {"attention.head_count_kv": [2], "vocab_size": 4, "attention.causal": True},
        {"rope.scaling.type": "none", "rope.scaling.factor": 4.0, "rope.scaling.finetuned": False},
        {"rope.scaling.factor": 0.0, "rope.dimension_count": 8, "attention.value_length": 8},
        {"attention.key_length": 8, "attention.head_dim": 8},
        {"quantize.imatrix.file": "imatrix.dat", "general.sampling.mirostat": 0},
    ],
)
def test_keys_that_change_nothing_are_accepted(open_tiny, keys):
    expected = build_model_definition(open_tiny()).config
    assert build_model_definition(open_tiny(keys)).config == expected


@pytest.mark.parametrize(
    ("keys", "tensors", "reason"),
    [
        ({"expert_count": 8, "expert_used_count": 2}, {}, "no tensor blk.0.ffn_gate_inp.weight"),
        ({"embedding_scale": 12.0}, {}, "it sets llama.embedding_scale to 12.0"),
        ({"attention.scale": 0.0}, {}, "llama.attention.scale"),
        ({"attention.sliding_window": 16}, {}, "llama.attention.sliding_window"),
        ({"attention.value_length": 16}, {}, "llama.attention.value_length"),
        ({"feed_forward_length": [64, 32]}, {}, "llama.feed_forward_length to [64, 32]"),
        ({"rope.scaling.type": "spiral"}, {}, "llama.rope.scaling.type to 'spiral'"),
        ({"rope.scaling.attn_factor": 1.5}, {}, "llama.rope.scaling.attn_factor"),
        ({"rope.scaling.type": "yarn", "rope.scaling.yarn_attn_factor": 0.5}, {}, "yarn_attn"),
        ({"rope.scaling.factor": 2.0}, FACTORS, "the tensor rope_freqs.weight"),
        ({"rope.dimension_count": 4}, {}, "partial_rotary_factor"),
        ({"rope.freq_base": "high"}, {}, "llama.rope.freq_base"),
        ({"attention.layer_norm_rms_epsilon": None}, {}, "no llama.attention.layer_norm_rms"),
        ({"pooling_type": 3}, {}, "its task is embedding"),
        ({"attention.causal": False}, {}, "its task is embedding"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard.version"),
        ({"general.sampling.mirostat": 2}, {}, "general.sampling.mirostat"),
        ({"general.sampling.top_p": 1.5}, {}, "its default top_p should be less than or equal"),
        ({"tokenizer.ggml.pre": "future"}, {}, "'future'"),
        ({}, {"output.bias": ones(4)}, "it has the tensor output.bias"),
        ({}, {"blk.0.attn_q.bias": ones(32)}, "it has the tensor blk.0.attn_q.bias"),
        ({}, {"blk.0.attn_output.bias": ones(32)}, "it has no tensor blk.0.attn_q.bias"),
        ({}, {"blk.0.ffn_up.scale": ones(1)}, "it has the tensor blk.0.ffn_up.scale"),
        ({}, {"blk.1.attn_norm.weight": ones(32)}, "it has the tensor blk.1.attn_norm.weight"),
        ({}, {"blk.0.ffn_gate.weight": None}, "it has no tensor blk.0.ffn_gate.weight"),
        ({}, {"blk.0.attn_k.weight": ones(32, 32)}, "blk.0.attn_k.weight has the shape [32, 32]"),
        ({}, {"token_embd.weight": ones(3, 32)}, "4 tokens, and embeddings for only 3"),
        ({}, {"rope_factors_long.weight": ones(4)}, "it has no tensor rope_factors_short.weight"),
        ({}, {"rope_freqs.weight": 0 * ones(4)}, "should be greater than 0"),
        ({}, {"output.weight": np.ones((4, 32), "i1")}, "it has tensors in I8"),
    ],
)
def test_what_berth_would_compute_wrongly_is_unsupported(open_tiny, keys, tensors, reason):
    assert reason in unsupported_reason(open_tiny(keys, tensors))


def test_a_type_that_is_newer_than_the_gguf_package_is_unsupported(open_tiny):
    path = open_tiny().path
    entry = b"token_embd.weight" + struct.pack("<IQQ", 2, 32, 4)
    path.write_bytes(path.read_bytes().replace(entry + b"\0", entry + b"\xf0"))
    checkpoint = open_checkpoint(path)
    assert unsupported_reason(checkpoint) == "it has tensors in type 240, which Berth cannot decode"
    assert [stored.scheme for stored in checkpoint.stored_types] == [GGML_SCHEMES["F32"], None]


def test_the_stored_types_are_summed_with_the_largest_first(open_tiny):
    blocks = {
        "blk.0.ffn_up.weight": (np.zeros((64, 34), np.uint8), Type.Q8_0),
        "blk.0.ffn_gate.weight": (np.zeros((64, 34), np.uint8), Type.Q8_0),
        "unknown.weight": (np.zeros((2, 66), np.uint8), Type.TQ2_0),
    }
    _, exact, widened = open_tiny({}, blocks).stored_types
    assert vars(exact) == {
        **{"name": "Q8_0", "num_weights": 4096, "stored_bytes": 4352},
        **{"scheme": GGML_SCHEMES["Q8_0"], "is_widened": False},
    }
    assert (widened.num_weights, widened.scheme, widened.is_widened) == (512, WIDENED, True)


@pytest.mark.parametrize("rows", [slice(None), slice(3, 4), slice(5, 21), slice(30, 99)])
def test_any_run_of_query_rows_is_read_in_transformers_order(open_tiny, rows):
    original = gguf.quantize(TENSORS["blk.0.attn_q.weight"], Type.Q4_0)
    interleaved = original.reshape(4, 2, 4, -1).swapaxes(1, 2).reshape(original.shape)
    checkpoint = open_tiny({}, {"blk.0.attn_q.weight": (interleaved, Type.Q4_0)})
    tensor = checkpoint.tensor(QUERY, (32, 32))
    np.testing.assert_array_equal(tensor.values(rows), gguf.dequantize(original, Type.Q4_0)[rows])
    np.testing.assert_array_equal(tensor.terms(rows).scales, original[rows, :2].view("f2"))
    assert checkpoint.weight_scheme(QUERY) == GGML_SCHEMES["Q4_0"]
    assert str(checkpoint.path) not in {region.path for region in psutil.Process().memory_maps()}


def test_a_quantized_norm_is_decoded(open_tiny):
    blocks = gguf.quantize(TENSORS["output_norm.weight"], Type.Q8_0)
    checkpoint = open_tiny({}, {"output_norm.weight": (blocks, Type.Q8_0)})
    values = checkpoint.tensor("model.norm.weight", (32,)).values()
    np.testing.assert_array_equal(values, gguf.dequantize(blocks, Type.Q8_0))


def test_a_file_that_is_cut_after_it_was_opened_is_reported(open_tiny):
    checkpoint = open_tiny()
    checkpoint.path.write_bytes(checkpoint.path.read_bytes()[:-64])
    with raises_code("file_damaged", match=r"m\.gguf.*ends before its weights"):
        checkpoint.tensor("model.norm.weight")


def test_a_pickled_checkpoint_is_planned_without_its_files(open_tiny):
    checkpoint = open_tiny({}, FACTORS)
    assert build_model_definition(checkpoint).config.rope_parameters.long_factor == (1, 2, 4, 8)
    pickled = pickle.dumps(checkpoint)
    checkpoint.path.unlink()
    copy = pickle.loads(pickled)
    assert unsupported_reason(copy) is None and copy.weight_scheme(QUERY) == GGML_SCHEMES["F32"]
    assert copy.has_tensor(QUERY) and not copy.has_tensor("lm_head.weight")


def test_a_list_of_end_tokens_adds_to_the_vocabularys(open_tiny):
    checkpoint = open_tiny({"tokenizer.ggml.eos_token_ids": [2, 3]})
    assert checkpoint.generation_defaults.eos_token_id == [3, 2]


def test_suppressed_tokens_are_among_the_generation_defaults(open_tiny):
    checkpoint = open_tiny({"tokenizer.ggml.suppress_tokens": [2, 1]})
    assert checkpoint.generation_defaults.suppress_tokens == [2, 1]


def test_sampling_defaults_are_llama_cpps_unless_the_file_has_its_own(open_tiny):
    def read(**keys):
        keys = {f"general.sampling.{key}": value for key, value in keys.items()}
        found = open_tiny(keys).generation_defaults
        assert found.eos_token_id == [3]
        return found.temperature, found.top_k, found.top_p, found.min_p, found.repetition_penalty

    assert read() == (0.8, 40, 0.95, 0.05, 1)
    assert read(temp=0.6, top_k=-1, top_p=0.9, min_p=0.0, penalty_repeat=1.1) == (
        0.6,
        0,
        0.9,
        0,
        1.1,
    )


def test_gemma_3_may_describe_an_encoder_that_is_in_another_file(open_tiny):
    norms = {f"blk.0.{name}_norm.weight": ones(32) for name in ("post_attention", "post_ffw")}
    norms |= {f"blk.0.attn_{letter}_norm.weight": ones(8) for letter in "qk"}
    keys = {"attention.sliding_window": 16}
    expected = build_model_definition(open_tiny(keys, norms, "gemma3")).config
    keys |= {"mm.tokens_per_image": 256, "vision.block_count": 27, "vision.attention.head_count": 4}
    assert build_model_definition(open_tiny(keys, norms, "gemma3")).config == expected

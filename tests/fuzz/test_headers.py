"""Damaged checkpoint files must be refused cleanly, and valid ones must be read correctly.

A test that allows a refusal proves nothing if every input is refused, so each has a counterpart
whose inputs must all be accepted.
"""

import io
import json
import math

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.checkpoints.gguf_architectures import ARCHITECTURES
from berth.checkpoints.gguf_header import read_header
from berth.checkpoints.gguf_shape import shape_from_gguf
from berth.checkpoints.safetensors_files import SINGLE_FILE, list_tensors, parse_header
from berth.checkpoints.store import open_checkpoint
from berth.errors import InputError
from berth.inference.executors.loader import WeightLoader
from berth.models.layers import LinearSpec
from berth.models.registry import build_model_definition, unsupported_reason
from berth.models.tracing import collect_layer_specs
from tests.fuzz.strategies import json_values, mutated_bytes, numbers
from tests.support import tiny_gguf
from tests.support.shapes import LLAMA_8B, QWEN3_30B, write_config, write_dense_gguf

DTYPE_BYTES = {"F32": 4, "BF16": 2, "U8": 1, "F8_E4M3": 1}


def encode_safetensors(table, data_bytes=8):
    text = json.dumps(table).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data_bytes)


dtypes = st.sampled_from(list(DTYPE_BYTES))
entries = st.fixed_dictionaries(
    {
        "dtype": dtypes | json_values,
        "shape": st.lists(numbers, max_size=3) | json_values,
        "data_offsets": st.tuples(numbers, numbers) | json_values,
    }
)
tables = st.dictionaries(st.sampled_from(["a", "b", "__metadata__"]), entries | json_values)
VALID_FILE = encode_safetensors({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}})
damaged_files = tables.map(encode_safetensors) | mutated_bytes(VALID_FILE)
valid_shapes = st.lists(st.integers(0, 5), max_size=3).map(tuple)


class BoundedStream(io.BytesIO):
    """Fails the test if a reader asks for more than 1 MiB at once."""

    def read(self, size):
        assert 0 <= size <= 2**20
        return super().read(size)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("headers")


@pytest.fixture(scope="module")
def gguf_start(scratch):
    """The bytes of a valid header, and the size of its file."""
    keys = {"tokenizer.ggml.tokens": ["a", "b"]}
    path = write_dense_gguf(scratch / "m.gguf", 0.01, layers=2, **keys)
    with path.open("rb") as file:
        return file.read(gguf.GGUFReader(path).data_offset), path.stat().st_size


@given(
    layers=st.integers(1, 6), template=st.text(min_size=1), tokens=st.lists(st.text(), min_size=1)
)
def test_a_valid_gguf_header_is_accepted(scratch, layers, template, tokens):
    keys = {"tokenizer.chat_template": template, "tokenizer.ggml.tokens": tokens}
    path = write_dense_gguf(scratch / "valid.gguf", 0.01, layers=layers, **keys)
    with path.open("rb") as file:
        header = read_header(BoundedStream(file.read(2**16)), path.stat().st_size)
    assert header.has_data and keys.items() <= header.metadata.items()
    assert len(shape_from_gguf([header]).layers) == layers


@given(data=st.data())
def test_a_damaged_gguf_header_causes_no_crash_and_no_large_read(gguf_start, data):
    header, file_bytes = gguf_start
    assert len(shape_from_gguf([read_header(BoundedStream(header), file_bytes)]).layers) == 2
    damaged = BoundedStream(data.draw(mutated_bytes(header)))
    try:
        shape = shape_from_gguf([read_header(damaged, file_bytes)])
    except ValueError:
        return
    assert 0 < len(shape.layers) <= 4096


GGUF_KEYS = [
    *(key for key in tiny_gguf.KEYS if not key.startswith("tokenizer.")),
    *("attention.key_length", "attention.sliding_window", "attention.sliding_window_pattern"),
    *("attention.rope_pattern", "rope.dimension_count", "rope.freq_base", "rope.scaling.type"),
    *("rope.scaling.factor", "expert_count", "expert_used_count", "pooling_type"),
]
gguf_values = st.sampled_from([None, 0, -1, 1, 3, 64, 2**30, 0.5, math.nan, True, "yarn", [1, 2]])


@given(
    family=st.just("llama") | st.sampled_from(list(ARCHITECTURES)),
    keys=st.dictionaries(st.sampled_from(GGUF_KEYS), gguf_values, max_size=3),
)
def test_any_gguf_keys_give_a_model_a_reason_or_an_input_error(scratch, family, keys):
    # In every family, the file has one attention layer and the family's own name for its last norm.
    own_keys = {"full_attention_interval": 1} if family.startswith(("qwen35", "qwen3next")) else {}
    norm = {"output_norm.weight": None, "token_embd_norm.weight": np.ones(32, np.float32)}
    tensors = norm if family == "lfm2" else {}
    path = tiny_gguf.write_tiny_gguf(scratch / "keys.gguf", own_keys | keys, tensors, family)
    try:
        checkpoint = open_checkpoint(path)
    except InputError as error:
        assert keys and error.code == "file_damaged"
        return
    if unsupported_reason(checkpoint):
        assert keys or family not in ("llama", "smollm3")
        return
    loader = WeightLoader(checkpoint)
    for spec in collect_layer_specs(build_model_definition(checkpoint)):
        if isinstance(spec, LinearSpec):
            weight = loader.read_weight(loader.resolve_tie(spec))
            assert weight.shape == (spec.out_features, spec.in_features)


@given(tensors=st.dictionaries(st.sampled_from("abc"), st.tuples(dtypes, valid_shapes)))
def test_both_readers_accept_a_valid_safetensors_header(scratch, tensors):
    table, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * DTYPE_BYTES[dtype]
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    file = encode_safetensors(table, end)
    (scratch / SINGLE_FILE).write_bytes(file)
    for found in (parse_header(BoundedStream(file), len(file)), list_tensors(scratch)):
        assert {name: (entry.dtype, entry.shape) for name, entry in found.items()} == tensors
        assert sum(entry.size_bytes for entry in found.values()) == end


@given(damaged_files)
def test_a_remote_header_claims_no_more_than_its_file_holds(file):
    try:
        tensors = parse_header(BoundedStream(file), len(file))
    except ValueError:
        return
    for entry in tensors.values():
        assert 0 <= entry.size_bytes <= len(file) and min(entry.shape, default=0) >= 0


@given(file=damaged_files)
def test_a_local_header_claims_no_more_than_its_file_holds(scratch, file):
    (scratch / SINGLE_FILE).write_bytes(file)
    try:
        tensors = list_tensors(scratch)
    except InputError as error:
        assert error.code == "file_damaged"
    else:
        assert sum(entry.size_bytes for entry in tensors.values()) <= len(file)


configs = st.sampled_from([LLAMA_8B, QWEN3_30B])
KEYS = [*QWEN3_30B, "rope_scaling", "sliding_window", "layer_types", "quantization_config"]


@given(config=configs, layers=st.integers(1, 9), kv_heads=st.sampled_from([1, 2, 32]))
def test_a_valid_config_is_accepted(scratch, config, layers, kv_heads):
    changes = {"num_hidden_layers": layers, "num_key_value_heads": kv_heads}
    shape = open_checkpoint(write_config(scratch / "model", config | changes)).shape
    assert [layer.attention.kv_heads for layer in shape.layers] == [kv_heads] * layers


@given(
    config=configs,
    changes=st.dictionaries(st.sampled_from(KEYS), numbers | json_values, max_size=2),
)
def test_any_config_gives_a_shape_or_an_input_error(scratch, config, changes):
    try:
        shape = open_checkpoint(write_config(scratch / "model", config | changes)).shape
    except InputError as error:
        assert changes and error.code == "file_invalid"
    else:
        assert 0 < len(shape.layers) <= 4096

import contextlib
import io
import json

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.checkpoints import safetensors_files
from berth.checkpoints.checkpoint import locate
from berth.checkpoints.gguf_header import read_header
from berth.checkpoints.gguf_shape import shape_from_gguf
from berth.errors import InputError
from tests.fuzz.strategies import json_values, mutated_bytes, numbers
from tests.support.shapes import LLAMA_8B, QWEN3_30B, write_config, write_dense_gguf

entries = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["F32", "BF16", "U8", "F8_E4M3"]) | json_values,
        "shape": st.lists(numbers, max_size=3) | json_values,
        "data_offsets": st.tuples(numbers, numbers) | json_values,
    }
)
tables = st.dictionaries(st.sampled_from(["a", "b", "__metadata__"]), entries | json_values)


def framed(table):
    text = json.dumps(table).encode()
    return len(text).to_bytes(8, "little") + text + bytes(8)


files = tables.map(framed) | mutated_bytes(
    framed({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}})
)


class Modest(io.BytesIO):
    def read(self, size):
        assert 0 <= size <= 2**20
        return super().read(size)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("headers")


@pytest.fixture(scope="module")
def gguf_start(scratch):
    """A header, and the size of its file."""
    path = write_dense_gguf(
        scratch / "m.gguf", 0.01, layers=2, **{"tokenizer.ggml.tokens": ["a", "b"]}
    )
    return path.read_bytes()[: gguf.GGUFReader(path).data_offset], path.stat().st_size


@given(data=st.data())
def test_no_gguf_header_causes_a_crash_or_a_large_read(gguf_start, data):
    header, file_bytes = gguf_start
    changed = Modest(data.draw(mutated_bytes(header)))
    with contextlib.suppress(ValueError):
        assert len(shape_from_gguf([read_header(changed, file_bytes)]).layers) <= 4096


@given(files)
def test_a_remote_header_claims_no_more_than_its_file_holds(file):
    with contextlib.suppress(ValueError):
        for entry in safetensors_files.parse_header(Modest(file), len(file)).values():
            assert 0 <= entry.size_bytes <= len(file) and min(entry.shape, default=0) >= 0


@given(file=files)
def test_nor_does_a_local_one(scratch, file):
    (scratch / safetensors_files.SINGLE_FILE).write_bytes(file)
    with contextlib.suppress(InputError):
        assert sum(e.size_bytes for e in safetensors_files.list_tensors(scratch).values()) <= len(
            file
        )


KEYS = [*QWEN3_30B, "rope_scaling", "sliding_window", "layer_types", "quantization_config"]
changes = st.dictionaries(st.sampled_from(KEYS), numbers | json_values, max_size=2)


@given(config=st.sampled_from([LLAMA_8B, QWEN3_30B]), changes=changes)
def test_any_config_is_a_shape_or_a_refusal(scratch, config, changes):
    folder = write_config(scratch / "model", config | changes)
    with contextlib.suppress(InputError):
        assert 0 < len(locate(str(folder)).shape.layers) <= 4096

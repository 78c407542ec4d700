import contextlib
import json

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from berth.gateway.frontends.kserve.tensors import read_tensor
from berth.protocol import parsing
from berth.protocol.errors import ApiError
from berth.protocol.limits import RequestLimits
from tests.fuzz.strategies import json_values, mutated_bytes, numbers, spliced_text

DTYPES = ["?", "<f2", "<f4", "<f8", "i1", "<i2", "<i4", "<i8", "u1", "<u2", "<u4", "<u8"]
DATATYPES = [*(np_to_triton_dtype(np.dtype(dtype)) for dtype in DTYPES), "BYTES", "BF16"]
shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)


@given(arrays.arrays(st.sampled_from(DTYPES), shapes))
@example(np.uint64([[1, 2**64 - 1]]))
def test_numbers_arrive_as_they_were_sent(array):
    for data in (array.tobytes(), array.tolist(), array.ravel().tolist()):
        tensor = read_tensor("x", np_to_triton_dtype(array.dtype), array.shape, data)
        np.testing.assert_array_equal(tensor.values, array, strict=True)


@given(st.lists(st.text(), min_size=1))
def test_so_do_strings(texts):
    raw = serialize_byte_tensor(np.array([text.encode() for text in texts], object)).item()
    for data in (raw, texts):
        tensor = read_tensor("x", "BYTES", [1, len(texts)], data)
        assert tensor.values.tolist() == [texts] and tensor.raw() == raw


@given(
    st.sampled_from(DATATYPES),
    st.lists(numbers, max_size=5),
    json_values | st.lists(numbers) | mutated_bytes(b"\1\0\0\0a\3\0\0\0abc"),
)
def test_any_tensor_has_its_shape_or_is_refused(datatype, shape, data):
    with contextlib.suppress(ApiError):
        tensor = read_tensor("x", datatype, shape, data)
        assert list(tensor.values.shape) == shape
        assert not isinstance(data, bytes) or datatype == "BOOL" or tensor.raw() == data


def depth_of(value):
    if isinstance(value, dict | list):
        return 1 + max(
            map(depth_of, value.values() if isinstance(value, dict) else value), default=0
        )
    return 0


tricky = st.recursive(
    spliced_text([*'[]{}",:\\'], 5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(spliced_text([*'["\\'], 3), inner),
    max_leaves=30,
)


@given(tricky, st.integers(1, 6), st.integers(1, 20))
def test_depth_is_told_without_parsing(value, most, piece_bytes):
    body = json.dumps(content := {"a": value}).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "_SCAN_BYTES", piece_bytes)
        try:
            assert parsing.parse_json_object(body, RequestLimits(max_json_depth=most)) == content
            assert depth_of(content) <= most
        except ApiError:
            assert depth_of(content) > most

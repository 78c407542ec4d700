"""Properties of the readers of tensors and of JSON bodies, and of the routes that take them."""

import json

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from starlette.testclient import TestClient
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from berth.checkpoints.templates import ChatTemplates
from berth.controller.manager import ManagerStatus, ModelStatus
from berth.engines.builtin.adapter import BuiltinTranslator
from berth.engines.llamacpp.translate import LlamaCppTranslator
from berth.engines.vllm.translate import VllmTranslator
from berth.gateway.frontends.kserve.tensors import read_tensor
from berth.inference.entrypoints.routes import make_engine_requests
from berth.protocol import parsing
from berth.protocol.errors import ApiError
from berth.protocol.limits import RequestLimits
from berth.protocol.requests import ChatRequest, CompletionRequest
from berth.protocol.template_probe import probe_template
from tests.fuzz.api_bodies import BODIES, GBNF_PIECES, SCHEMAS
from tests.fuzz.fake_engine import FIM_TOKENS, FakeEngineClient
from tests.fuzz.strategies import json_values, mutated_bytes, mutated_json, numbers, spliced_text
from tests.support.conversations import render_trusted
from tests.support.replay import Replayer
from tests.support.scripted_gateway import make_gateway, make_model, make_replica
from tests.support.scripted_model import AGENT_TEMPLATE

DTYPES = ["?", "<f2", "<f4", "<f8", "i1", "<i2", "<i4", "<i8", "u1", "<u2", "<u4", "<u8"]
DATATYPES = [*(np_to_triton_dtype(np.dtype(dtype)) for dtype in DTYPES), "BYTES", "BF16"]
TWO_STRINGS = b"\1\0\0\0a\3\0\0\0abc"
shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)


@given(arrays.arrays(st.sampled_from(DTYPES), shapes))
@example(np.uint64([[1, 2**64 - 1]]))
def test_numbers_arrive_as_they_were_sent(array):
    for data in (array.tobytes(), array.tolist(), array.ravel().tolist()):
        tensor = read_tensor("x", np_to_triton_dtype(array.dtype), array.shape, data)
        np.testing.assert_array_equal(tensor.values, array, strict=True)


@given(st.lists(st.text(), min_size=1))
def test_strings_arrive_as_they_were_sent(texts):
    raw = serialize_byte_tensor(np.array([text.encode() for text in texts], object)).item()
    for data in (raw, texts):
        tensor = read_tensor("x", "BYTES", [1, len(texts)], data)
        assert tensor.values.tolist() == [texts] and tensor.to_bytes() == raw


def check_tensor(datatype, shape, data):
    """Return whether the input is accepted, after checking the tensor or the refusal."""
    try:
        tensor = read_tensor("x", datatype, shape, data)
    except ApiError as error:
        assert (error.status, error.param) == (400, "x")
        return False
    assert list(tensor.values.shape) == shape
    # NumPy does not preserve a BOOL byte that is neither 0 nor 1.
    assert not isinstance(data, bytes) or datatype == "BOOL" or tensor.to_bytes() == data
    return True


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "is_accepted"),
    [
        ("BYTES", [2], TWO_STRINGS, True),
        ("BYTES", [2], TWO_STRINGS[:-1], False),
        ("BYTES", [1], TWO_STRINGS, False),
        ("INT32", [1, 3], TWO_STRINGS, True),
        ("INT64", [1], TWO_STRINGS, False),
        ("UINT8", [2, 1], [[0], [255]], True),
        ("UINT8", [1], [256], False),
        ("FP32", [], 1, True),
        ("FP32", [0, 7], [], True),
        ("INT32", [1], [1.5], False),
        ("BF16", [6], TWO_STRINGS, False),
    ],
)
def test_valid_tensors_are_accepted_and_near_misses_refused(datatype, shape, data, is_accepted):
    assert check_tensor(datatype, shape, data) == is_accepted


@given(
    st.sampled_from(DATATYPES),
    st.lists(numbers, max_size=5),
    json_values | st.lists(numbers) | mutated_bytes(TWO_STRINGS),
)
def test_any_tensor_has_its_shape_or_is_refused(datatype, shape, data):
    check_tensor(datatype, shape, data)


@given(st.sampled_from(DTYPES), st.binary(max_size=24), st.integers(0, 3))
@example("<f4", bytes(8), 2)
def test_raw_numbers_are_accepted_exactly_when_their_size_fits_the_shape(dtype, data, count):
    fits = len(data) == count * np.dtype(dtype).itemsize
    assert check_tensor(np_to_triton_dtype(np.dtype(dtype)), [count], data) == fits


def measure_depth(value):
    if isinstance(value, dict | list):
        return 1 + max(
            map(measure_depth, value.values() if isinstance(value, dict) else value), default=0
        )
    return 0


json_with_brackets_in_strings = st.recursive(
    spliced_text([*'[]{}",:\\'], 5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(spliced_text([*'["\\'], 3), inner),
    max_leaves=30,
)


@given(json_with_brackets_in_strings, st.integers(1, 6), st.integers(1, 20))
def test_a_body_is_refused_exactly_when_it_is_too_deep(value, max_depth, piece_bytes):
    body = json.dumps(content := {"a": value}).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "_SCAN_BYTES", piece_bytes)
        try:
            assert (
                parsing.parse_json_object(body, RequestLimits(max_json_depth=max_depth)) == content
            )
            assert measure_depth(content) <= max_depth
        except ApiError as error:
            assert error.code == "limit_exceeded" and measure_depth(content) > max_depth


@pytest.fixture(scope="module", params=[BuiltinTranslator, LlamaCppTranslator, VllmTranslator])
def gateway(request, tmp_path_factory):
    """A gateway with one engine's translator. The built-in engine also processes each prompt."""
    with pytest.MonkeyPatch.context() as patch:
        engine = Replayer(tmp_path_factory.mktemp("model"), patch, words=FIM_TOKENS)

        def process_prompts(route, body):
            if request.param is BuiltinTranslator and route.endswith("/completions"):
                kind = ChatRequest if route == ChatRequest.route else CompletionRequest
                list(make_engine_requests(parsing.validate_request(kind, body), engine.processor))

        template = probe_template(AGENT_TEMPLATE, AGENT_TEMPLATE, render_trusted)
        models = []
        for name, task in (("m", "text"), ("e", "embedding")):
            replica = make_replica()
            replica.client = FakeEngineClient(process_prompts)
            models.append(model := make_model(replica, name=name, task=task))
            model.config.checkpoint.chat_templates = ChatTemplates(AGENT_TEMPLATE)
            model.translator = request.param(template, context=model.plan.context)
        gateway = make_gateway(*models)
        statuses = dict.fromkeys("me", ModelStatus())
        gateway.router.manager.status = lambda: ManagerStatus(statuses, {}, [])
        with TestClient(gateway.app, "http://localhost") as client:
            yield client


def test_only_an_engines_own_limits_refuse_the_bodies_to_mutate(gateway):
    for path, bodies in BODIES.items():
        for body in bodies:
            response = gateway.post(path, json=body)
            assert response.is_success or "which runs this model" in response.text, response.text


@given(
    st.one_of(
        st.tuples(st.just(path), mutated_json(bodies, list(BODIES.values())))
        for path, bodies in BODIES.items()
    )
)
def test_any_request_is_answered_or_refused(gateway, request_):
    path, body = request_
    response = gateway.post(path, content=json.dumps(body))
    assert response.status_code in (200, 400, 404), response.text
    assert "server_error" not in response.text and "api_error" not in response.text


@given(
    mutated_json(SCHEMAS, SCHEMAS).map(lambda schema: {"json_schema": schema})
    | spliced_text(GBNF_PIECES).map(lambda rule: {"grammar": f"root ::= {rule}"})
    | spliced_text([*"a()[]{}|*+?^$./-,\n", "\\d", "\\", "(?"]).map(lambda r: {"guided_regex": r})
)
def test_any_constraint_is_answered_or_refused(gateway, constraint):
    response = gateway.post("/v1/completions", content=json.dumps({"prompt": "a", **constraint}))
    assert response.status_code in (200, 400), response.text

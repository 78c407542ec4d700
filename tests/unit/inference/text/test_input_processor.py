"""From a request's fields and a checkpoint's defaults to the parameters that the engine runs."""

import json

import pytest

from berth.checkpoints.template_sandbox import TemplateSandbox
from berth.inference.core.capacity import Capacity
from berth.inference.entrypoints.routes import make_engine_requests
from berth.inference.executor_interface import KVCacheSpec
from berth.inference.text.input_processor import InputProcessor
from berth.protocol.errors import ApiError
from berth.protocol.parsing import parse_request
from berth.protocol.requests import ChatRequest, CompletionRequest
from tests.support.checkpoints import SHAPE, write_byte_tokenizer
from tests.support.engines import make_config

CHAT = [{"role": "user", "content": "abc"}]


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    """A function from generation defaults and request fields to `SamplingParams`."""
    monkeypatch.setattr(TemplateSandbox, "_run", lambda *_: "ten tokens")  # No process starts.
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **SHAPE}))
    write_byte_tokenizer(tmp_path)

    def resolve(defaults=None, capacity=None, **fields):
        (tmp_path / "generation_config.json").write_text(json.dumps(defaults or {}))
        config = make_config(tmp_path, max_model_len=200, kv_cache_tokens=320)
        request_class = ChatRequest if "messages" in fields else CompletionRequest
        body = fields if "messages" in fields else {"prompt": [1] * 40, **fields}
        request = parse_request(request_class, json.dumps(body).encode())
        processor = InputProcessor(config, 259)
        processor.capacity = capacity or processor.capacity
        return next(make_engine_requests(request, processor))[1].params

    return resolve


@pytest.mark.parametrize(
    ("default_width", "fields", "width", "temperature"),
    [
        (1, {}, None, 0.6),
        (1, {"temperature": 0}, None, 0),
        (1, {"num_beams": 1}, 1, 0),
        (1, {"num_beams": 1, "temperature": 0.5, "n": 2}, None, 0.5),
        (1, {"beam_width": 3, "temperature": 0.5}, 3, 0),
        (1, {"beam_size": 3.0, "num_beams": 3}, 3, 0),
        (1, {"use_beam_search": True, "n": 4}, 4, 0),
        (1, {"use_beam_search": True, "n": 2, "best_of": 5}, 5, 0),
        (4, {}, 4, 0),
        (4, {"temperature": 0}, 4, 0),
        (4, {"temperature": 0.5}, None, 0.5),
        (4, {"num_beams": 2, "temperature": 0.5}, 2, 0),
    ],
)
def test_a_temperature_overrides_only_a_default_beam_width(
    resolve, default_width, fields, width, temperature
):
    params = resolve({"num_beams": default_width, "temperature": 0.6}, **fields)
    assert (params.num_beams, params.temperature) == (width, temperature)


def test_request_fields_override_the_checkpoints_defaults(resolve):
    defaults = {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05, "early_stopping": True}
    params = resolve(defaults, top_k=-1, top_p=None, early_stopping=False)
    assert (params.top_k, params.top_p) == (0, 0.8)
    assert (params.repetition_penalty, params.early_stopping) == (1.05, False)


def test_suppressed_tokens_are_banned_whatever_the_request_asks(resolve):
    params = resolve({"suppress_tokens": [7, 8, -1, 259]}, logit_bias={"7": 100, "9": 2})
    assert params.logit_bias == {7: -1e4, 8: -1e4, 9: 2}
    assert not resolve({"suppress_tokens": None}).logit_bias


def test_do_sample_false_is_greedy_unless_the_request_has_a_temperature(resolve):
    defaults = {"do_sample": False, "temperature": 0.6}
    assert resolve(defaults).temperature == 0
    assert resolve(defaults, temperature=0.5).temperature == 0.5


@pytest.mark.parametrize(
    ("fields", "max_tokens"),
    [
        ({}, 16),
        ({"min_tokens": 30}, 30),
        ({"num_beams": 16}, 9),
        ({"max_tokens": 10**30}, 160),
        ({"max_tokens": 5, "max_completion_tokens": 7}, 7),
        ({"max_tokens": 57, "num_beams": 4}, 57),
        ({"max_tokens": 9999, "num_beams": 4}, 57),
        ({"messages": CHAT}, 190),
    ],
)
def test_max_tokens_fits_the_context_and_the_cache(resolve, fields, max_tokens):
    assert resolve(**fields).max_tokens == max_tokens


@pytest.mark.parametrize("field", ["num_beams", "beam_size", "n"])
def test_an_exact_max_tokens_that_the_cache_cannot_hold_is_refused(resolve, field):
    with pytest.raises(ApiError, match="57") as caught:
        resolve(max_tokens=58, **{field: 4})
    assert caught.value.param == field


def test_more_choices_than_the_default_beam_width_are_refused(resolve):
    with pytest.raises(ApiError) as caught:
        resolve({"num_beams": 2}, n=3)
    assert caught.value.param == "n"


@pytest.mark.parametrize(
    ("fields", "stop_token_ids"),
    [
        ({"stop_token_ids": [3]}, {3, 258}),
        ({"stop": ["<s>", "a"]}, {256, 258}),
        ({"ignore_eos": True, "stop_token_ids": [3]}, {3}),
        ({"messages": CHAT}, {257, 258}),
    ],
)
def test_stop_tokens_combine_the_requests_and_the_models(resolve, fields, stop_token_ids):
    assert resolve({"eos_token_id": 258}, **fields).stop_token_ids == stop_token_ids


def test_eos_tokens_outside_the_vocabulary_are_ignored(resolve):
    assert resolve({"eos_token_id": [-1, 258, 259]}).stop_token_ids == {258}


@pytest.mark.parametrize(
    ("prompt", "code"),
    [([-1], None), ("a" * 300, "context_length_exceeded"), ("a" * 9999, "context_length_exceeded")],
)
def test_an_invalid_prompt_is_found_before_the_valid_ones_are_tokenized(resolve, prompt, code):
    with pytest.raises(ApiError) as caught:
        resolve(prompt=["fine", "fine", prompt])
    assert (caught.value.param, caught.value.code) == ("prompt", code)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"num_state_slots": 5}, "room for 5. Request at most 5, or serve with a higher --concur"),
        ({"max_num_seqs": 4}, "room for 4. Request at most 4, or serve with a higher --concur"),
        ({}, "sliding-window cache of 192 tokens. .* at most 9 new tokens, .* higher --concur"),
    ],
)
def test_a_search_that_cannot_run_alone_is_refused_with_the_fix(resolve, sizes, message):
    capacity = Capacity({KVCacheSpec(): 20, KVCacheSpec(32): 12}, 32, **sizes)
    assert resolve(capacity=capacity, num_beams=2, max_tokens=100).max_tokens == 100
    with pytest.raises(ApiError, match=message) as raised:
        resolve(capacity=capacity, num_beams=6, max_tokens=40)
    assert raised.value.status == 400

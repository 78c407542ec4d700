import json

import pytest

from berth.inference.text.input_processor import InputProcessor
from berth.protocol.errors import ApiError
from berth.protocol.parsing import parse_request
from berth.protocol.requests import ChatRequest, CompletionRequest
from tests.support.checkpoints import edit_json


@pytest.fixture
def options(folder):
    def resolve(defaults=None, **fields):
        edit_json(folder / "generation_config.json", **defaults or {})
        kind = ChatRequest if "messages" in fields else CompletionRequest
        body = fields if "messages" in fields else {"prompt": [1] * 40, **fields}
        intake = InputProcessor(folder, vocabulary=259, context=200, cache_blocks=20)
        return next(intake.jobs(parse_request(kind, json.dumps(body).encode())))[1].options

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
def test_search_or_sampling(options, default_width, fields, width, temperature):
    resolved = options({"num_beams": default_width, "temperature": 0.6}, **fields)
    assert (resolved.num_beams, resolved.temperature) == (width, temperature)


def test_the_request_wins_over_the_models_defaults(options):
    defaults = {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05, "early_stopping": True}
    resolved = options(defaults, top_k=-1, top_p=None, early_stopping=False)
    assert (resolved.top_k, resolved.top_p) == (0, 0.8)
    assert (resolved.repetition_penalty, resolved.early_stopping) == (1.05, False)


@pytest.mark.parametrize(
    ("fields", "max_tokens"),
    [
        ({}, 16),
        ({"min_tokens": 30}, 30),
        ({"max_tokens": 10**30}, 160),
        ({"max_tokens": 5, "max_completion_tokens": 7}, 7),
        ({"max_tokens": 57, "num_beams": 4}, 57),
        ({"max_tokens": 9999, "num_beams": 4}, 57),
        ({"messages": [{"role": "user", "content": "abc"}]}, 190),
    ],
)
def test_token_limits(options, fields, max_tokens):
    assert options(**fields).max_tokens == max_tokens


def test_a_limit_that_the_cache_cannot_promise_is_refused(options):
    with pytest.raises(ApiError, match="lower max_tokens to 57") as caught:
        options(max_tokens=58, beam_size=4)
    assert caught.value.param == "beam_size"


def test_what_ends_an_answer(options):
    assert options({"eos_token_id": 258}, stop_token_ids=[3]).stop_tokens == {3, 258}
    assert options(stop=["<s>", "a"]).stop_tokens == {256, 258}
    assert options(ignore_eos=True, stop_token_ids=[3]).stop_tokens == {3}
    assert options(messages=[{"role": "user", "content": ""}]).stop_tokens == {257, 258}


def test_an_end_token_that_does_not_exist_ends_nothing(options):
    assert options({"eos_token_id": [-1, 258, 259]}).stop_tokens == {258}


def test_a_model_that_asks_not_to_sample(options):
    assert options({"do_sample": False, "temperature": 0.6}).temperature == 0
    assert options(temperature=0.5).temperature == 0.5


@pytest.mark.parametrize("bad", [[-1], "a" * 300])
def test_a_bad_prompt_is_found_before_the_good_ones_are_tokenised(options, bad):
    with pytest.raises(ApiError, match="prompt"):
        options(prompt=["fine", "fine", bad])

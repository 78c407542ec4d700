"""Invalid requests to a real server get an error that names the field."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import fetch

HELLO = [{"role": "user", "content": "Hello"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}

COMMON_CASES = [
    ("max_tokens", {"max_tokens": "10"}),
    ("max_tokens", {"max_tokens": True}),
    ("max_tokens", {"max_tokens": -3}),
    ("max_tokens", {"max_tokens": 1.5}),
    ("min_tokens", {"min_tokens": 9, "max_tokens": 8}),
    ("temperature", {"temperature": math.nan}),
    ("temperature", {"temperature": 10**400}),
    ("top_p", {"top_p": math.inf}),
    ("length_penalty", {"length_penalty": math.nan}),
    ("repetition_penalty", {"repetition_penalty": 0}),
    ("seed", {"seed": 2**64}),
    ("stream", {"stream": "yes"}),
    ("stream_options.include_usage", {"stream_options": {"include_usage": 1}}),
    ("stop", {"stop": ["a" * 1025]}),
    ("stop", {"stop": 5}),
    ("num_beams", {"num_beams": 0}),
    ("num_beams", {"num_beams": 10_000}),
    ("num_beams", {"num_beams": 10_000, "stream": True}),
    ("beam_width", {"beam_width": -1}),
    ("beam_size", {"num_beams": 2, "beam_size": 3}),
    ("temperature", {"temperature": 2.5}),
    ("repeat_penalty", {"repeat_penalty": "high"}),
    ("guided_regex", {"guided_regex": 5}),
    ("bad_words", {"bad_words": ["the"]}),
    ("n", {"num_beams": 2, "n": 3}),
    ("n", {"num_beams": 1, "n": 2}),
    ("n", {"use_beam_search": True, "n": 65}),
    ("n", {"n": 0}),
    ("best_of", {"best_of": 3}),
    ("early_stopping", {"early_stopping": 1}),
    ("logit_bias", {"logit_bias": {"49152": 1}}),
    ("logit_bias", {"logit_bias": {"-1": 1}}),
    ("logit_bias", {"logit_bias": {"5": math.nan}}),
    ("stop_token_ids", {"stop_token_ids": [10**30]}),
    ("num_beams", {"num_beams": 64, "max_tokens": 400}),  # could never fit the cache
    ("n", {"n": 64, "max_tokens": 400, "stream": True}),
    ("model", {"model": "gpt-4"}),
    ("model", {"model": 4}),
]
COMPLETION_CASES = [
    *(("prompt", {"prompt": bad}) for bad in (None, "", [], [[]], 5, [1.5], [True], ["a", 1])),
    *(("prompt", {"prompt": bad}) for bad in ([49152], [-1], [[1], [2**70]], [1] * 512)),
    *(("prompt", {"prompt": "word " * count}) for count in (600, 2_000_000)),
    ("logprobs", {"logprobs": 21}),
    ("echo", {"echo": True, "suffix": "end"}),
    ("suffix", {"suffix": "end"}),
]
CHAT_CASES = [
    *(("messages", {"messages": bad}) for bad in (None, [], "Hello", HELLO * 200)),
    ("messages[0]", {"messages": ["Hello"]}),
    ("messages[0]", {"messages": [{"role": "user"}]}),
    ("messages[1].role", {"messages": [*HELLO, {"role": "robot", "content": ""}]}),
    *(
        ("messages[0].content", {"messages": [{"role": "user", "content": bad}]})
        for bad in (5, [IMAGE], ["text"], [{"type": "text"}])
    ),
    ("top_logprobs", {"top_logprobs": 2}),
    ("tools", {"tools": [{"type": "function"}]}),
    ("response_format", {"response_format": {"type": "json_schema"}}),
]
CASES = [
    *(("completions", p, {"prompt": "Hello", **f}) for p, f in COMMON_CASES + COMPLETION_CASES),
    *(("chat/completions", p, {"messages": HELLO, **f}) for p, f in COMMON_CASES + CHAT_CASES),
]


def check_refusal(server, route, param, body):
    status, answer = fetch(f"{server.url}/v1/{route}", body)
    error = answer["error"]
    assert status == (404 if error["code"] == "model_not_found" else 400)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    is_too_long = error["code"] == "context_length_exceeded"
    start = "This model's maximum context length is 512" if is_too_long else param or "The body"
    assert error["message"].startswith(start) and len(error["message"]) < 300


@pytest.mark.parametrize(("route", "param", "body"), CASES, ids=[f"{c[0]}-{c[1]}" for c in CASES])
def test_an_invalid_field_is_named_in_param(server, route, param, body):
    check_refusal(server, route, param, body)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 10**5],
    ids=range(7),
)
def test_a_malformed_body_is_refused_with_no_param(server, body):
    check_refusal(server, "completions", None, body)


def test_a_wrong_path_method_or_size_gets_openais_error_shape(server):
    for path, body, expected in [
        ("/v1/nothing", None, 404),
        ("/v1/completions", None, 405),
        ("/v1/completions", b" " * (32 * 2**20 + 1), 413),
    ]:
        status, answer = fetch(server.url + path, body)
        assert (status, answer["error"]["type"]) == (expected, "invalid_request_error")


def test_invalid_requests_do_not_affect_a_running_one(server):
    def ask():
        body = {"prompt": "The tide", "num_beams": 4, "max_tokens": 100, "ignore_eos": True}
        return fetch(f"{server.url}/v1/completions", body)[1]["choices"]

    undisturbed = ask()
    with ThreadPoolExecutor(1) as pool:
        concurrent = pool.submit(ask)
        for case in CASES:
            check_refusal(server, *case)
        assert concurrent.result() == undisturbed

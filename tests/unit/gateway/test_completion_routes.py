"""llama-server's, vLLM's and Mistral's own routes, in front of a scripted engine."""

import asyncio
import contextlib
import json

import pytest
from starlette.testclient import TestClient

from berth.checkpoints.templates import ChatTemplates
from berth.gateway.frontends.writer import KEEP_ALIVE_SECONDS, ResponseWriter, write_reply
from berth.protocol.errors import ApiError, ContextLengthError, FieldError
from berth.protocol.reply import Reply
from berth.protocol.sampling_fields import UNLIMITED_TOKENS
from berth.protocol.sse import parse_events
from tests.support.scripted_gateway import (
    json_reply,
    make_gateway,
    make_model,
    make_replica,
    stream_reply,
)
from tests.support.virtual_time import run_in_virtual_time

USAGE = {"prompt_tokens": 5, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 3}}


def chunk(text, index=0, **fields):
    return {"choices": [{"index": index, "text": text, **fields}]}


def post(path, body, *replies, **model):
    """Return the response, the bodies that the engine got, and the gateway."""
    replica = make_replica(*replies)
    gateway = make_gateway(make_model(replica, **model))
    return TestClient(gateway.app).post(path, json=body), replica.client.bodies, gateway


def read_events(response):
    return [
        data if data == b"[DONE]" else json.loads(data) for data in parse_events(response.content)
    ]


def test_a_completion_streams_text_and_then_a_result_that_stops():
    end = chunk("", finish_reason="stop", stop_reason="\n")
    reply = stream_reply(chunk("a"), chunk("b"), end, {"usage": USAGE})
    response, (sent,), _ = post("/completion", {"prompt": "x", "stream": True}, reply)
    *deltas, last = read_events(response)
    assert [(event["content"], event["stop"]) for event in deltas] == [("a", False), ("b", False)]
    assert (last["content"], last["stop"], last["stop_type"]) == ("", True, "word")
    assert (last["tokens_evaluated"], last["tokens_predicted"]) == (5, 2)
    assert (last["timings"]["prompt_n"], last["stopping_word"]) == (2, "\n")
    assert sent["max_tokens"] == UNLIMITED_TOKENS


def test_several_prompts_get_a_list_of_results():
    choices = [chunk(text, i, finish_reason="length")["choices"][0] for i, text in enumerate("ab")]
    body = {"prompt": ["x", "y"], "n_predict": 1}
    response, (sent,), _ = post("/completion", body, json_reply({"choices": choices}))
    assert [(r["content"], r["stop_type"]) for r in response.json()] == [
        ("a", "limit"),
        ("b", "limit"),
    ]
    assert sent["max_tokens"] == 1


def test_a_completion_returns_its_probabilities_and_tokens():
    logprobs = {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"a": -1, "b": -0.5}]}
    reply = json_reply(chunk("a", logprobs=logprobs, token_ids=[7], finish_reason="stop"))
    body = {"prompt": "x", "n_probs": 1, "return_tokens": True}
    result = post("/completion", body, reply)[0].json()
    (token,) = result["completion_probabilities"]
    assert (result["tokens"], token["logprob"]) == ([7], -1)
    assert [other["token"] for other in token["top_logprobs"]] == ["b"]


def test_a_token_that_is_part_of_a_character_has_its_own_bytes():
    logprobs = {"tokens": [r"bytes:\xe6\x97"], "token_logprobs": [-1], "top_logprobs": [{}]}
    reply = json_reply(chunk("", logprobs=logprobs, finish_reason="length"))
    result = post("/completion", {"prompt": "x", "n_probs": 1}, reply)[0].json()
    assert result["completion_probabilities"][0]["bytes"] == [0xE6, 0x97]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/completion"])
def test_an_engines_error_names_a_field_as_the_client_spelled_it(path):
    body = {"messages": [{"role": "user", "content": "x"}]} if "chat" in path else {"prompt": "x"}
    refusal = Reply(FieldError("structured_outputs", "is not valid.").to_json(), 400)
    error = post(path, body | {"guided_regex": "("}, refusal)[0].json()["error"]
    assert (error["param"], error["message"]) == ("guided_regex", "guided_regex: is not valid.")


def test_infill_sends_both_sides_and_returns_the_fields_asked_for():
    body = {"input_prefix": "def ", "prompt": "f", "input_suffix": ""}
    body |= {"input_extra": [{"text": "x", "filename": "a.py", "time": 1}]}
    body |= {"response_fields": ["content", "timings/cache_n", "absent"]}
    reply = json_reply(chunk("()", finish_reason="stop") | {"usage": USAGE})
    response, (sent,), _ = post("/infill", body, reply)
    assert response.json() == {"content": "()", "timings/cache_n": 3}
    assert (sent["prompt"], sent["suffix"], sent["fill_in_middle"]) == (["def f"], "", True)
    assert sent["input_extra"] == [{"text": "x", "filename": "a.py"}]
    assert response.headers["berth-ignored"] == "input_extra[].time"


def test_errors_use_llama_servers_names_and_wording():
    response, *_ = post("/completion", {"prompt": "x", "n_probs": 21})
    assert response.json()["error"]["param"] == "n_probs"
    too_long = Reply(ContextLengthError("prompt", 600, 512).to_json(), 400)
    error = post("/completion", {"prompt": "x"}, too_long)[0].json()["error"]
    assert (error["type"], error["n_prompt_tokens"]) == ("exceed_context_size_error", 600)
    assert "exceeds the available context size" in error["message"]


def test_props_has_a_text_models_context_and_template():
    model = make_model(name="chat")
    model.config.checkpoint.chat_templates = ChatTemplates("a template")
    client = TestClient(make_gateway(make_model(task="embedding"), model).app)
    props = client.get("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == 512
    assert (props["model_alias"], props["chat_template"]) == ("chat", "a template")
    assert client.get("/props?model=absent").status_code == 404


def test_fim_replies_as_a_chat_completion():
    body = {"prompt": "a", "suffix": "c"}
    reply = stream_reply(chunk("b"), chunk("", finish_reason="stop"), {"usage": USAGE})
    text, last, done = read_events(post("/v1/fim/completions", body | {"stream": True}, reply)[0])
    assert (text["choices"][0]["delta"]["content"], done) == ("b", b"[DONE]")
    assert (last["choices"][0]["finish_reason"], last["usage"]["total_tokens"]) == ("stop", 7)
    whole = post("/v1/fim/completions", body, json_reply(chunk("b", finish_reason="stop")))[0]
    assert whole.json()["choices"][0]["message"] == {"role": "assistant", "content": "b"}


def test_a_stream_that_fails_ends_with_an_error_and_counts_as_one():
    reply = stream_reply(chunk("a"), ApiError("The engine stopped.", status=502))
    response, _, gateway = post("/completion", {"prompt": "x", "stream": True}, reply)
    assert [next(iter(event)) for event in read_events(response)] == ["index", "error"]
    assert gateway.router.metrics.get_totals("m")["errors"] == 1


@pytest.mark.parametrize(
    ("body", "adds_special_tokens"),
    [
        ({"prompt": "a"}, True),
        ({"prompt": "a", "add_special_tokens": False}, False),
        ({"content": "a"}, False),
        ({"content": "a", "add_special": True}, True),
    ],
)
def test_each_servers_field_keeps_its_default_for_special_tokens(body, adds_special_tokens):
    response, (sent,), _ = post("/tokenize", body, json_reply({"tokens": [1, 2]}))
    assert (sent["prompt"], sent["add_special_tokens"]) == ("a", adds_special_tokens)
    assert (response.json()["count"], response.json()["max_model_len"]) == (2, 512)


def test_a_speech_model_has_no_tokenization_routes():
    response, *_ = post("/tokenize", {"model": "m", "prompt": "a"}, task="speech")
    assert response.json()["error"]["code"] == "unsupported_task"


class PingingWriter(ResponseWriter):
    def add(self, event):
        return b"text"

    def keep_alive(self):
        return b"ping"

    def finish(self):
        return b"end"

    fail = build_body = None


def test_a_silent_stream_is_kept_alive_without_losing_an_event():
    async def slow_engine():
        await asyncio.sleep(2.5 * KEEP_ALIVE_SECONDS)
        yield b"data: " + json.dumps(chunk("a")).encode() + b"\n\n"

    async def main():
        context = contextlib.nullcontext(Reply(slow_engine()))
        async with write_reply(context, PingingWriter(), {}) as reply:
            return [data async for data in reply.body]

    assert run_in_virtual_time(main()) == [b"ping", b"ping", b"text", b"end"]

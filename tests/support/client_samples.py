"""Sends the requests of real apps, from the reference data, and checks each reply by its route."""

import json

import httpx
import jsonschema

from berth.protocol.sse import parse_events

NOT_SERVED = {"openwebui-image", "openwebui-rerank", "lmeval-tokenizer-info"}
NEEDS_SMOLLM = {"lmeval-generate", "lmeval-loglikelihood", "aider-prefill"}
NEEDS_EMBEDDER = {"openwebui-embed-long-chunk"}


def read_samples(reference_data):
    paths = sorted((reference_data / "clients").glob("*.json"))
    return {path.stem: json.loads(path.read_text()) for path in paths}


def check_sample(server, sample, model, **fields):
    """Send a sample to `model`, check the form of the reply, and return the reply."""
    body = sample["body"] and sample["body"] | {"model": model} | fields
    headers = {"Authorization": f"Bearer {server.key}"}
    url = server.url + sample["route"]
    response = httpx.request(sample["method"], url, json=body, headers=headers, timeout=300)
    assert response.status_code == 200, response.text
    if "event-stream" in response.headers["content-type"]:
        reply = [e if e == b"[DONE]" else json.loads(e) for e in parse_events(response.content)]
    elif "ndjson" in response.headers["content-type"]:
        reply = list(map(json.loads, response.content.splitlines()))
    else:
        reply = response.json()
    assert isinstance(reply, list) == bool(body and body.get("stream"))
    _CHECKS[sample["route"].partition("?")[0]](body, reply)
    return reply


def _check_openai(body, reply):
    if body.get("stream"):
        *chunks, done = reply
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        key = "text" if "prompt" in body and "suffix" not in body else "delta"
        assert done == b"[DONE]" and all(key in choice for choice in choices)
        assert [choice["finish_reason"] for choice in choices][-1] in (
            "stop",
            "length",
            "tool_calls",
        )
        assert not body.get("stream_options") or chunks[-1]["usage"]["prompt_tokens"] > 0
        return
    prompts = body.get("prompt", [None])
    assert [choice["index"] for choice in reply["choices"]] == list(range(len(prompts)))
    if schema := body.get("response_format", {}).get("json_schema", {}).get("schema"):
        jsonschema.validate(json.loads(reply["choices"][0]["message"]["content"]), schema)
    if body.get("echo"):
        logprobs = reply["choices"][0]["logprobs"]
        for values in (logprobs["token_logprobs"], logprobs["top_logprobs"]):
            assert len(values) == len(prompts[0]) + 1 and values[0] is None and all(values[1:])


def _check_responses(body, events):
    types = [event["type"].removeprefix("response.") for event in events if event != b"[DONE]"]
    assert (types[0], types[-1]) == ("created", "completed")
    assert {"output_item.added", "output_item.done"} <= set(types)
    assert events[len(types) - 1]["response"]["usage"]["input_tokens"] > 0


def _check_messages(body, events):
    first, *blocks, delta, last = (event for event in events if event["type"] != "ping")
    assert (first["type"], last["type"]) == ("message_start", "message_stop")
    assert blocks and all(event["type"].startswith("content_block_") for event in blocks)
    assert delta["delta"]["stop_reason"] and delta["usage"]["output_tokens"] > 0


def _check_ollama_chat(body, lines):
    assert [line["done"] for line in lines] == [False] * (len(lines) - 1) + [True]
    assert any(line["message"]["content"] or line["message"].get("tool_calls") for line in lines)


def _check_native_completion(body, events):
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    assert "".join(event["content"] for event in events)


def _require(condition):
    def check(body, reply):
        assert condition(body, reply), reply

    return check


_CHECKS = {
    **dict.fromkeys(
        ("/v1/chat/completions", "/v1/completions", "/v1/fim/completions"), _check_openai
    ),
    "/v1/responses": _check_responses,
    "/v1/messages": _check_messages,
    "/api/chat": _check_ollama_chat,
    "/completion": _check_native_completion,
    "/v1/messages/count_tokens": _require(lambda _, reply: reply["input_tokens"] > 0),
    "/v1/embeddings": _require(lambda body, reply: len(reply["data"]) == len(body["input"])),
    "/v1/models": _require(lambda _, reply: reply["data"][0]["id"]),
    "/api/tags": _require(lambda _, reply: reply["models"][0].keys() >= {"name", "model"}),
}

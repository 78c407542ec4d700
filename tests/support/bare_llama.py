"""A llama-server with no Berth in front, and what to compare in the replies of the two."""

import base64
import contextlib
import json
import subprocess

import httpx
import numpy as np
import psutil

from berth.protocol.sse import parse_events
from tests.support.llamacpp import real_server
from tests.support.servers import wait_until


@contextlib.contextmanager
def run_bare_server(model, *flags):
    """Run llama-server on a free loopback port, and yield a client for it."""
    command = [real_server(), "-m", model, "--host", "127.0.0.1", "--port", 0, "--device", "none"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, (*command, "-t", 1, *flags))], **quiet) as process:
        try:
            sockets = psutil.Process(process.pid).net_connections
            (port,) = wait_until(lambda: {c.laddr.port for c in sockets() if c.status == "LISTEN"})
            with open_client(f"http://127.0.0.1:{port}") as client:
                wait_until(lambda: process.poll() is not None or client.get("/health").is_success)
                assert process.poll() is None, f"llama-server could not load {model}."
                yield client
        finally:
            process.kill()


def open_client(url, key="unused"):
    """No connection is reused, as llama-server closes one after a stream without saying so."""
    headers = {"Authorization": f"Bearer {key}", "Connection": "close"}
    return httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)


def ask(client, route, body):
    """Return the reply's content, without its ids, times and chunking, or else `error`."""
    response = client.post(route, json=body)
    if not response.is_success:
        return {"error": response.text}
    if "event-stream" in response.headers["content-type"]:
        events = [json.loads(e) for e in parse_events(response.content) if e != b"[DONE]"]
    else:
        events = content if isinstance(content := response.json(), list) else [content]
    if errors := [event["error"] for event in events if event.get("error")]:
        return {"error": errors}
    answer = _Answer()
    for event in events:
        _READERS[route.partition("?")[0].removeprefix("/v1")](event, answer)
    for key in [key for key in answer if "arguments" in key]:
        with contextlib.suppress(ValueError):
            answer[key] = json.loads(answer[key])
    return dict(answer)


class _Answer(dict):
    def append(self, key, more):
        if more:
            self[key] = self[key] + more if key in self else more

    def copy_from(self, source, *keys, suffix=""):
        self.update({key + suffix: source[key] for key in keys if (source or {}).get(key)})


def _read_openai(chunk, answer):
    answer.copy_from(chunk.get("usage"), "prompt_tokens", "completion_tokens")
    for choice in chunk["choices"]:
        index, message = choice["index"], choice.get("message") or choice.get("delta") or {}
        answer.append(f"text {index}", choice.get("text") or message.get("content"))
        answer.append(f"reasoning {index}", message.get("reasoning_content"))
        answer.copy_from(choice, "finish_reason", suffix=f" {index}")
        for position, call in enumerate(message.get("tool_calls") or ()):
            for key in ("name", "arguments"):
                name = f"{key} {index}.{call.get('index', position)}"
                answer.append(name, call["function"].get(key))
        logprobs = choice.get("logprobs") or {}
        scores = logprobs.get("token_logprobs") or [
            t["logprob"] for t in logprobs.get("content", ())
        ]
        answer.append(f"logprobs {index}", [round(score, 2) for score in scores])


def _read_native(result, answer):
    index = result.get("index", 0)
    answer.append(f"text {index}", result.get("content"))
    for token in result.get("completion_probabilities") or ():
        answer.append(f"alternatives {index}", [len(token.get("top_logprobs", ()))])
    if result.get("stop"):
        keys = ("stop_type", "stopping_word", "tokens", "tokens_evaluated", "tokens_predicted")
        answer.copy_from(result, *keys, suffix=f" {index}")


def _read_responses(event, answer):
    if event.get("type", "response.completed") not in ("response.completed", "response.incomplete"):
        return
    response = event.get("response", event)
    answer.copy_from(response["usage"], "input_tokens", "output_tokens")
    for item in response["output"]:
        answer.append(item["type"], "".join(part["text"] for part in item.get("content") or ()))
        answer.copy_from(item, "name", "arguments")


def _read_messages(event, answer):
    for source in (event.get("message"), event, event.get("delta")):
        answer.copy_from(source, "stop_reason", "stop_sequence")
        if usage := (source or {}).get("usage"):
            answer.copy_from(usage, "output_tokens")
            if "input_tokens" in usage:
                answer["input"] = usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
    for block in event.get("content") or [event.get("content_block") or event.get("delta") or {}]:
        for key in ("text", "thinking", "name"):
            answer.append(key, block.get(key))
        arguments = block.get("input") and json.dumps(block["input"])
        answer.append("arguments", arguments or block.get("partial_json"))


def _read_embeddings(response, answer):
    answer.copy_from(response["usage"], "prompt_tokens")
    answer["vectors"] = [
        np.frombuffer(base64.b64decode(vector), np.float32) if isinstance(vector, str) else vector
        for vector in (item["embedding"] for item in response["data"])
    ]


def _read_keys(*keys):
    return lambda response, answer: answer.copy_from(response, *keys)


_READERS = {
    "/chat/completions": _read_openai,
    "/completions": _read_openai,
    "/completion": _read_native,
    "/infill": _read_native,
    "/responses": _read_responses,
    "/messages": _read_messages,
    "/embeddings": _read_embeddings,
    "/messages/count_tokens": _read_keys("input_tokens"),
    "/tokenize": _read_keys("tokens"),
    "/detokenize": _read_keys("content"),
    "/apply-template": _read_keys("prompt"),
}

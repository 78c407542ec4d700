"""Ollama's API in front of scripted replicas: what reaches the engine, and what comes back."""

import base64
import json
import math

import pytest
from starlette.testclient import TestClient

from berth.checkpoints.templates import ChatTemplates
from berth.config.settings import ServerConfig
from berth.controller.engine_client import EngineUnavailable
from berth.controller.manager import ManagerStatus, ModelStatus
from berth.gateway.frontends.ollama.schemas import OllamaRunRequest
from berth.protocol.errors import ContextLengthError
from berth.protocol.reply import Reply
from tests.support.scripted_gateway import (
    chat_chunk,
    json_reply,
    make_gateway,
    make_model,
    make_replica,
    stream_reply,
)

USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}
HI = [{"role": "user", "content": "Hi"}]
ON_DEMAND = ModelStatus(idle_timeout_seconds=300, can_expire=True)
STAYS, PINNED = ModelStatus(can_expire=True), ModelStatus()  # Every model on Ray is as if pinned.
REMOTE = "192.0.2.1"  # only put in the ASGI scope


def answer(*chunks):
    chunks = chunks or (chat_chunk(content="Hel"), chat_chunk("stop", content="lo"))
    return stream_reply(*chunks, USAGE)


def completion():
    return answer({"choices": [{"text": "Hello", "finish_reason": "length"}]})


def tokens(*ids):
    return json_reply({"tokens": ids})


def call_chunk(index, arguments, name=None):
    function = {"name": name, "arguments": arguments}
    return chat_chunk(
        tool_calls=[{"index": index, "id": name and f"id{index}", "function": function}]
    )


class Server:
    """A gateway with one model, whose one replica runs one request at a time."""

    def __init__(self, *replies, task="text", status=STAYS, config=None, address="127.0.0.1"):
        replica = make_replica(*replies, max_num_seqs=1)
        self.model = make_model(replica, task=task)
        self.model.config.checkpoint.chat_templates = ChatTemplates("a template")
        self.gateway = make_gateway(self.model, config=config)
        self.timeouts, self._engine = [], replica.client
        self.manager = self.gateway.router.manager
        self.manager.status = lambda: ManagerStatus({"m": status}, {}, [])
        self.manager.set_idle_timeout = lambda name, seconds: self.timeouts.append(seconds)
        self.client = TestClient(self.gateway.app, "http://localhost", client=(address, 1))

    @property
    def bodies(self):
        return self._engine.bodies

    def post(self, route, **body):
        return self.client.post(f"/api/{route}", json={"model": "m:latest", **body})

    def chat(self, **body):
        return self.post("chat", **{"messages": HI, "stream": False} | body)


def read_lines(response):
    assert response.headers["content-type"].startswith("application/x-ndjson")
    return [json.loads(line) for line in response.text.splitlines()]


def list_ignored(response):
    return set(filter(None, response.headers.get("Berth-Ignored", "").split(", ")))


def test_a_chat_streams_by_default_and_ends_with_counts_and_durations():
    chunks = chat_chunk(reasoning_content="Hm"), chat_chunk("length", content="Hi")
    *parts, last = read_lines(Server(answer(*chunks)).post("chat", messages=HI))
    assert [(part["message"], part["done"]) for part in parts] == [
        ({"role": "assistant", "content": "", "thinking": "Hm"}, False),
        ({"role": "assistant", "content": "Hi"}, False),
    ]
    assert (last["model"], last["done"], last["done_reason"]) == ("m:latest", True, "length")
    assert (last["prompt_eval_count"], last["eval_count"]) == (7, 2)
    phases = [last[f"{phase}_duration"] for phase in ("load", "prompt_eval", "eval")]
    assert min(phases) > 0 and sum(phases) <= last["total_duration"]


def test_an_engines_own_timings_are_used():
    timed = USAGE | {"timings": {"prompt_ms": 250, "predicted_ms": 500}}
    body = Server(stream_reply(chat_chunk("stop", content="Hi"), timed)).chat().json()
    assert (body["prompt_eval_duration"], body["eval_duration"]) == (250_000_000, 500_000_000)


def test_tool_calls_come_whole_with_objects_as_arguments():
    chunks = call_chunk(0, '{"a"', "f"), call_chunk(0, ": 1}"), call_chunk(1, "", "g")
    calls, last = read_lines(Server(answer(*chunks, chat_chunk("tool_calls"))).chat(stream=True))
    assert calls["message"]["tool_calls"] == [
        {"id": "id0", "function": {"index": 0, "name": "f", "arguments": {"a": 1}}},
        {"id": "id1", "function": {"index": 1, "name": "g", "arguments": {}}},
    ]
    assert last["done_reason"] == "stop" and "tool_calls" not in last["message"]


def test_a_call_that_is_cut_short_is_left_out_and_a_malformed_one_is_an_error():
    server = Server(*(answer(call_chunk(0, '{"a', "f"), chat_chunk(r)) for r in ("length", "stop")))
    body = server.chat().json()
    assert body["done_reason"] == "length" and "tool_calls" not in body["message"]
    assert server.chat().json()["error"].startswith("error parsing tool call")


def test_results_without_ids_are_matched_by_name_and_then_by_order():
    calls = [{"function": {"name": name, "arguments": {"x": "é"}}} for name in "fgf"]
    results = [{"role": "tool", "tool_name": "g"}, {"role": "TOOL"}, {"role": "tool"}]
    server = Server(answer())
    server.chat(
        messages=[*HI, {"role": "assistant", "thinking": "Hm", "tool_calls": calls}, *results]
    )
    _, assistant, *sent = server.bodies[0]["messages"]
    f, g, second_f = (call["id"] for call in assistant["tool_calls"])
    assert [(m["tool_call_id"], m["name"]) for m in sent] == [(g, "g"), (f, "f"), (second_f, "f")]
    assert len({f, g, second_f}) == 3 and assistant["reasoning_content"] == "Hm"
    assert json.loads(assistant["tool_calls"][0]["function"]["arguments"]) == {"x": "é"}


def test_tools_as_the_go_and_python_clients_write_them_become_valid_schemas():
    properties = {"a": {"type": "integer, string", "enum": None}}
    schemas = {"f": {"type": "", "properties": None}, "g": {"properties": properties}}
    server = Server(answer())
    server.chat(tools=[{"function": {"name": n, "parameters": p}} for n, p in schemas.items()])
    f, g = (tool["function"] for tool in server.bodies[0]["tools"])
    assert not f.get("parameters", {}).get("properties")
    assert g["parameters"]["properties"] == {"a": {"type": ["integer", "string"]}}


@pytest.mark.parametrize(("content", "num_messages"), [("Well,", 2), ("", 1)])
def test_a_final_assistant_message_is_continued_unless_it_is_empty(content, num_messages):
    server = Server(answer())
    server.chat(messages=[*HI, {"role": "assistant", "content": content}])
    assert len(server.bodies[0]["messages"]) == num_messages
    assert server.bodies[0].get("continue_final_message", False) == bool(content)


def test_an_image_becomes_a_data_url_of_its_own_type():
    image, server = base64.b64encode(b"\x89PNG and so on").decode(), Server(answer())
    server.chat(messages=[HI[0] | {"images": [image]}])
    assert server.bodies[0]["messages"][0]["content"] == [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}},
        {"type": "text", "text": "Hi"},
    ]


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"options": {"num_predict": 9.0, "stop": ["x"]}}, {"max_tokens": 9, "stop": ["x"]}),
        ({"options": {"num_predict": -2}}, {"max_tokens": 2**30}),
        (
            {"options": {"repeat_penalty": 1.1, "seed": -7}},
            {"repetition_penalty": 1.1, "seed": None},
        ),
        ({"options": {"num_beams": 3, "num_ctx": 512.0, "top_k": None}}, {"num_beams": 3}),
        ({"num_beams": 3, "length_penalty": 2}, {"num_beams": 3, "length_penalty": 2}),
        ({"format": "json"}, {"response_format": {"type": "json_object"}}),
        ({"format": "", "truncate": False}, {"response_format": None}),
        ({"logprobs": True, "top_logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
    ],
)
def test_settings_reach_the_engine(given, sent):
    server = Server(answer())
    response = server.chat(**given)
    assert {key: server.bodies[0].get(key) for key in sent} == sent and not list_ignored(response)


def test_settings_with_no_effect_are_named_as_the_client_spelled_them():
    options = {"num_ctx": 8192, "num_gpu": 1, "n": 2, "messages": [], "num_beams": 2}
    body = {"options": options, "num_beams": 3, "truncate": True, "novel": 1}
    body["messages"] = [HI[0] | {"mood": "calm"}]
    server = Server(answer())
    expected = {f"options.{key}" for key in options} | {"truncate", "novel", "messages[].mood"}
    assert list_ignored(server.chat(**body)) == expected
    assert server.bodies[0]["num_beams"] == 3 and "n" not in server.bodies[0]
    assert Server(config=ServerConfig(strict_requests=True)).chat(**body).status_code == 400


@pytest.mark.parametrize(
    ("route", "body", "start"),
    [
        ("chat", {"model": ""}, "model is required"),
        ("chat", {"options": {"num_predict": "many"}}, "options.num_predict: "),
        ("chat", {"options": {"temperature": 50}}, "options.temperature: "),
        ("chat", {"format": "yaml"}, "format: "),
        ("chat", {"format": {"$ref": "other.json"}}, "format"),
        ("chat", {"think": 1}, "think: "),
        ("chat", {"keep_alive": "soon"}, "keep_alive: "),
        ("chat", {"keep_alive": True}, "keep_alive: "),
        ("chat", {"tools": [{"type": "function"}]}, "tools[0]"),
        ("chat", {"messages": [HI[0] | {"images": ["cat.png"]}]}, "messages[0].images[0]: "),
        ("generate", {"raw": True, "system": "x"}, "raw mode does not support"),
        ("generate", {"raw": True, "images": ["AAAA"]}, "images: "),
        ("generate", {"template": "{{ if .System }}x{{ end }}"}, "template: "),
        ("generate", {"template": "{{ .Prompt }}" * 9}, "template: "),
        ("generate", {"context": [1], "options": {"top_p": "high"}}, "options.top_p: "),
        ("embed", {"input": [1]}, "input[0]: "),
        ("create", {}, "Berth cannot create models"),
    ],
)
def test_a_bad_request_gets_a_400_before_its_model_is_loaded(route, body, start):
    server = Server()
    prompts = {"chat": {"messages": HI}, "generate": {"prompt": "Hi"}}
    response = server.post(route, **prompts.get(route, {}) | body)
    assert response.status_code == 400 and response.json()["error"].startswith(start)
    assert not server.manager.calls


def test_errors_have_ollamas_shape_and_words():
    server = Server(Reply(ContextLengthError("messages", 600, 512).to_json(), 400))
    missing = server.chat(model="other")
    assert (missing.status_code, missing.json()) == (404, {"error": "model 'other' not found"})
    overflow = server.chat(stream=True)
    assert overflow.status_code == 400
    assert overflow.json()["error"].startswith("the input length exceeds the context length")
    assert isinstance(server.post("novel").json()["error"], str)
    assert isinstance(server.post("v1/novel").json()["error"], dict)  # Lemonade's prefix


def test_a_replica_that_stops_midway_ends_a_stream_and_has_a_whole_response_tried_again():
    broken = [stream_reply(chat_chunk(content="Oh"), EngineUnavailable()) for _ in range(4)]
    assert set(read_lines(Server(broken[0]).chat(stream=True))[-1]) == {"error"}
    assert Server(broken[1], answer()).chat().json()["message"]["content"] == "Hello"
    assert Server(*broken[2:]).chat().status_code == 502


def test_generate_returns_its_conversations_tokens_and_counts_as_one_request():
    server = Server(answer(), tokens(1, 2))
    *parts, last = read_lines(server.post("generate", prompt="Hi", system="Be kind."))
    assert [part["response"] for part in parts] == ["Hel", "lo"] and last["context"] == [1, 2]
    contents = [message["content"] for message in server.bodies[1]["chat"]["messages"]]
    assert contents == ["Be kind.", "Hi", "Hello"]
    assert server.gateway.router.metrics.get_totals("m")["requests"] == 1


def test_generate_continues_the_tokens_of_its_context():
    server = Server(tokens(3), completion(), tokens(3, 4))
    body = server.post("generate", prompt="Hi", context=[1, 2], stream=False).json()
    assert server.bodies[1]["prompt"] == [[1, 2, 3]] and body["context"] == [1, 2, 3, 4]
    answered = server.bodies[2]["chat"]
    assert [message["content"] for message in answered["messages"]] == ["Hi", "Hello"]
    assert answered["escape_special_tokens"]


@pytest.mark.parametrize(("given", "suffix"), [({"raw": True}, None), ({"suffix": "!"}, "!")])
def test_a_raw_prompt_or_one_with_a_suffix_is_a_completion_with_no_default_limit(given, suffix):
    server = Server(completion())
    assert server.post("generate", prompt="Hi", stream=False, **given).json()["response"] == "Hello"
    (sent,) = server.bodies
    assert (sent["prompt"], sent.get("suffix"), sent["max_tokens"]) == (["Hi"], suffix, 2**30)


def test_a_template_of_plain_variables_is_filled_in():
    server = Server(tokens(1), completion(), tokens(2))
    template = "{{.System}} \n{{- .Prompt -}} A:{{ .Response }} end"
    server.post("generate", prompt="{{ .System }}", system="S", template=template)
    assert server.bodies[0]["prompt"] == "S{{ .System }}A:"


def test_a_model_with_no_chat_template_continues_the_prompt():
    server = Server(tokens(1), completion(), tokens(2))
    server.model.config.checkpoint.chat_templates = ChatTemplates()
    response = server.post("generate", prompt="Hi", system="S")
    assert server.bodies[0]["prompt"] == "Hi" and list_ignored(response) == {"system"}


@pytest.mark.parametrize(
    ("given", "max_tokens"),
    [({}, -1), ({"truncate": False}, None), ({"options": {"num_ctx": 64}}, 64)],
)
def test_embed_truncates_by_default_and_normalizes_after_cutting_dimensions(given, max_tokens):
    data = [{"index": 1, "embedding": [0, 2, 9]}, {"index": 0, "embedding": [3, 4, 9]}]
    server = Server(json_reply({"data": data, "usage": {"prompt_tokens": 5}}), task="embedding")
    body = server.post("embed", input=["a", "b"], dimensions=2, **given).json()
    assert (body["embeddings"], body["prompt_eval_count"]) == ([[0.6, 0.8], [0, 1]], 5)
    assert server.bodies[0].get("truncate_prompt_tokens") == max_tokens


def test_the_older_embeddings_route_gives_one_vector_as_it_is():
    overflow = Reply(ContextLengthError("prompt", 600, 512).to_json(), 400)
    vector = json_reply({"data": [{"index": 0, "embedding": [3, 4]}]})
    server = Server(vector, overflow, task="embedding")
    assert [server.post("embeddings", prompt=text).json() for text in ("a", "b", "")] == [
        {"embedding": [3, 4]},
        {"error": "the input length exceeds the context length"},
        {"embedding": []},
    ]


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *[(0, 0), ("0", 0), ("-0s", 0), (1.5, 1.5), ("90", 90), ("300.0s", 300), ("250ms", 0.25)],
        *[("1h30m", 5400), ("+.5m", 30), (-1, math.inf), ("-1s", math.inf), (10**400, math.inf)],
    ],
)
def test_keep_alive_is_seconds_or_a_go_duration(value, seconds):
    assert OllamaRunRequest(keep_alive=value).keep_alive == seconds


@pytest.mark.parametrize(
    ("setting", "has_effect"),
    [
        ({"status": ON_DEMAND}, True),
        ({"status": ON_DEMAND, "address": REMOTE}, False),
        ({"status": ON_DEMAND, "config": ServerConfig(admin_key="admin")}, False),
        ({"status": STAYS}, False),
        ({"status": PINNED}, False),
    ],
)
def test_keep_alive_needs_an_idle_timeout_and_the_right_to_unload(setting, has_effect):
    server = Server(answer(), **setting)
    responses = server.chat(keep_alive=0), server.chat(keep_alive="-1s", messages=[])
    assert server.timeouts == ([0, math.inf] if has_effect else [])
    assert all(list_ignored(r) == (set() if has_effect else {"keep_alive"}) for r in responses)
    assert [response.json()["done_reason"] for response in responses] == ["stop", "load"]


@pytest.mark.parametrize(
    ("setting", "outcome"),
    [({}, "unload"), ({"status": PINNED}, "load"), ({"address": REMOTE}, 403)],
)
def test_no_prompt_and_no_keep_alive_unloads_a_model_that_is_not_pinned(setting, outcome):
    server = Server(**setting)
    response = server.post("generate", keep_alive=0)
    assert response.json().get("done_reason", response.status_code) == outcome
    assert server.timeouts == ([0] if outcome == "unload" else [])


@pytest.mark.parametrize(
    ("headers", "is_page"),
    [
        ({"Accept": "text/html,application/xml;q=0.9,*/*;q=0.8"}, True),
        ({"Accept": "*/*"}, True),
        ({"Accept": "*/*", "User-Agent": "ollama-js/0.6.3"}, False),
        ({"Accept": "application/json, text/plain, */*"}, False),
    ],
)
def test_the_root_is_the_page_unless_the_client_looks_like_ollamas(headers, is_page):
    client = Server().client
    text = client.get("/", headers=headers).text
    assert "Ollama is running" in text and (text != "Ollama is running") == is_page
    assert client.head("/", headers=headers).status_code == 200


def test_openais_model_card_is_found_by_a_tagged_name():
    client = Server().client
    assert client.get("/v1/models/m:latest").json()["id"] == "m"
    assert client.get("/v1/models/m:other").status_code == 404


def test_a_pull_names_the_fields_that_it_ignores():
    response = Server().post("pull", insecure=True, username="")
    assert (response.status_code, response.headers["berth-ignored"]) == (200, "insecure")

"""Berth answers every request that the llama-server behind it answers, and in the same way."""

import pytest

from tests.support.bare_llama import ask, open_client, run_bare_server
from tests.support.client_samples import read_samples
from tests.support.llama_requests import REQUESTS, SAMPLERS, WANDERING

# The parts of an answer that are not compared.
DIFFERENCES = {
    # Berth counts only the tokens of a whole request.
    ("/completion", "two prompts"): "tokens_",
    ("/completion", "two choices"): "tokens_",
    ("/infill", "two choices"): "tokens_",
    # llama-server says `end_turn`, where Anthropic's API says `stop_sequence`.
    ("/v1/messages", "stop sequence"): "stop_reason",
    ("/v1/messages", "streamed stop sequence"): "stop_reason",
}
# The requests that builds after 9222 refuse, and that Berth answers there too.
REFUSED_BY_LATER_BUILDS = {
    ("/v1/chat/completions", "penalty of zero"),
    ("/v1/chat/completions", "web page"),
    ("/v1/chat/completions", "a sampler of the wrong type"),
    ("/v1/completions", "repeat_penalty"),
    ("/v1/completions", "dry"),
}


@pytest.fixture(scope="module")
def bare(agent_server):
    words = [word for process in agent_server.descendants() for word in process.cmdline()]
    model = next(word for word in words if word.endswith(".gguf"))
    with run_bare_server(model, "-c", 4096, "--reasoning-format", "deepseek") as client:
        yield client


@pytest.fixture(scope="module")
def berth(agent_server):
    with open_client(agent_server.url, agent_server.key) as client:
        yield client


def ask_both(bare, berth, route, body):
    body = body | {"model": "llamacpp"}
    return ask(bare, route, body), ask(berth, route, body)


@pytest.mark.parametrize(
    ("route", "name"), [(route, name) for route in REQUESTS for name in REQUESTS[route]]
)
def test_an_answer_equals_llama_servers(bare, berth, route, name):
    body = REQUESTS[route][name]
    if {"grammar", "json_schema", "response_format"} & body.keys():
        body = body | {"temperature": 0}  # The script does not say what to write under a grammar.
    expected, answer = ask_both(bare, berth, route, body)
    if "error" in expected and (route, name) in REFUSED_BY_LATER_BUILDS:
        assert "error" not in answer
        return
    assert "error" not in expected
    if prefix := DIFFERENCES.get((route, name)):
        expected, answer = (
            {key: value for key, value in each.items() if not key.startswith(prefix)}
            for each in (expected, answer)
        )
    assert answer == expected


def test_each_sampler_in_the_comparison_changes_the_text(bare):
    plain = ask(bare, "/v1/completions", WANDERING)
    answers = {name: ask(bare, "/v1/completions", WANDERING | SAMPLERS[name]) for name in SAMPLERS}
    assert [name for name, answer in answers.items() if answer == plain] == []


@pytest.mark.reference_data
def test_each_apps_request_gets_llama_servers_answer(bare, berth, reference_data):
    failures = {}
    for name, sample in read_samples(reference_data).items():
        if sample["body"] and not sample["route"].startswith(("/api/", "/v1/fim", "/v1/rerank")):
            body = sample["body"] | {"temperature": 0}
            expected, answer = ask_both(bare, berth, sample["route"], body)
            if "error" not in expected and answer != expected:
                failures[name] = (expected, answer)
    assert not failures

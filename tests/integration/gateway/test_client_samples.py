"""Requests in the form that popular apps send, and the routes that editor plug-ins use."""

import pytest

from tests.support import client_samples
from tests.support.client_samples import check_sample, read_samples
from tests.support.scripted_model import CODE
from tests.support.servers import bearer, fetch

HELLO = [{"role": "user", "content": "Hello"}]


def post(server, path, **body):
    status, reply = fetch(server.url + path, body, bearer(server.key))
    assert status == 200, reply
    return reply


@pytest.mark.reference_data
def test_each_apps_request_is_answered(agent_server, agent_model, reference_data, subtests):
    others = client_samples.NOT_SERVED | client_samples.NEEDS_SMOLLM | client_samples.NEEDS_EMBEDDER
    for name, sample in read_samples(reference_data).items():
        if name not in others:
            # Under a schema the script does not apply, so the model would think without end.
            unscripted = {"max_completion_tokens": 2000, "enable_thinking": False}
            fields = unscripted if name == "pydanticai-union" else {}
            with subtests.test(name):
                check_sample(agent_server, sample, agent_model, **fields)


@pytest.mark.reference_data
def test_requests_that_need_a_real_model_are_answered(server, reference_data):
    samples = read_samples(reference_data)
    for name in ("lmeval-generate", "lmeval-loglikelihood", "pydanticai-union"):
        check_sample(server, samples[name], "smol")
    reply = check_sample(server, samples["aider-prefill"], "smol", continue_final_message=True)
    assert reply["choices"][0]["message"]["content"].startswith(" five")


def test_every_route_fills_in_the_middle(agent_server, agent_model):
    sides = {"model": agent_model, "prompt": "def add(a, b):\n", "suffix": "\nadd(1, 2)"}
    native = {"model": agent_model, "input_prefix": sides["prompt"], "input_suffix": ""}
    texts = [
        post(agent_server, "/v1/completions", **sides)["choices"][0]["text"],
        post(agent_server, "/v1/fim/completions", **sides)["choices"][0]["message"]["content"],
        post(agent_server, "/infill", **native)["content"],
    ]
    assert texts == ["".join(CODE)] * 3


def test_tokens_round_trip_in_both_servers_fields(agent_server, agent_model):
    text = "<|im_start|>Grüße"
    ids = post(agent_server, "/tokenize", model=agent_model, prompt=text)["tokens"]
    pieces = post(agent_server, "/tokenize", model=agent_model, content=text, with_pieces=True)
    assert [token["id"] for token in pieces["tokens"]] == ids
    assert [token["piece"] for token in pieces["tokens"][:4]] == ["<|im_start|>", "G", "r", [0xC3]]
    reply = post(agent_server, "/detokenize", model=agent_model, tokens=ids)
    assert reply == {"prompt": text, "content": text}


def test_a_conversation_has_the_tokens_that_generation_counts(agent_server, agent_model):
    chat = {"model": agent_model, "messages": HELLO}
    usage = post(agent_server, "/v1/chat/completions", **chat)["usage"]
    assert post(agent_server, "/tokenize", **chat)["count"] == usage["prompt_tokens"]
    prompt = post(agent_server, "/apply-template", **chat)["prompt"]
    assert prompt == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


def test_a_long_prompt_gets_openais_wording(agent_server, agent_model):
    body = {"model": agent_model, "messages": [{"role": "user", "content": "a" * 5000}]}
    for stream in (False, True):
        url = f"{agent_server.url}/v1/chat/completions"
        status, reply = fetch(url, body | {"stream": stream}, bearer(agent_server.key))
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
        assert reply["error"]["message"].startswith("This model's maximum context length is 4096")


def test_a_seed_of_minus_one_gives_different_texts(server):
    body = {"prompt": "Words:", "max_tokens": 12, "ignore_eos": True, "temperature": 2, "seed": -1}
    first, second = (post(server, "/v1/completions", **body)["choices"] for _ in range(2))
    assert first != second

"""Real vLLM on the CPU. `make test-vllm` runs these, and `make test` does not."""

import os
import shutil
import socket

import openai
import pytest

from tests.support.servers import run_berth, run_server
from tests.support.tools import CHATML_WITH_TOOLS, check_agent_requests

PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def options():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "use `make test-vllm`"
    return ["--engine", "vllm", "--engine-path", os.environ["BERTH_TEST_VLLM"], "--name", "m"]


@pytest.fixture(scope="module")
def vllm(smollm, options):
    more = ["--precision", "float32", "--context", 128, "--stall-seconds", 10]
    more += ["--engine-args", "--enforce-eager"]
    with run_server(smollm, *options, *more, wait=False) as server:
        server.wait_until_ready(600)
        yield server
        assert server.replicas()[0]["restarts"] == 0, server.log


@pytest.fixture(scope="module")
def builtin(smollm):
    with run_server(smollm, "--name", "m", "--precision", "float32") as server:
        yield server


def complete(server, prompt=PROMPT, stream=False, **fields):
    return server.client.completions.create(
        model="m", prompt=prompt, stream=stream, extra_body=fields
    )


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"num_beams": 1}, {"num_beams": 3, "n": 2}])
def test_vllm_answers_as_the_builtin_engine_does(vllm, builtin, fields):
    actual, expected = (complete(s, max_tokens=6, **fields).choices for s in (vllm, builtin))
    assert [choice.text for choice in actual] == [choice.text for choice in expected]


def test_a_chat_streams_with_and_without_beams(vllm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    for fields in ({"temperature": 0}, {"num_beams": 2}):
        chunks = vllm.client.chat.completions.create(
            model="m", messages=messages, max_tokens=8, stream=True, extra_body=fields
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_a_beam_width_may_exceed_vllms_default_logprobs_limit(vllm):
    assert len(complete(vllm, max_tokens=2, num_beams=12).choices) == 1


def test_max_tokens_is_lowered_to_fit_the_context(vllm):
    for prompt in ([504] * 120, [[504] * 120, [504] * 100]):
        answer = complete(vllm, prompt, max_tokens=10000, ignore_eos=True, return_token_ids=True)
        assert (answer.choices[0].finish_reason, len(answer.choices[0].token_ids)) == ("length", 8)
    with pytest.raises(openai.BadRequestError):
        complete(vllm, [504] * 200)


def test_stop_with_beams_is_refused(vllm):
    with pytest.raises(openai.BadRequestError, match="stop"):
        complete(vllm, num_beams=2, stop=".")


def test_the_plan_refuses_a_flag_that_vllm_has_removed(smollm, options):
    result = run_berth(
        "plan", smollm, *options, "--engine-args", "--disable-log-requests -O0 --seed 1"
    )
    assert result.returncode == 2 and "--disable-log-requests" in result.stderr
    assert result.stderr.count(", from --engine-args") == 1


@pytest.mark.parametrize("template", [None, CHATML_WITH_TOOLS], ids=["plain", "with tools"])
def test_tool_calls_and_schemas_work_with_any_template(smollm, options, tmp_path, template):
    folder = shutil.copytree(smollm, tmp_path / "model")
    if template:
        (folder / "chat_template.jinja").write_text(template)
    more = ["--precision", "float32", "--context", 1024, "--engine-args", "--enforce-eager"]
    with run_server(folder, *options, *more, wait=False) as server:
        server.wait_until_ready(600)
        check_agent_requests(server.client, "m")


def test_embeddings_match_the_builtin_engines(minilm, options):
    answers = []
    for engine in ([*options, "--engine-args", "--enforce-eager"], ["--name", "m"]):
        with run_server(minilm, *engine, "--precision", "float32", wait=False) as server:
            server.wait_until_ready(600)
            answers.append(server.client.embeddings.create(model="m", input="A cat").data[0])
    assert answers[0].embedding == pytest.approx(answers[1].embedding, abs=1e-3)

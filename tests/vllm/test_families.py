"""Scripted models of real families on real vLLM, alone and through Berth.

Each test starts one vLLM. BERTH_TEST_TEMPLATES names llama.cpp's folder `models/templates`, which
adds the families that the reference data lacks.
"""

import contextlib
import os
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from berth.utils.units import GIB
from tests.support.bare_llama import ask, open_client
from tests.support.families import FAMILIES, MORE_FAMILIES
from tests.support.family_model import SCENES, THOUGHT, TOOLS, WEATHER, write_family_model
from tests.support.servers import wait_until

pytestmark = pytest.mark.reference_data

CONTEXT = 8192
STRICT_TOOLS = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
NAMED = {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
PLAYED = (
    "greeting",
    "thought",
    "json",
    "thought-json",
    "call",
    "thought-call",
    "parallel",
    "result",
)
CASES = {name: (SCENES[name], {}) for name in PLAYED}
CASES["named"] = (
    replace(SCENES["greeting"], content="", calls=(WEATHER,), fields={"tools": TOOLS}),
    NAMED,
)
CASES["strict"] = (SCENES["call"], {"tools": STRICT_TOOLS})
# The parsers that a user of vLLM alone would give: one for tools, and one for reasoning.
BARE_PARSERS = {
    "qwen3.5": ("qwen3_coder", "qwen3"),
    "glm": ("glm47", "glm45"),
    "gemma4": ("gemma4", "gemma4"),
    "ministral": ("mistral", "mistral"),
    "kimi-k2": ("kimi_k2", None),
}
# vLLM alone returns text for these when a tool is named. Berth therefore forces the call itself.
IGNORES_NAMED_TOOL = {"gemma4", "ministral"}
THROUGH_BERTH = [
    *BARE_PARSERS,
    "qwen3",
    "qwen3-thinking",
    "llama3",
    "gpt-oss",
    "deepseek-v3.1",
    "r1-distill",
]
THROUGH_BERTH += ["granite", "minimax-m2", "lfm2.5"]


@pytest.fixture
def family(name):
    """vLLM's grammars allow no white space after a thought, and a script cannot adapt to that."""
    family = (FAMILIES | MORE_FAMILIES)[name]
    return replace(family, thought=family.thought and family.thought.rstrip())


@pytest.fixture
def model(name, family, reference_data, tmp_path):
    more = os.environ.get("BERTH_TEST_TEMPLATES")
    if name not in FAMILIES and not more:
        pytest.skip("BERTH_TEST_TEMPLATES is not set")
    templates = reference_data / "templates" if name in FAMILIES else Path(more)
    return write_family_model(tmp_path / "model", family, templates, context=CONTEXT)


@contextlib.contextmanager
def run_bare_vllm(model, tool_parser, reasoning_parser):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [os.environ["BERTH_TEST_VLLM"], "serve", model, "--served-model-name", "m"]
    command += ["--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--enforce-eager"]
    command += ["--kv-cache-memory-bytes", GIB // 4]
    command += ["--enable-auto-tool-choice", "--tool-call-parser", tool_parser]
    command += ["--reasoning-parser", reasoning_parser] if reasoning_parser else []
    env = os.environ | {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}

    def is_ready():
        assert process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return client.get("/health").is_success

    with (
        subprocess.Popen([*map(str, command)], env=env) as process,
        open_client(f"http://127.0.0.1:{port}") as client,
    ):
        try:
            wait_until(is_ready, 600)
            yield client
        finally:
            process.terminate()


def chat(client, family, scene, **fields):
    """Return the content, the reasoning and the calls, without white space around the texts."""
    answer = ask(
        client, "/v1/chat/completions", scene.build_request(family) | fields | {"model": "m"}
    )
    assert "error" not in answer
    indexes = [key.split()[1] for key in answer if key.startswith("name ")]
    calls = tuple((answer[f"name {i}"], answer.get(f"arguments {i}")) for i in indexes)
    return answer.get("text 0", "").strip(), answer.get("reasoning 0", "").strip(), calls


def list_cases(family, *, is_split=True):
    """A script that thinks cannot be played where the JSON must start at once."""
    is_prompted = family.always_thinks or family.switch
    has_plain_tags = "</think>" in (family.thought or "")
    thinks_before_json = is_prompted or (has_plain_tags and is_split)
    return [
        (f"{label}{', streamed' * stream}", scene, fields | {"stream": stream})
        for label, (scene, fields) in CASES.items()
        for stream in (False, True)
        if scene.suits(family) and (label != "thought-json" or thinks_before_json)
    ]


@pytest.mark.parametrize("name", BARE_PARSERS)
def test_vllm_alone_finds_the_same_answers_and_calls(name, family, model, subtests):
    with run_bare_vllm(model, *BARE_PARSERS[name]) as client:
        for label, scene, fields in list_cases(family):
            with subtests.test(label):
                content, _, calls = chat(client, family, scene, **fields)
                if name in IGNORES_NAMED_TOOL and "tool_choice" in fields:
                    assert content and not calls
                else:
                    assert (content, calls) == (scene.content, scene.calls)


def remove_newlines(text):
    """Some of vLLM's reasoning parsers drop those around a tag."""
    return text.replace("\n", "")


def check_separated(client, family, subtests, **more):
    for label, scene, fields in list_cases(family):
        with subtests.test(f"{label}, separated"):
            expected = (scene.content, scene.get_reasoning(family), scene.calls)
            assert chat(client, family, scene, **fields, **more) == expected


@pytest.mark.parametrize("name", THROUGH_BERTH)
def test_each_family_is_parsed_with_no_options(family, model, run_vllm, subtests):
    has_plain_tags = "</think>" in (family.thought or "")
    options = ("--context", CONTEXT, "--threads", 1)
    with run_vllm(model, *options) as server, open_client(server.url) as client:
        check_separated(client, family, subtests, split_reasoning=True)
        for label, scene, fields in list_cases(family, is_split=False):
            content, reasoning = scene.content, scene.get_reasoning(family)
            is_forced = "response_format" in scene.fields or "tool_choice" in fields
            if has_plain_tags and reasoning and not is_forced:
                content, reasoning = family.thought.format(THOUGHT) + content, ""
            with subtests.test(label):
                actual, *rest = chat(client, family, scene, **fields)
                assert rest == [reasoning, scene.calls]
                assert remove_newlines(actual) == remove_newlines(content)


@pytest.mark.parametrize("name", ["qwen3.5", "deepseek-v3.1"])
def test_split_reasoning_gives_vllm_the_familys_parser(family, model, run_vllm, subtests):
    options = ("--context", CONTEXT, "--threads", 1, "--split-reasoning")
    with run_vllm(model, *options) as server, open_client(server.url) as client:
        check_separated(client, family, subtests)

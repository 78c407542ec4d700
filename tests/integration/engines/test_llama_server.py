"""The real llama-server behind Berth, and Lemonade's builds of it."""

import json
import re
import shlex
import subprocess

import numpy as np
import openai
import pytest

from berth.config.flags import Flag, Flags
from berth.engines.base import EngineInstall
from berth.engines.registry import ADAPTERS
from tests.support.bare_llama import ask, open_client, run_bare_server
from tests.support.fake_engine import FakeEngine
from tests.support.llama_requests import EMBEDDINGS
from tests.support.llamacpp import THREE_VULKAN_DEVICES, convert_minilm, real_server
from tests.support.servers import fetch, run_berth, run_server
from tests.support.shapes import write_dense_gguf
from tests.support.tools import CHATML_WITH_TOOLS, check_agent_requests

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def write_recipe(folder, model, **options):
    recipe = {"model_name": "user.Smol", "recipe": "llamacpp", "checkpoint": str(model)}
    (folder / "recipe.json").write_text(json.dumps(recipe | {"recipe_options": options}))
    return folder / "recipe.json"


def convert_weights(source, ggml_type):
    """A build without AVX runs float32 and Q8_0 several times as fast as float16."""
    path = source.with_name(f"smollm-{ggml_type}.gguf")
    command = [real_server().with_name("llama-quantize"), source, path, ggml_type]
    subprocess.run(command, check=True, capture_output=True)
    return path


@pytest.fixture(scope="module")
def float32_gguf(smollm_gguf):
    return convert_weights(smollm_gguf, "F32")


@pytest.fixture(scope="module")
def quantized_gguf(smollm_gguf):
    return convert_weights(smollm_gguf, "Q8_0")


def test_two_vulkan_devices_get_the_recipes_and_the_command_lines_flags(smollm_gguf, tmp_path):
    recipe = write_recipe(
        tmp_path, smollm_gguf, ctx_size=512, llamacpp_args="-b 128 -ub 32 --no-warmup"
    )
    options = ["--llamacpp", "vulkan", "--llamacpp-device", "Vulkan0,Vulkan2"]
    options += ["--llamacpp-args", "--ubatch-size=16 -lv 4", "--engine-path", real_server()]
    with run_server(recipe, *options, env=THREE_VULKAN_DEVICES) as server:
        answer = server.client.completions.create(
            model="Smol", prompt="The capital of France is", max_tokens=1, temperature=0
        )
        assert answer.choices[0].text == " Paris"
        devices = re.findall(r"(Vulkan\d) model buffer size", server.log)
        assert set(devices) == {"Vulkan0", "Vulkan2"}
        assert re.search(r"n_batch += 128\n.*n_ubatch += 16\n", server.log)


@pytest.fixture(scope="module")
def llama(float32_gguf, tmp_path_factory):
    recipe = write_recipe(tmp_path_factory.mktemp("r"), float32_gguf, llamacpp_backend="vulkan")
    options = ["--llamacpp", "cpu", "--ctx-size", 256, "--engine-path", real_server()]
    with run_server(recipe, *options, "--stall-seconds", 2, env=THREE_VULKAN_DEVICES) as server:
        yield server


def test_the_command_lines_backend_overrides_the_recipes(llama):
    assert "(llama.cpp, cpu)" in llama.log and re.search(r"back ?end vulkan", llama.log)
    fields = {"model": "user.Smol", "messages": QUESTION, "temperature": 0, "max_tokens": 8}
    whole = llama.client.chat.completions.create(**fields, logprobs=True).choices[0]
    chunks = llama.client.chat.completions.create(**fields, stream=True)
    assert "Paris" in whole.message.content and whole.logprobs.content[0].top_logprobs == []
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed == whole.message.content


def test_the_engines_own_port_requires_its_key(llama):
    port = llama.descendants()[-1].cmdline()[-1]
    assert fetch(f"http://127.0.0.1:{port}/v1/completions", {"prompt": "a"})[0] == 401


def test_request_fields_are_translated_or_refused(llama):
    def complete(prompt="The capital of France is", **fields):
        return llama.client.completions.create(model="Smol", prompt=prompt, extra_body=fields)

    assert complete(ignore_eos=True).usage.completion_tokens == 16
    assert complete(logit_bias={"504": 100}, max_tokens=2, seed=-5).choices[0].text == "TheThe"
    logprobs = complete(num_beams=1, max_tokens=2, logprobs=2).choices[0].logprobs
    assert (logprobs.tokens[0], logprobs.text_offset) == (" Paris", [0, 6])
    assert len(logprobs.top_logprobs[0]) == 2
    cut = complete([504] * 240, max_tokens=10000, ignore_eos=True)
    assert (cut.choices[0].finish_reason, cut.usage.total_tokens) == ("length", 256)
    assert llama.replicas()[0]["restarts"] == 0
    for field, value in [("num_beams", 2), ("min_tokens", 2), ("cache_salt", "s")]:
        with pytest.raises(
            openai.BadRequestError,
        ) as error:
            complete(**{field: value})
        assert error.value.param == field


def test_a_response_format_is_honored_and_a_bad_request_gets_400(llama):
    def chat(**fields):
        return fetch(
            f"{llama.url}/v1/chat/completions", {"messages": QUESTION, "max_tokens": 4, **fields}
        )

    answer = chat(response_format={"type": "json_object"}, max_tokens=24, temperature=0)[1]
    assert answer["choices"][0]["message"]["content"].lstrip("`json \n").startswith("{")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert chat(messages=[{"role": "user", "content": [image]}])[0] == 400
    assert chat(tools=[{"x": 1}])[0] == chat(tool_choice={"function": {"name": "f"}})[0] == 400
    assert chat(max_tokens=2**32 + 1, stop="Paris")[1]["choices"][0]["finish_reason"] == "stop"


def test_a_file_may_not_set_an_unsafe_flag_that_only_the_chosen_build_has(smollm_gguf, tmp_path):
    listing = "".join(f"--flag-{n} N    about\n" for n in range(9))
    other = FakeEngine(
        tmp_path / "a", "llama-server", help=listing, devices="  Vulkan0: A (9 MiB, 9 MiB free)"
    )
    recipe = write_recipe(tmp_path, smollm_gguf, llamacpp_args="--log-file x")
    builds = ["--engine-path", other.program, "--engine-path", real_server()]
    result = run_berth("plan", recipe, *builds, "--llamacpp", "cpu")
    assert result.returncode == 2 and re.search("--log-file.*--trust-files", result.stderr)


def test_flags_are_read_from_the_real_help():
    install = EngineInstall("llamacpp", str(real_server()), ("cpu",))
    table = ADAPTERS["llamacpp"].flag_table(install, {})
    for spellings in ("-td --threads-draft", "--mmap --no-mmap", "-nr --repack", "-to --timeout"):
        assert len({table.canonical_name(Flag(name)) for name in spellings.split()}) == 1
    assert table.unsupported_reason(Flag("--top_k", ("1",))) is None
    assert "takes 1 value, and has 2" in table.unsupported_reason(Flag("--top-k", ("1", "2")))
    assert not table.merge([Flags.parse("--mlock"), Flags.parse("--no-mlock")])
    assert "--top-k" in table.unsupported_reason(Flag("--topk"))


def test_the_suggested_drop_flags_gets_past_a_removed_flag(smollm_gguf, tmp_path):
    recipe = write_recipe(tmp_path, smollm_gguf, llamacpp_args="--top-k 7 --draft-max 64 --gone 1")
    arguments = ["plan", recipe, "--engine-path", real_server()]
    result = run_berth(*arguments)
    assert result.returncode == 2
    assert re.search(rf"--draft-max.*{recipe}:1.*it has been removed", result.stderr)
    retried = run_berth(*arguments, *re.search(r"--drop-flags \S+", result.stderr)[0].split())
    command = re.search("llama-server -m.*", retried.stdout)[0]
    assert "--top-k 7" in command and "--draft-max" not in command


def test_lemonades_rocm_build_can_override_a_vulkan_recipe(tmp_path):
    builds = tmp_path / ".cache/lemonade/bin/llamacpp"
    card = "AMD Radeon RX 7900 XTX (24560 MiB, 24524 MiB free)"
    vulkan = FakeEngine(builds / "vulkan/build/bin", "llama-server", devices=f"  Vulkan0: {card}")
    rocm = FakeEngine(builds / "rocm-stable", "llama-server", devices=f"  ROCm0: {card}")
    (rocm.folder / "libamdhip64.so.7").touch()
    model = write_dense_gguf(tmp_path / "m.gguf", 1)
    recipe = write_recipe(tmp_path, model, llamacpp_backend="vulkan", llamacpp_device="Vulkan0")
    env = {"HOME": str(tmp_path), "PATH": "/nowhere"}
    with run_server(recipe, "--llamacpp", "rocm", "--llamacpp-device", "Rocm0", env=env) as server:
        assert "names the device Vulkan0" in server.log
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        for url, status in [(f"{server.url}/a.png", 400), (image["image_url"]["url"], 200)]:
            message = {"role": "user", "content": [image | {"image_url": {"url": url}}]}
            assert fetch(f"{server.url}/v1/chat/completions", {"messages": [message]})[0] == status
    ((start,), (request,)) = rocm.read_records("starts"), rocm.read_records("requests")
    assert "ROCm0" in start["argv"] and start["env"]["LD_LIBRARY_PATH"].startswith(str(rocm.folder))
    assert request["body"]["messages"][0]["content"] == [image]
    assert not vulkan.read_records("starts")
    with run_server(recipe, env=env):
        assert "Vulkan0" in vulkan.read_records("starts")[0]["argv"]


def test_a_multi_device_failure_suggests_one_device(tmp_path):
    listing = "\n".join(f"  Vulkan{n}: A GPU (8000 MiB, 8000 MiB free)" for n in (0, 1))
    engine = FakeEngine(tmp_path / "bin", "llama-server", devices=listing, faults="crash")
    options = ["--engine-path", engine.program, "--llamacpp-device", "Vulkan0,Vulkan1", "--port", 0]
    result = run_berth("serve", write_dense_gguf(tmp_path / "m.gguf", 1), *options)
    assert result.returncode == 1 and "Try one device" in result.stderr


@pytest.mark.parametrize("template", [None, CHATML_WITH_TOOLS], ids=["plain", "with tools"])
def test_tool_calls_and_schemas_work_with_any_template(quantized_gguf, template):
    options = ["--llamacpp", "cpu", "--ctx-size", 1024, "--engine-path", real_server()]
    options += ["--threads", 1, "--replicas", 1]
    options += ["--engine-args", shlex.join(["--chat-template", template])] if template else []
    with run_server(quantized_gguf, "--name", "m", *options) as server:
        check_agent_requests(server.client, "m")


def test_embeddings_match_the_builtin_engines(minilm, tmp_path):
    model = convert_minilm(minilm, tmp_path / "mini.gguf")
    options = [
        "--name",
        "gguf",
        "--name",
        "builtin",
        "--device",
        "cpu",
        "--engine-path",
        real_server(),
    ]
    with run_server(model, minilm, *options) as server:
        server.wait_for("(?s)Serving .*Serving ")

        def embed(name):
            response = server.client.embeddings.create(model=name, input=["A cat", "sat"])
            return [item.embedding for item in response.data]

        np.testing.assert_allclose(embed("gguf"), embed("builtin"), atol=2e-3)
        with run_bare_server(model, "--embeddings") as bare, open_client(server.url) as berth:
            for body in EMBEDDINGS:
                expected, answer = (
                    ask(client, "/v1/embeddings", body | {"model": "gguf"})
                    for client in (bare, berth)
                )
                assert answer["prompt_tokens"] == expected["prompt_tokens"]
                np.testing.assert_allclose(answer["vectors"], expected["vectors"], atol=1e-4)
        for truncate_to, length in [(8, 8), (-1, 512)]:
            options = {"truncate_prompt_tokens": truncate_to}
            texts = ["cat " * 600, "cat " * (length - 2), "a"]
            cut = server.client.embeddings.create(model="gguf", input=texts, extra_body=options)
            assert cut.usage.prompt_tokens == 2 * length + 3
            np.testing.assert_allclose(cut.data[0].embedding, cut.data[1].embedding, atol=1e-4)
        with pytest.raises(openai.BadRequestError, match="602 tokens") as error:
            server.client.embeddings.create(model="gguf", input="cat " * 600)
        assert (error.value.code, error.value.param) == ("context_length_exceeded", "input")
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            server.client.embeddings.create(model="gguf", input="a", dimensions=8)


def test_a_draft_model_reaches_llama_server(quantized_gguf):
    options = ["--engine", "llamacpp", "--context", 256, "--engine-path", real_server()]
    with run_server(quantized_gguf, "--draft", quantized_gguf, *options) as server:
        body = {"prompt": "1, 2, 3, 4, 5,", "max_tokens": 8, "temperature": 0}
        assert fetch(f"{server.url}/v1/completions", body)[1]["timings"]["draft_n_accepted"]

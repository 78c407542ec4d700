"""The real llama-server behind Berth, and Lemonade's builds of it."""

import json
import re
import shlex

import numpy as np
import openai
import pytest

from berth.config.flags import Flag
from berth.engines.base.flags import installed_table
from berth.planner.inputs import EngineInstall
from tests.support.fake_engine import FakeEngine
from tests.support.llamacpp import THREE_VULKAN_DEVICES, convert_minilm, real_server
from tests.support.servers import fetch, run_berth, run_server
from tests.support.shapes import write_dense_gguf
from tests.support.tools import CHATML_WITH_TOOLS, check_agent_requests

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def write_recipe(folder, model, **options):
    recipe = {"model_name": "user.Smol", "recipe": "llamacpp", "checkpoint": str(model)}
    (folder / "recipe.json").write_text(json.dumps(recipe | {"recipe_options": options}))
    return folder / "recipe.json"


def test_two_vulkan_devices_and_both_sets_of_flags(smollm_gguf, tmp_path):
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
        assert set(re.findall(r"(Vulkan\d) model buffer size", server.log)) == {
            "Vulkan0",
            "Vulkan2",
        }
        assert re.search(r"n_batch += 128\n.*n_ubatch += 16\n", server.log)


@pytest.fixture(scope="module")
def llama(smollm_gguf, tmp_path_factory):
    recipe = write_recipe(tmp_path_factory.mktemp("r"), smollm_gguf, llamacpp_backend="vulkan")
    options = ["--llamacpp", "cpu", "--ctx-size", 256, "--engine-path", real_server()]
    with run_server(recipe, *options, "--stall-seconds", 2, env=THREE_VULKAN_DEVICES) as server:
        yield server


def test_on_the_cpu_whatever_the_recipe_says(llama):
    assert "names the back end vulkan, and user.Smol runs on cpu" in llama.log
    fields = {"model": "user.Smol", "messages": QUESTION, "temperature": 0, "max_tokens": 8}
    whole = llama.client.chat.completions.create(**fields, logprobs=True).choices[0]
    chunks = llama.client.chat.completions.create(**fields, stream=True)
    assert "Paris" in whole.message.content and whole.logprobs.content[0].top_logprobs == []
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.message.content
    )


def test_its_port_needs_the_key(llama):
    port = llama.descendants()[-1].cmdline()[-1]
    assert fetch(f"http://127.0.0.1:{port}/v1/completions", {"prompt": "a"})[0] == 401


def test_fields_are_translated(llama):
    def complete(prompt="The capital of France is", **fields):
        return llama.client.completions.create(model="Smol", prompt=prompt, extra_body=fields)

    assert complete(ignore_eos=True).usage.completion_tokens == 16
    assert complete(logit_bias={"504": 100}, max_tokens=2, seed=-5).choices[0].text == "TheThe"
    logprobs = complete(num_beams=1, max_tokens=2, logprobs=2).choices[0].logprobs
    assert (logprobs.tokens[0], logprobs.text_offset, len(logprobs.top_logprobs[0])) == (
        " Paris",
        [0, 6],
        2,
    )
    cut = complete([504] * 240, max_tokens=10000, ignore_eos=True)
    assert (cut.choices[0].finish_reason, cut.usage.total_tokens) == ("length", 256)
    assert llama.replicas()[0]["restarts"] == 0
    for field, value in [("num_beams", 2), ("min_tokens", 2), ("echo", True), ("cache_salt", "s")]:
        with pytest.raises(openai.BadRequestError, match=field):
            complete(**{field: value})


def test_constraints_are_heeded_and_mistakes_are_the_clients(llama):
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


def test_a_flag_that_only_the_chosen_build_has_is_still_not_for_a_file(smollm_gguf, tmp_path):
    listing = "".join(f"--flag-{n} N    about\n" for n in range(9))
    other = FakeEngine(
        tmp_path / "a", "llama-server", help=listing, devices="  Vulkan0: A (9 MiB, 9 MiB free)"
    )
    recipe = write_recipe(tmp_path, smollm_gguf, llamacpp_args="--log-file x")
    builds = ["--engine-path", other.program, "--engine-path", real_server()]
    result = run_berth("plan", recipe, *builds, "--llamacpp", "cpu")
    assert result.returncode == 2 and "a file may not set --log-file" in result.stderr


def test_its_flags_are_read_from_its_help():
    table = installed_table(EngineInstall("llamacpp", str(real_server()), ("cpu",)), {})
    for spellings in ("-td --threads-draft", "--mmap --no-mmap", "-nr --repack", "-to --timeout"):
        assert len({table.identity(Flag(name)) for name in spellings.split()}) == 1
    assert table.unsupported_reason(Flag("--top_k", ("1",))) is None
    assert "takes 1 value, and has 2" in table.unsupported_reason(Flag("--top-k", ("1", "2")))
    assert table.lacks_only_negation(Flag("--no-mlock"))
    assert "--top-k" in table.unsupported_reason(Flag("--topk"))


def test_a_flag_that_it_has_dropped_can_be_dropped(smollm_gguf, tmp_path):
    recipe = write_recipe(tmp_path, smollm_gguf, llamacpp_args="--top-k 7 --draft-max 64 --gone 1")
    arguments = ["plan", recipe, "--engine-path", real_server()]
    result = run_berth(*arguments)
    assert (
        result.returncode == 2
        and f"--draft-max, from {recipe}:1: it has been removed" in result.stderr
    )
    mended = run_berth(*arguments, *re.search(r"--drop-flags \S+", result.stderr)[0].split())
    command = re.search("llama-server -m.*", mended.stdout)[0]
    assert "--top-k 7" in command and "draft" not in command


def test_lemonades_rocm_build_is_picked_for_a_recipe_that_says_vulkan(tmp_path):
    builds = tmp_path / ".cache/lemonade/bin/llamacpp"
    card = "AMD Radeon RX 7900 XTX (24560 MiB, 24524 MiB free)"
    vulkan = FakeEngine(builds / "vulkan/build/bin", "llama-server", devices=f"  Vulkan0: {card}")
    rocm = FakeEngine(builds / "rocm-stable", "llama-server", devices=f"  ROCm0: {card}")
    (rocm.folder / "libamdhip64.so.7").touch()
    model = write_dense_gguf(tmp_path / "m.gguf", 1)
    recipe = write_recipe(tmp_path, model, llamacpp_backend="vulkan", llamacpp_device="Vulkan0")
    env = {"HOME": str(tmp_path), "PATH": "/nowhere"}
    with run_server(recipe, "--llamacpp", "rocm", "--llamacpp-device", "Rocm0", env=env) as server:
        assert "names the device Vulkan0; your choice stands" in server.log
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        for url, status in [("http://127.0.0.1:1/a.png", 400), (image["image_url"]["url"], 200)]:
            message = {"role": "user", "content": [image | {"image_url": {"url": url}}]}
            assert fetch(f"{server.url}/v1/chat/completions", {"messages": [message]})[0] == status
    ((start,), (request,)) = rocm.read_records("starts"), rocm.read_records("requests")
    assert "ROCm0" in start["argv"] and start["env"]["LD_LIBRARY_PATH"].startswith(str(rocm.folder))
    assert request["body"]["messages"][0]["content"] == [image] and not vulkan.read_records(
        "starts"
    )
    with run_server(recipe, env=env):
        assert "Vulkan0" in vulkan.read_records("starts")[0]["argv"]


def test_a_multi_device_failure_suggests_one_device(tmp_path):
    listing = "\n".join(f"  Vulkan{n}: A GPU (8000 MiB, 8000 MiB free)" for n in (0, 1))
    engine = FakeEngine(tmp_path / "bin", "llama-server", devices=listing, faults="crash")
    options = ["--engine-path", engine.program, "--llamacpp-device", "Vulkan0,Vulkan1", "--port", 0]
    result = run_berth("serve", write_dense_gguf(tmp_path / "m.gguf", 1), *options)
    assert result.returncode == 1 and "Try one device" in result.stderr


@pytest.mark.parametrize("template", [None, CHATML_WITH_TOOLS], ids=["plain", "with tools"])
def test_tools_and_schemas(smollm_gguf, template):
    options = ["--llamacpp", "cpu", "--ctx-size", 1024, "--engine-path", real_server()]
    options += ["--engine-args", shlex.join(["--chat-template", template])] if template else []
    with run_server(smollm_gguf, "--name", "m", *options) as server:
        check_agent_requests(server.client, "m")


def test_embeddings_pass_through(minilm, tmp_path):
    model = convert_minilm(minilm, tmp_path / "mini.gguf")
    options = ["--name", "gguf", "--name", "own", "--device", "cpu", "--engine-path", real_server()]
    with run_server(model, minilm, *options) as server:
        server.wait_for("(?s)Serving .*Serving ")
        theirs, ours = (
            [
                item.embedding
                for item in server.client.embeddings.create(model=name, input=["A cat", "sat"]).data
            ]
            for name in ("gguf", "own")
        )
        np.testing.assert_allclose(theirs, ours, atol=2e-3)
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            server.client.embeddings.create(model="gguf", input="a", dimensions=8)

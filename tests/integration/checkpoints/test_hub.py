"""Planning and serving models from a fake hub that can refuse, stall and go offline."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import gguf
import pytest

from tests.support.checkpoints import edit_json
from tests.support.fake_engine import FakeEngine
from tests.support.servers import fetch, run_berth, run_server, wait_until
from tests.support.shapes import write_dense_gguf, write_sparse_gguf


def test_an_interrupted_download_is_finished_and_then_served_offline(hub):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    hub.resume.clear()
    with run_server("org/open", "--port", port, env=hub.env, wait=False) as server:
        assert hub.stalled.wait(60)
        for route in ("health", "v1/models"):
            assert fetch(f"http://127.0.0.1:{port}/{route}")[0] == 503
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(60) == 0

    hub.resume.set()
    with run_server("org/open", env=hub.env) as server:
        assert "Downloading model-00001-of-" in server.log

    hub.requested.clear()
    with run_server("org/open", env=hub.env | {"HF_HUB_OFFLINE": "1"}) as server:
        messages = [{"role": "user", "content": "Hi"}]
        assert server.client.chat.completions.create(model="org/open", messages=messages).choices
        assert "Using the cached copy" in server.log
    assert hub.requested == []


@pytest.mark.parametrize(
    ("repository", "message"),
    [("org/gated", "is gated. Ask for access"), ("org/absent", "Check the spelling")],
)
def test_a_gated_or_missing_repository_is_refused_in_one_line(hub, repository, message):
    result = run_berth("serve", repository, "--port", 0, env=hub.env)
    assert result.returncode == 2 and message in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_a_file_that_could_not_be_fetched_is_not_taken_for_absent(hub):
    hub.withheld = ["generation_config.json"]
    result = run_berth("serve", "org/open", "--port", 0, env=hub.env)
    assert result.returncode == 1 and "generation_config.json of org/open failed" in result.stderr


PULL_SCRIPT = """
import sys
from berth.checkpoints.store import ModelStore
from berth.errors import BerthError
try:
    ModelStore().pull(ModelStore().resolve(sys.argv[1]), engine_downloads=len(sys.argv) > 2)
except BerthError as error:
    print(error.code)
"""


def pull(env, *arguments):
    """Pull in a new process, since the hub library reads its variables once. Return the code."""
    command = [sys.executable, "-c", PULL_SCRIPT, *arguments]
    return subprocess.check_output(command, env=os.environ | env, text=True).strip()


@pytest.mark.parametrize(
    ("model", "offline", "code"),
    [
        ("org/gated", "0", "model_gated"),
        ("org/absent", "0", "model_not_found"),
        ("org/open:Q8_0", "0", "model_not_found"),
        ("org/open:Q8_0", "1", "not_cached"),
    ],
)
def test_each_hub_failure_has_its_code(hub, model, offline, code):
    assert pull(hub.env | {"HF_HUB_OFFLINE": offline}, model) == code


def test_pull_fetches_weights_unless_the_engine_downloads_them(hub, folder):
    shards = {path.name for path in folder.glob("*.safetensors")}
    assert pull(hub.env, "org/open", "engine downloads") == "" and shards.isdisjoint(hub.requested)
    assert pull(hub.env, "org/open") == "" and shards and shards.issubset(hub.requested)


def test_an_uncached_model_is_refused_when_offline(hub):
    result = run_berth("serve", "org/open", "--port", 0, env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 2 and "not in the cache" in result.stderr


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, folder):
    edit_json(folder / "config.json", model_type="mamba")
    assert run_berth("serve", "org/open", "--port", 0, env=hub.env).returncode == 2
    assert [name for name in hub.requested if name.endswith(".safetensors")] == []


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_a_plan_reads_headers_and_downloads_no_weights(hub, folder, supports_ranges):
    hub.supports_ranges = supports_ranges
    tokens = {"tokenizer.ggml.tokens": [f"token {number}" for number in range(20000)]}
    write_dense_gguf(folder / "m-Q8_0.gguf", 0.01, **tokens)
    for model, basis in [("org/open", "safetensors headers"), ("org/open:q8_0", "m-Q8_0.gguf")]:
        result = run_berth("plan", model, "--hardware", "H100", env=hub.env)
        assert f"{basis}." in result.stdout, result.stderr
    assert all(name.endswith(".json") for name in hub.requested) and hub.ranged_bytes < 2 * 2**20


def test_an_interrupted_gguf_download_resumes(hub, folder, tmp_path):
    metadata = {"block_count": 1, "context_length": 512, "embedding_length": 32}
    metadata |= {"attention.head_count": 1, "split.count": 2}
    files = [
        write_sparse_gguf(
            folder / "m-Q8_0-00001-of-00002.gguf", metadata, {"blk.0.a": (10**6, 32)}
        ),
        write_sparse_gguf(folder / "m-Q8_0-00002-of-00002.gguf", {}, {"blk.0.b": (9, 32)}),
        write_sparse_gguf(folder / "mmproj-F16.gguf", {}, {"v.a": (9, 32)}, family="clip"),
    ]
    engine = FakeEngine(tmp_path / "bin", "llama-server")
    arguments, cache = ["org/open:Q8_0", "--engine-path", engine.program], tmp_path / "cache"
    hub.resume.clear()
    with run_server(*arguments, env=hub.env, wait=False) as server:
        wait_until(lambda: sum(p.stat().st_size for p in cache.rglob("*.incomplete")) > 2**24)
        server.process.kill()
    hub.resume.set()
    with run_server(*arguments, env=hub.env) as server:
        assert "Downloading m-Q8_0-00001" in server.log
    assert 8 * 10**6 < hub.ranged_bytes < 2**24
    argv = engine.read_records("starts")[0]["argv"]
    first, projector = (Path(argv[argv.index(flag) + 1]) for flag in ("-m", "--mmproj"))
    copies = [first, first.with_name(files[1].name), projector]
    assert [path.read_bytes() for path in copies] == [path.read_bytes() for path in files]
    with run_server(*arguments, env=hub.env | {"HF_HUB_OFFLINE": "1"}):
        assert engine.read_records("starts")[1]["argv"][:-1] == argv[:-1]


TEMPLATES_SCRIPT = """
import json
from berth.checkpoints.store import ModelStore
found = [ModelStore().resolve(model).chat_templates for model in ("org/open", "org/open:m.gguf")]
print(json.dumps([[each.default, each.tool_use] for each in found]))
"""


def test_planning_reads_whole_templates_and_no_weights(hub, folder):
    default, tool_use = "é" * 200_000, "ü" * 200_000  # Each spans several of the requested ranges.
    keys = {"tokenizer.chat_template": default, "tokenizer.chat_template.tool_use": tool_use}
    write_dense_gguf(folder / "m.gguf", 0.001, layers=1, **keys)
    with (folder / "m.gguf").open("r+b") as file:
        file.truncate(gguf.GGUFReader(folder / "m.gguf").data_offset)
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    (folder / "chat_template.json").write_text('{"chat_template": "a"}')
    command = [sys.executable, "-c", TEMPLATES_SCRIPT]
    found = json.loads(subprocess.check_output(command, env=os.environ | hub.env))
    assert found == [["a", "a"], [default, tool_use]]
    assert not any(name.endswith((".gguf", ".safetensors")) for name in hub.requested)

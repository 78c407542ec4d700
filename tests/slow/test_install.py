"""What a user installs. The tests' own packages hold some dependencies back, and hide others."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.support.fake_engine import FakeEngine
from tests.support.servers import fetch, run_server
from tests.support.shapes import write_dense_gguf

PROJECT = Path(__file__).parents[2]


def run(*command, **variables):
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """An sdist, and the programs of an environment that has the wheel built from it."""
    folder = tmp_path_factory.mktemp("install")
    leftovers = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__")
    source = shutil.copytree(PROJECT, folder / "source", ignore=leftovers)
    run(sys.executable, "-m", "build", "--outdir", folder, source)
    shutil.rmtree(source)
    programs = folder / "environment/bin"
    run(sys.executable, "-m", "venv", programs.parent)
    run(programs / "pip", "install", "--no-compile", *folder.glob("*-abi3-*.whl"))
    return next(folder.glob("*.tar.gz")), programs


def test_the_wheel_serves(built, smollm, tmp_path, monkeypatch):
    _, programs = built
    assert not list(programs.parent.glob("lib/*/site-packages/torch"))
    monkeypatch.chdir(tmp_path)
    with run_server(smollm, "--name", "smol", berth=[programs / "berth"]) as server:
        question = {"role": "user", "content": "What is the capital of France?"}
        answer = server.client.chat.completions.create(
            model="smol", messages=[question], max_tokens=16, extra_body={"num_beams": 3}
        )
        assert b"playground" in urllib.request.urlopen(server.url).read().lower()
    assert "Paris" in answer.choices[0].message.content


def test_with_no_compiler_all_but_the_kernels_work(built, folder, tmp_path):
    sdist, programs = built
    # Over the environment, which stays as it was.
    apart = ["--no-deps", "--no-cache-dir", "--target", tmp_path / "bare"]
    run(programs / "pip", "install", *apart, sdist, CC="/no/such/compiler")
    berth = ["env", f"PYTHONPATH={tmp_path / 'bare'}", programs / "berth"]

    assert "C compiler" in json.loads(run(*berth, "plan", folder, "--json"))["warnings"][0]
    with run_server(folder, berth=berth, wait=False) as server:
        assert server.process.wait(120) == 2 and "C compiler" in server.log.splitlines()[-1]
    engine = FakeEngine(tmp_path / "engine", "llama-server")
    model = write_dense_gguf(tmp_path / "m.gguf", 0.01, layers=2, context=2048)
    with run_server(model, "--engine-path", engine.program, berth=berth) as server:
        assert fetch(f"{server.url}/v1/completions", {"prompt": "a"})[0] == 200

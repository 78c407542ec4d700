"""Each ends by itself, with the cause and no traceback."""

import json
import socket

from tests.support.fake_engine import FakeEngine
from tests.support.servers import run_berth


def refusal(*arguments, status=2, env=None):
    result = run_berth(*arguments, "--port", 0, env=env)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    return result.stderr


def test_no_cluster(folder, tmp_path):
    assert "Connection refused" in refusal("serve", folder, "--ray", "127.0.0.1:1", status=1)
    assert "HOST:PORT" in refusal("serve", folder, "--ray", "local")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        options = ["--ray", f"127.0.0.1:{silent.getsockname()[1]}", "--ray-seconds", 2]
        assert "did not answer in 2 s" in refusal("plan", folder, *options, status=1)


def test_too_small_and_no_gpu(nodes, folder, tmp_path):
    nodes.add(1)
    said = refusal("serve", folder, "--ray", nodes.address, "--replicas", 3)
    assert "too small: it has room for 1 of" in said
    config = {"model_loading_config": {"model_id": "m", "model_source": str(folder)}}
    (path := tmp_path / "m.json").write_text(json.dumps(config))
    assert "set use_cpu: true" in refusal("serve", path, "--ray", nodes.address)


def test_a_node_without_the_model_or_without_berth(nodes, folder, tmp_path):
    nodes.add(1)
    bare = nodes.add(1, env={"HF_HOME": str(tmp_path / "empty")})
    said = refusal("serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--ray", nodes.address)
    assert f"{bare.node_id[:6]} cannot open HuggingFaceTB/SmolLM2-135M-Instruct" in said

    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['berth'] = None")
    bare = nodes.add(1, env={"PYTHONPATH": str(tmp_path)})
    said = refusal("plan", folder, "--ray", nodes.address)
    assert f"{bare.node_id[:6]} cannot import Berth" in said


def test_an_engine_that_cannot_start(nodes, folder, tmp_path):
    nodes.add(1)
    engine = FakeEngine(tmp_path / "bin", "vllm", faults="crash")
    options = ["--ray", nodes.address, "--engine", "vllm", "--engine-path", engine.program]
    said = refusal("serve", folder, *options, status=1)
    assert "berth: On node" in said and "CUDA error: out of memory" in said

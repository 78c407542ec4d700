"""When Berth cannot start on Ray, it exits with the cause and no traceback."""

import json
import socket

from tests.support.fake_engine import FakeEngine
from tests.support.servers import run_berth


def run_and_expect_error(*arguments, status=2, env=None):
    result = run_berth(*arguments, "--port", 0, env=env)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    return result.stderr


def test_an_address_with_no_cluster_is_reported(folder, tmp_path):
    assert "Connection refused" in run_and_expect_error(
        "serve", folder, "--ray", "127.0.0.1:1", status=1
    )
    assert "HOST:PORT" in run_and_expect_error("serve", folder, "--ray", "local")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        options = ["--ray", f"127.0.0.1:{silent.getsockname()[1]}", "--ray-seconds", 2]
        assert "did not answer in 2 s" in run_and_expect_error("plan", folder, *options, status=1)


def test_a_cluster_that_is_too_small_or_has_no_gpu_is_refused(nodes, folder, tmp_path):
    nodes.add(1)
    stderr = run_and_expect_error("serve", folder, "--ray", nodes.address, "--replicas", 3)
    assert "too small" in stderr and "room for 1" in stderr
    config = {"model_loading_config": {"model_id": "m", "model_source": str(folder)}}
    (path := tmp_path / "m.json").write_text(json.dumps(config))
    assert "use_cpu: true" in run_and_expect_error("serve", path, "--ray", nodes.address)


def test_a_node_without_the_model_or_without_berth_is_named(nodes, folder, tmp_path):
    nodes.add(1)
    broken_node = nodes.add(1, env={"HF_HOME": str(tmp_path / "empty")})
    stderr = run_and_expect_error(
        "serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--ray", nodes.address
    )
    assert f"{broken_node.node_id[:6]} cannot open HuggingFaceTB/SmolLM2-135M-Instruct" in stderr

    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['berth'] = None")
    broken_node = nodes.add(1, env={"PYTHONPATH": str(tmp_path)})
    stderr = run_and_expect_error("plan", folder, "--ray", nodes.address)
    assert f"{broken_node.node_id[:6]} cannot import Berth" in stderr


def test_an_engine_that_cannot_start_fails_the_server_with_its_log(nodes, folder, tmp_path):
    nodes.add(1)
    engine = FakeEngine(tmp_path / "bin", "vllm", faults="crash")
    options = ["--ray", nodes.address, "--engine", "vllm", "--engine-path", engine.program]
    stderr = run_and_expect_error("serve", folder, *options, status=1)
    assert "berth: On node" in stderr and "CUDA error: out of memory" in stderr

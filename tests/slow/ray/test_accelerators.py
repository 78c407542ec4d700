"""GPU placement on Ray. Nodes declare GPUs that they lack, and a fake engine replaces vLLM."""

import contextlib
import json
import subprocess
import sys

import ray
import yaml

from tests.support.fake_engine import FakeEngine
from tests.support.servers import fetch, run_server, wait_until
from tests.support.shapes import QWEN3_30B, write_config

# What vLLM does to find its placement group, in a process started as its engine was.
FIND_PLACEMENT_GROUP = """
import json, ray
from importlib.metadata import entry_points
for plugin in entry_points(group="vllm.general_plugins"):
    plugin.load()()
ray.init(log_to_driver=False)
print(json.dumps(ray.util.get_current_placement_group().bundle_specs))
"""


def list_placement_groups(address):
    """Return the bundles of each placement group, and the accelerator types of their nodes."""
    with ray.init(address, log_to_driver=False):
        types = {n["NodeID"]: n["Labels"].get("ray.io/accelerator-type") for n in ray.nodes()}
        groups = [g for g in ray.util.placement_group_table().values() if g["state"] == "CREATED"]
    return [
        (list(g["bundles"].values()), [types[n] for n in g["bundles_to_node_id"].values()])
        for g in groups
    ]


def flag_value(start, flag):
    return start["argv"][start["argv"].index(flag) + 1]


def test_each_model_gets_its_accelerator_type_and_is_served_under_the_route_prefix(
    nodes, folder, tmp_path
):
    nodes.add(2, 2, "B200", env={"CUDA_VISIBLE_DEVICES": "4,6"})
    nodes.add(5, 2, "Next-Years-Card")
    engine = FakeEngine(tmp_path / "bin", "vllm", version="0.19.0")

    def config(name, **more):
        return {"model_loading_config": {"model_id": name, "model_source": str(folder)}, **more}

    configs = [
        config("wide", accelerator_type="B200", engine_kwargs={"tensor_parallel_size": 2}),
        config("twice", accelerator_type="Next-Years-Card", deployment_config={"num_replicas": 2}),
        config("plain", placement_group_config={"bundles": [{"CPU": 1, "GPU": 0}]}),
    ]
    arguments = {"llm_configs": configs, "engine_path": str(engine.program), "api_key": "k"}
    script = "import json, sys; from ray import serve; from berth.ray import build_app\n"
    script += "serve.run(build_app(json.loads(sys.argv[1])), route_prefix='/llm')"
    with contextlib.ExitStack() as stack:
        stack.callback(subprocess.run, [sys.executable, "-c", SHUT_DOWN_SERVE, nodes.address])
        command = [sys.executable, "-c", script, json.dumps(arguments | {"ray": nodes.address})]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        url, key = "http://127.0.0.1:8000/llm", {"Authorization": "Bearer k"}
        wait_until(lambda: fetch(f"{url}/health")[0] == 200)
        for name in ("wide", "twice", "plain"):
            fields = {"model": name, "prompt": "a", "max_tokens": 2}
            assert fetch(f"{url}/v1/completions", fields)[0] == 401
            assert fetch(f"{url}/v1/completions", fields, key)[0] == 200
        groups = list_placement_groups(nodes.address)

    masks = [
        (flag_value(start, "--served-model-name"), start["env"]["CUDA_VISIBLE_DEVICES"])
        for start in engine.read_records("starts")
    ]
    assert sorted(masks) == [("twice", "0"), ("twice", "1"), ("wide", "4,6")]
    wide = [{"CPU": 1, "GPU": 2, "accelerator_type:B200": 0.001}]
    single = [{"CPU": 1, "GPU": 1, "accelerator_type:Next-Years-Card": 0.001}]
    bundles = [group for group, _ in groups]
    counts = [bundles.count(group) for group in (wide, single, [{"CPU": 1}])]
    assert (counts, len(bundles)) == ([1, 2, 1], 4)


SHUT_DOWN_SERVE = "import sys, ray; from ray import serve; ray.init(sys.argv[1]); serve.shutdown()"


def test_a_replica_that_spans_nodes_finds_its_placement_group(nodes, tmp_path):
    for _ in range(2):
        nodes.add(1, 2, "L4")
    engine = FakeEngine(tmp_path / "bin", "vllm", version="0.19.0")
    model = write_config(tmp_path / "model", QWEN3_30B)
    path = tmp_path / "deployment.yaml"
    path.write_text(yaml.safe_dump({"models": [{"source": str(model), "context": 8192}]}))
    with run_server(path, "--ray", nodes.address, "--engine-path", engine.program) as server:
        assert fetch(f"{server.url}/v1/completions", {"prompt": "a"})[0] == 200
        (start,) = engine.read_records("starts")
        command = [sys.executable, "-c", FIND_PLACEMENT_GROUP]
        found = subprocess.run(command, env=start["env"], capture_output=True, text=True)
    flags = ("--distributed-executor-backend", "--tensor-parallel-size", "--pipeline-parallel-size")
    assert [flag_value(start, flag) for flag in flags] == ["ray", "2", "2"]
    assert "CUDA_VISIBLE_DEVICES" not in start["env"]
    assert [bundle["GPU"] for bundle in json.loads(found.stdout)] == [1] * 4, found.stderr

import json
import subprocess
import sys

import pytest
import yaml

import berth
from berth.config.serve_config import read_serve_config
from berth.errors import InputError
from berth.ray import LLMConfig, ModelLoadingConfig
from tests.support.fake_engine import FakeEngine
from tests.support.plans import codes, flag_value, replica_devices


@pytest.fixture
def write_llm_config(folder, tmp_path):
    def write(**config):
        model = {"model_loading_config": {"model_id": "m", "model_source": str(folder)}}
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(model | config))
        return path

    return write


def test_llm_config_is_planned_without_ray_installed(write_llm_config):
    config = LLMConfig(model_loading_config=ModelLoadingConfig(model_id="m"), use_cpu=True)
    assert config.model_id == "m"
    script = "import sys; sys.modules['ray'] = None; from berth.ray import LLMConfig\n"
    script += "from berth.cli import main; main()"
    command = [sys.executable, "-c", script, "plan", write_llm_config(use_cpu=True), "--json"]
    assert json.loads(subprocess.check_output(command))["models"][0]["name"] == "m"
    refusal = subprocess.run([*command, "--ray", "auto"], capture_output=True, text=True)
    assert refusal.returncode == 2 and "pip install '.[ray]'" in refusal.stderr


def test_engine_kwargs_go_to_the_engine_that_is_chosen(write_llm_config, tmp_path):
    kwargs = {"dtype": "float16", "max_model_len": 128, "enable_prefix_caching": False}
    path = write_llm_config(use_cpu=True, engine_kwargs=kwargs)
    plan = berth.plan(
        path, engine_path=FakeEngine(tmp_path / "cuda", "vllm", version="0.19.0").program
    )
    (replica,) = plan.models[0].replicas
    assert (flag_value(replica, "--precision"), flag_value(replica, "--context")) == (
        "float32",
        "128",
    )
    assert "float16 runs as float32" in str(plan) and "here: --no-enable-prefix" in str(plan)

    (replica,) = (
        berth.plan(path, engine_path=FakeEngine(tmp_path / "cpu", "vllm").program)
        .models[0]
        .replicas
    )
    assert (flag_value(replica, "--dtype"), flag_value(replica, "--max-model-len")) == (
        "float16",
        "128",
    )
    assert "--no-enable-prefix-caching" in replica.command


def test_config_with_no_device_fields_gets_one_gpu_replica(write_llm_config):
    assert replica_devices(berth.plan(write_llm_config(), hardware="4xL4")) == [["cuda:0"]]
    with pytest.raises(InputError, match=r"config.yaml:1: .*asks for a GPU.*use_cpu: true"):
        berth.plan(write_llm_config(), hardware="cpu")
    assert replica_devices(berth.plan(write_llm_config(), hardware="cpu", device="cpu")) == [
        ["cpu"]
    ]


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        ("L4", "cuda:1"),
        ("A100-80G", "cuda:3"),
        ("A10", "cuda:4"),
        ("AMD-Instinct-MI300X-OAM", "rocm:0"),
    ],
)
def test_accelerator_type_selects_the_matching_gpu(write_llm_config, kind, device):
    hardware = "L40S+L4+A100-40GB+A100-80GB+A10G+MI300X"
    assert replica_devices(
        berth.plan(write_llm_config(accelerator_type=kind), hardware=hardware)
    ) == [[device]]
    with pytest.raises(InputError, match=f"accelerator_type: {kind}.*Tesla T4"):
        berth.plan(write_llm_config(accelerator_type=kind), hardware="T4")


def test_serve_file_gives_its_models_and_port(write_llm_config, tmp_path):
    write_llm_config(use_cpu=True, deployment_config={"autoscaling_config": {"max_replicas": 3}})
    other = {"model_loading_config": {"model_id": "n", "model_source": "a model"}, "use_cpu": "Yes"}
    application = {"import_path": "ray.serve.llm:build_openai_app", "route_prefix": "/"}
    application["args"] = {"llm_configs": ["config.yaml", other]}
    content = {"http_options": {"host": "0.0.0.0", "port": 9000}, "applications": [application]}
    (path := tmp_path / "serve.yaml").write_text(yaml.safe_dump(content))
    server = read_serve_config([str(path)], (), {}).server
    assert (server.host, server.port) == ("127.0.0.1", (9000,))
    plan = berth.plan(path, engine="builtin")
    assert [(model.name, len(model.replicas)) for model in plan.models] == [("m", 1), ("n", 1)]
    assert "http_options.host" in str(plan)
    assert "autoscaling_needs_ray" in codes(plan.warnings)
    assert len(berth.plan(path, engine="builtin", replicas=2).models[0].replicas) == 2

    application["import_path"] = "mine:app"
    path.write_text(yaml.safe_dump(content))
    with pytest.raises(InputError, match="import_path"):
        berth.plan(path)


@pytest.mark.parametrize(
    "config",
    [
        {"runtime_env": {"pip": ["a"]}},
        {"runtime_env": {"env_vars": {"LD_PRELOAD": "a.so"}}},
        {"engine_kwargs": {"trust_remote_code": True}},
    ],
)
def test_untrusted_config_may_not_run_code(write_llm_config, config):
    with pytest.raises(InputError, match="--trust-files"):
        berth.plan(write_llm_config(**config), hardware="L4")
    assert berth.plan(write_llm_config(**config), hardware="L4", trust_files=True).models

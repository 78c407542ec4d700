import itertools
import json
import subprocess
import sys

import pytest
import yaml

import berth
from berth.config.documents import document_from_python
from berth.config.importers.ray_configs import read_llm_config
from berth.config.serve_config import read_serve_config
from berth.errors import InputError
from berth.ray import LLMConfig, ModelLoadingConfig
from tests.support.fake_engine import FakeEngine
from tests.support.plans import flag, groups

MODEL = {"model_loading_config": {"model_id": "m"}}
# For each field, its values and what they mean.
FIELDS = {
    "use_cpu": [(True, "cpu"), (False, "gpu")],
    "accelerator_type": [("CPU", "cpu"), ("B200", "gpu"), ("AMD-Instinct-MI999", "gpu")],
    "accelerator_config": [({"kind": "cpu"}, "cpu"), ({"kind": "gpu"}, "gpu")],
    "placement_group_config": [
        ({"bundles": [{"CPU": 2}]}, "cpu"),
        ({"bundles": [{"CPU": 2, "GPU": 0, "accelerator_type:H100": 0.001}]}, "cpu"),
        ({"bundles": [{"CPU": 2}, {"GPU": 1}]}, "gpu"),
        ({"bundle_per_worker": {"GPU": 1}}, "gpu"),
    ],
}


def settings_of(config):
    (layer,) = read_llm_config(document_from_python(MODEL | config, "config")).config_sources
    return {key: setting.value for key, setting in layer.settings.items()}


@pytest.fixture
def written(folder, tmp_path):
    def write(**config):
        model = {"model_loading_config": {"model_id": "m", "model_source": str(folder)}}
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(model | config))
        return path

    return write


def test_every_combination_of_the_cpu_and_gpu_fields():
    choices = [[(field, *each) for each in values] + [None] for field, values in FIELDS.items()]
    for combination in itertools.product(*choices):
        given = [each for each in combination if each]
        config = {field: value for field, value, _ in given}
        sides = {side: [f for f, _, own in given if own == side] for side in ("cpu", "gpu")}
        if sides["cpu"] and sides["gpu"]:
            with pytest.raises(InputError) as refusal:
                settings_of(config)
            assert all(any(f in str(refusal.value) for f in fields) for fields in sides.values())
            continue
        settings, kind = settings_of(config), config.get("accelerator_type")
        expected = "cpu" if sides["cpu"] else f"type:{kind}" if kind else "gpu"
        assert settings["device"] == (expected,), config
        assert not settings["hosting"].resources and settings["replicas"] == 1


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"lora_config": {"dynamic_lora_loading_path": "s3://a"}}, "lora_config"),
        ({"experimental_configs": {"a": 1}}, "experimental_configs"),
        ({"use_gpu": True}, "Did you mean use_cpu"),
        ({"llm_engine": "SGLang"}, "llm_engine"),
        ({"accelerator_config": {"kind": "tpu"}}, "accelerator_config"),
        ({"engine_kwargs": {"model": "a"}}, "may not hold model"),
        ({"deployment_config": {"user_config": {"a": 1}}}, "user_config"),
        (
            {"deployment_config": {"autoscaling_config": {"min_replicas": 3, "max_replicas": 2}}},
            "3",
        ),
        (
            {"deployment_config": {"num_replicas": 2, "autoscaling_config": {"max_replicas": 2}}},
            "both",
        ),
        ({"placement_group_config": {"bundles": [{"GPU": 0.5}]}}, "share a GPU"),
        ({"placement_group_config": {"bundles": [{"GPU": 2}]}}, "tensor_parallel_size"),
        ({"placement_group_config": {"bundles": [{"CPU": "nan"}]}}, "CPU should be a number"),
        ({"model_loading_config": {"model_id": "m", "model_source": "s3://a/b"}}, "cloud"),
        ({"model_loading_config": {"model_id": "m", "tokenizer_source": "t"}}, "tokenizer_source"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(config, named):
    with pytest.raises(ValueError, match=named):
        LLMConfig(**MODEL | config)


def test_the_classes_need_no_ray(written):
    config = LLMConfig(model_loading_config=ModelLoadingConfig(model_id="m"), use_cpu=True)
    assert config.model_id == "m"
    script = "import sys; sys.modules['ray'] = None; from berth.ray import LLMConfig\n"
    script += "from berth.cli import main; main()"
    command = [sys.executable, "-c", script, "plan", written(use_cpu=True), "--json"]
    assert json.loads(subprocess.check_output(command))["models"][0]["name"] == "m"
    refusal = subprocess.run([*command, "--ray", "auto"], capture_output=True, text=True)
    assert refusal.returncode == 2 and "pip install '.[ray]'" in refusal.stderr


def test_engine_kwargs_go_to_the_engine_that_is_chosen(written, tmp_path):
    kwargs = {"dtype": "float16", "max_model_len": 128, "enable_prefix_caching": False}
    path = written(use_cpu=True, engine_kwargs=kwargs)
    plan = berth.plan(
        path, engine_path=FakeEngine(tmp_path / "cuda", "vllm", version="0.19.0").program
    )
    (replica,) = plan.models[0].replicas
    assert (flag(replica, "--precision"), flag(replica, "--context")) == ("float32", "128")
    assert "float16 runs as float32" in str(plan) and "here: --no-enable-prefix" in str(plan)

    (replica,) = (
        berth.plan(path, engine_path=FakeEngine(tmp_path / "cpu", "vllm").program)
        .models[0]
        .replicas
    )
    assert (flag(replica, "--dtype"), flag(replica, "--max-model-len")) == ("float16", "128")
    assert "--no-enable-prefix-caching" in replica.command


def test_saying_nothing_means_one_replica_on_a_gpu(written):
    assert groups(berth.plan(written(), hardware="4xL4")) == [["cuda:0"]]
    with pytest.raises(InputError, match=r"config.yaml:1: m asks for a GPU.*use_cpu: true"):
        berth.plan(written(), hardware="cpu")
    assert groups(berth.plan(written(), hardware="cpu", device="cpu")) == [["cpu"]]


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        ("L4", "cuda:1"),
        ("A100-80G", "cuda:3"),
        ("A10", "cuda:4"),
        ("AMD-Instinct-MI300X-OAM", "rocm:0"),
    ],
)
def test_accelerator_types_name_cards_word_for_word(written, kind, device):
    hardware = "L40S+L4+A100-40GB+A100-80GB+A10G+MI300X"
    assert groups(berth.plan(written(accelerator_type=kind), hardware=hardware)) == [[device]]
    with pytest.raises(InputError, match=f"accelerator_type: {kind}.*The GPUs here: Tesla T4"):
        berth.plan(written(accelerator_type=kind), hardware="T4")


def test_a_serve_file(written, tmp_path):
    written(use_cpu=True, deployment_config={"autoscaling_config": {"max_replicas": 3}})
    other = {"model_loading_config": {"model_id": "n", "model_source": "a model"}, "use_cpu": "Yes"}
    application = {"import_path": "ray.serve.llm:build_openai_app", "route_prefix": "/"}
    application["args"] = {"llm_configs": ["config.yaml", other]}
    content = {"http_options": {"host": "0.0.0.0", "port": 9000}, "applications": [application]}
    (path := tmp_path / "serve.yaml").write_text(yaml.safe_dump(content))
    service = read_serve_config([str(path)], (), {}).server
    assert (service.host, service.port) == ("127.0.0.1", (9000,))
    plan = berth.plan(path, engine="builtin")
    assert [(model.name, len(model.replicas)) for model in plan.models] == [("m", 1), ("n", 1)]
    assert "http_options.host" in str(plan) and "only --ray follows the load" in str(plan)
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
def test_a_strangers_config_runs_no_code(written, config):
    with pytest.raises(InputError, match="--trust-files"):
        berth.plan(written(**config), hardware="L4")
    assert berth.plan(written(**config), hardware="L4", trust_files=True).models

import itertools

import pytest

from berth.config.documents import document_from_python
from berth.config.importers.ray_configs import read_llm_config
from berth.errors import InputError
from berth.ray import LLMConfig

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


def read_settings(config):
    (source,) = read_llm_config(document_from_python(MODEL | config, "config")).config_sources
    return {key: setting.value for key, setting in source.settings.items()}


def test_cpu_and_gpu_fields_must_agree_in_every_combination():
    choices = [[(field, *each) for each in values] + [None] for field, values in FIELDS.items()]
    for combination in itertools.product(*choices):
        given = [each for each in combination if each]
        config = {field: value for field, value, _ in given}
        sides = {side: [f for f, _, own in given if own == side] for side in ("cpu", "gpu")}
        if sides["cpu"] and sides["gpu"]:
            with pytest.raises(InputError) as raised:
                read_settings(config)
            assert all(any(f in str(raised.value) for f in fields) for fields in sides.values())
            continue
        settings, kind = read_settings(config), config.get("accelerator_type")
        expected = "cpu" if sides["cpu"] else f"type:{kind}" if kind else "gpu"
        assert settings["device"] == (expected,), config
        assert not settings["ray_options"].resources and settings["replicas"] == 1


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"lora_config": {"dynamic_lora_loading_path": "s3://a"}}, "lora_config"),
        ({"experimental_configs": {"a": 1}}, "experimental_configs"),
        ({"use_gpu": True}, "Did you mean use_cpu"),
        ({"llm_engine": "SGLang"}, "llm_engine"),
        ({"accelerator_config": {"kind": "tpu"}}, "accelerator_config"),
        ({"engine_kwargs": {"model": "a"}}, "may not set model"),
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
        ({"placement_group_config": {"bundles": [{"CPU": "nan"}]}}, "CPU must be a number"),
        ({"model_loading_config": {"model_id": "m", "model_source": "s3://a/b"}}, "cloud"),
        ({"model_loading_config": {"model_id": "m", "tokenizer_source": "t"}}, "tokenizer_source"),
    ],
)
def test_unsupported_setting_is_refused_by_name(config, named):
    with pytest.raises(ValueError, match=named):
        LLMConfig(**MODEL | config)


def test_engine_kwargs_become_vllm_flags():
    kwargs = {"enforce_eager": False, "enable_lora": False, "seed": -1, "tokenizer": "--port"}
    recipe = read_llm_config(document_from_python(MODEL | {"engine_kwargs": kwargs}, "config"))
    flags = [(flag.name, flag.values) for flag in recipe.config_sources[0].flags.items]
    assert flags == [("--no-enable-lora", ()), ("--seed", ("-1",)), ("--tokenizer", ("--port",))]


@pytest.mark.parametrize(
    ("deployment", "expected"),
    [
        ({"num_replicas": 3}, {"replicas": 3}),
        ({"num_replicas": "auto"}, {"min_replicas": 1, "max_replicas": 100}),
        ({"autoscaling_config": {"min_replicas": 0}}, {"min_replicas": 0, "max_replicas": 1}),
    ],
)
def test_replica_counts_follow_rays_defaults(deployment, expected):
    settings = read_settings({"deployment_config": deployment})
    assert {key: value for key, value in settings.items() if "replicas" in key} == expected

"""What each engine says that it supports, and how the priorities order the engines."""

import pytest

from berth.config.ray_options import RayOptions
from berth.engines.base import EnginePriority, Supported, Unsupported
from berth.engines.registry import ADAPTERS
from tests.support.adapters import CPU, gpu, make_config, make_install
from tests.support.shapes import BITSANDBYTES, LLAMA_8B

BUILTIN, VLLM = ADAPTERS["builtin"], ADAPTERS["vllm"]
FROM_RAY = RayOptions(devices=("cpu",))


def rank_engines(checkpoint, device, config):
    verdicts = {name: a.supports(checkpoint, config, device) for name, a in ADAPTERS.items()}
    supported = [name for name, verdict in verdicts.items() if isinstance(verdict, Supported)]
    return sorted(supported, key=lambda name: -verdicts[name].priority)


@pytest.mark.parametrize(
    ("model", "device", "options", "ranking"),
    [
        ("llama", gpu(), {}, ["vllm", "builtin"]),
        ("llama", CPU, {}, ["builtin", "vllm"]),
        ("llama", CPU, {"ray_options": FROM_RAY}, ["vllm", "builtin"]),
        ("llama", gpu(), {"executor": "torch"}, ["builtin"]),
        ("llama", gpu(), {"num_beams": 4}, ["builtin", "vllm"]),
        ("llama", gpu(16), {"num_beams": 4}, ["vllm", "builtin"]),
        ("llama", gpu(), {"num_beams": 4, "tensor_parallel": 2}, ["vllm", "builtin"]),
        (
            "llama",
            gpu(),
            {"num_beams": 4, "engine_args": "--seed 1"},
            ["vllm", "builtin"],
        ),
        ("llama", gpu(capability=61), {}, ["builtin"]),
        ("bert", gpu(), {}, ["builtin", "vllm"]),
        ("bert", gpu(), {"engine_args": "--seed 1"}, ["vllm", "builtin"]),
        ("whisper", gpu(), {}, ["builtin"]),
        ("gguf", gpu(), {}, ["llamacpp"]),
        ("gguf", CPU, {}, ["llamacpp"]),
    ],
)
def test_engines_are_ranked_by_model_device_and_settings(request, model, device, options, ranking):
    assert rank_engines(request.getfixturevalue(model), device, make_config(**options)) == ranking


@pytest.mark.parametrize(
    "change", [{"model_type": "olmo2"}, BITSANDBYTES], ids=["family", "quantized"]
)
def test_a_model_that_the_registry_lacks_goes_to_vllm(open_config, change):
    assert rank_engines(open_config(LLAMA_8B | change), CPU, make_config()) == ["vllm"]


def test_vllm_on_a_cpu_outranks_the_builtin_engine_without_kernels(llama):
    install = make_install("builtin", "cpu", missing_components=("kernels",))
    builtin = BUILTIN.supports(llama, make_config(), CPU, install)
    assert builtin.priority < VLLM.supports(llama, make_config(), CPU).priority
    assert "no CPU kernels" in BUILTIN.install_problem(install)
    assert BUILTIN.install_problem(make_install("builtin", "cpu")) is None


@pytest.mark.parametrize("options", [{"executor": "cpu"}, {"precision": "int4"}])
def test_cpu_options_rule_out_a_gpu_by_request(llama, options):
    assert BUILTIN.supports(llama, make_config(**options), gpu()).by_request


def test_bfloat16_on_an_old_gpu_does_not_fall_back_to_the_cpu(llama):
    config = make_config("--dtype bfloat16", from_file=True)
    assert BUILTIN.supports(llama, config, gpu(capability=75)).needs_gpu


@pytest.mark.parametrize(
    ("version", "verdict"), [((0, 19, 0), Supported), ((0, 20, 0), Unsupported)]
)
def test_vllm_support_for_volta_depends_on_its_version(llama, version, verdict):
    install = make_install("vllm", version=version)
    assert isinstance(VLLM.supports(llama, make_config(), gpu(capability=70), install), verdict)


@pytest.mark.parametrize(("from_file", "priority"), [(False, EnginePriority.DEFAULT), (True, None)])
def test_command_line_flags_keep_a_model_on_vllm_where_the_gpu_is_too_old(
    llama, from_file, priority
):
    config = make_config("--kv-cache-dtype fp8", from_file=from_file)
    verdict = VLLM.supports(llama, config, gpu(capability=75))
    assert isinstance(verdict, Unsupported) and verdict.priority == priority


def test_a_bad_flag_value_is_left_for_the_estimator_to_report(llama):
    assert rank_engines(llama, gpu(), make_config("--dtype nonsense")) == ["vllm", "builtin"]


def test_reasons_spell_the_gguf_format_in_capitals(gguf, llama):
    llamacpp, config = ADAPTERS["llamacpp"], make_config()
    assert "GGUF" in llamacpp.supports(gguf, config, CPU).reason
    assert "GGUF" in llamacpp.unsupported_reason(llama, config)
    assert "GGUF" in VLLM.unsupported_reason(gguf, config)

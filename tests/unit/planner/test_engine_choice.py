"""Which engine a model gets, given its settings and what is installed."""

import importlib.machinery
from dataclasses import replace

import pytest

import berth
from berth.checkpoints.store import open_checkpoint
from berth.config.settings import DeploymentConfig
from berth.engines.base import EngineAdapter, EnginePriority, Supported
from berth.engines.builtin import install
from berth.engines.discovery import assume_installs
from berth.engines.registry import ADAPTERS
from berth.errors import InputError
from berth.hardware.hardware_file import load_hardware
from berth.planner.engine_choice import choose_engine_again
from berth.planner.inputs import Machine, ModelRequest
from berth.planner.planning import make_plan
from tests.support.drivers import install_nvml, nvidia_card
from tests.support.fake_engine import FakeEngine
from tests.support.plans import (
    GIB,
    MINILM,
    SMALL_LLAMA,
    WHISPER_LARGE,
    codes,
    flag_value,
    replica_devices,
)
from tests.support.shapes import AWQ, BITSANDBYTES, LLAMA_8B, write_config, write_dense_gguf

TORCH_VERSION_FILES = {
    "cpu": "cuda: Optional[str] = None\nhip: Optional[str] = None\nxpu: Optional[str] = None\n",
    "cuda": "__all__ = ['cuda', 'hip']\ncuda: Optional[str] = '13.0'\nhip: Optional[str] = None\n",
    "rocm": "cuda = None\nhip = '6.4.43482'\n",
}


@pytest.fixture
def plan_here(tmp_path, monkeypatch):
    """Plans for this machine, with two A6000s and some build of PyTorch or none."""
    install_nvml(monkeypatch, [nvidia_card("NVIDIA RTX A6000", 49140, 629) for _ in range(2)])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", "")

    def plan(torch, config, **options):
        (tmp_path / "version.py").write_text(TORCH_VERSION_FILES.get(torch, ""))
        spec = importlib.machinery.ModuleSpec("torch", None, origin=str(tmp_path / "__init__.py"))
        monkeypatch.setattr(install, "find_spec", lambda name: torch and spec)
        model = write_config(tmp_path / "model", config) if isinstance(config, dict) else config
        return berth.plan(model, **options)

    return plan


def test_whisper_gets_a_replica_on_each_selected_gpu(plan):
    result = plan("3xRTX-A6000", WHISPER_LARGE, exclude_device="1")
    assert replica_devices(result) == [["cuda:0"], ["cuda:2"]]
    replica = result.models[0].replicas[1]
    chosen = [
        flag_value(replica, name) for name in ("--executor", "--device", "--precision", "--windows")
    ]
    assert (
        chosen == ["torch", "cuda", "float16", "48"] and replica.env["CUDA_VISIBLE_DEVICES"] == "2"
    )
    assert replica.memory.weights_bytes == pytest.approx(2 * 1.543e9, rel=0.01)


@pytest.mark.parametrize(
    ("hardware", "device", "precision"),
    [("MI300X", "cuda", "bfloat16"), ("M4-Max", "mps", "float16"), ("V100", "cuda", "float16")],
)
def test_builtin_engine_gets_each_gpus_device_name_and_precision(plan, hardware, device, precision):
    (replica,) = plan(hardware, LLAMA_8B, engine="builtin").models[0].replicas
    assert (flag_value(replica, "--device"), flag_value(replica, "--precision")) == (
        device,
        precision,
    )


def test_builtin_engine_takes_the_gpus_where_vllm_is_not_installed(plan_here):
    result = plan_here("cuda", LLAMA_8B)
    assert replica_devices(result) == [["cuda:0"], ["cuda:1"]] and not result.warnings
    replica = result.models[0].replicas[0]
    assert replica.memory.kv_bytes == int(flag_value(replica, "--kv-tokens")) * 32 * 2 * 8 * 128 * 2
    assert 42 * GIB < replica.memory.total_bytes < replica.devices[0].free_bytes
    assert plan_here("cuda", LLAMA_8B, device="1").models[0].engine == "builtin"


def test_a_plan_names_a_missing_engine_only_if_that_would_be_chosen(plan_here, tmp_path):
    def list_advice(config, **options):
        reasons = plan_here("cuda", config, **options).models[0].reasons
        return [reason for reason in reasons if reason.code == "better_engine"]

    (advice,) = list_advice(LLAMA_8B)
    assert "`berth engines install vllm --backend cuda`" in advice
    assert not list_advice(LLAMA_8B, engine="builtin") and not list_advice(MINILM)
    assert not list_advice(SMALL_LLAMA, device="cpu")
    vllm = FakeEngine(tmp_path / "bin", "vllm", version="0.19.0").program
    assert not list_advice(LLAMA_8B, engine_path=vllm)


def test_a_refusal_names_a_missing_engine_only_if_that_would_make_the_model_fit(plan_here):
    def list_advice(intermediate_size):
        with pytest.raises(InputError) as caught:
            plan_here("cuda", LLAMA_8B | {"intermediate_size": intermediate_size}, context=4096)
        return [remedy for remedy in caught.value.remedies if remedy.code == "install_engine"]

    (advice,) = list_advice(2**16)  # It needs both GPUs, and only vLLM splits a model.
    assert "`berth engines install vllm --backend cuda`" in advice
    assert not list_advice(2**18)


def test_vllm_comes_first_unless_beams_are_the_default(plan_here, tmp_path):
    vllm = FakeEngine(tmp_path / "bin", "vllm", version="0.19.0").program
    assert plan_here("cuda", LLAMA_8B, engine_path=vllm).models[0].engine == "vllm"
    (recipe := tmp_path / "r.yaml").write_text("source: ./model\nsampling: {num_beams: 4}")
    assert plan_here("cuda", recipe, engine_path=vllm).models[0].engine == "builtin"
    assert plan_here("cpu", recipe, engine_path=vllm).models[0].engine == "vllm"
    assert plan_here("cuda", recipe, engine_path=vllm, tensor_parallel=2).models[0].engine == "vllm"
    assert berth.plan(recipe, hardware="2xT4").models[0].engine == "vllm"  # one would not hold it


@pytest.mark.parametrize("torch", [None, "cpu", "rocm"])
@pytest.mark.parametrize("config", [WHISPER_LARGE, LLAMA_8B | {"num_hidden_layers": 2}])
def test_gpu_without_matching_pytorch_is_skipped_with_install_advice(plan_here, torch, config):
    result, command = plan_here(torch, config), "pip install --force-reinstall torch`"
    assert replica_devices(result) == [["cpu"]]
    assert codes(result.warnings) == ["cpu_fallback"] and command in result.warnings[0]
    assert codes(result.unused.values()) == ["engine_not_installed"] * 2
    with pytest.raises(InputError, match=command) as caught:
        plan_here(torch, config, device="gpu")
    assert caught.value.code == "no_usable_device"


@pytest.mark.parametrize("options", [{"executor": "cpu"}, {"precision": "int8"}])
def test_cpu_options_keep_the_model_off_the_gpus_without_a_warning(plan_here, options):
    result = plan_here("cuda", WHISPER_LARGE, **options)
    assert replica_devices(result) == [["cpu"]] and not result.warnings
    assert result.unused["cuda:0"].code == "excluded_by_option"


def test_torch_executor_runs_on_the_cpu_in_float32(plan_here):
    (replica,) = plan_here("cpu", WHISPER_LARGE, executor="torch", device="cpu").models[0].replicas
    assert [flag_value(replica, name) for name in ("--executor", "--precision")] == [
        "torch",
        "float32",
    ]


@pytest.mark.parametrize(
    ("torch", "options", "code"),
    [
        (None, {"device": "cpu"}, "engine_not_installed"),
        ("cuda", {"precision": "int8"}, "unsupported_option"),
    ],
)
def test_torch_executor_is_refused_without_pytorch_or_in_int8(plan_here, torch, options, code):
    with pytest.raises(InputError) as caught:
        plan_here(torch, WHISPER_LARGE, executor="torch", **options)
    assert caught.value.code == code


@pytest.mark.parametrize(
    ("hardware", "config", "options", "engine", "backend"),
    [
        ("H100", LLAMA_8B, {}, "vllm", "cuda"),
        ("H100", LLAMA_8B, {"device": "cpu"}, "builtin", "cpu"),
        ("H100", LLAMA_8B | AWQ, {"device": "cpu"}, "builtin", "cpu"),
        ("H100", LLAMA_8B | BITSANDBYTES, {"device": "cpu"}, "vllm", "cpu"),
        ("H100", LLAMA_8B, {"executor": "torch"}, "builtin", "cuda"),
        ("H100", MINILM, {}, "builtin", "cuda"),
        ("H100", MINILM, {"engine_args": "--max-model-len 256"}, "vllm", "cuda"),
        ("P40+128GB-RAM", LLAMA_8B, {}, "builtin", "cuda"),
        ("P40+128GB-RAM", LLAMA_8B, {"engine_args": "--seed 1"}, "vllm", "cpu"),
    ],
)
def test_engine_with_the_highest_priority_is_chosen(
    plan, hardware, config, options, engine, backend
):
    (model,) = plan(hardware, config, **options).models
    assert (model.engine, model.replicas[0].backend) == (engine, backend)


def test_flags_that_do_not_apply_have_no_say_in_the_choice(plan, tmp_path):
    write_config(tmp_path / "model", MINILM)
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("source: ./model\nengine_args: {vllm: --seed 1, llamacpp: -b 512}")
    assert plan("H100", recipe).models[0].engine == "vllm"
    assert plan("H100", recipe, drop_flags="seed").models[0].engine == "builtin"


def test_file_flags_that_options_override_have_no_say_in_the_choice(plan, tmp_path):
    write_config(tmp_path / "model", MINILM)
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("source: ./model\nengine_args: --max-model-len 256 -tp 1")
    assert plan("H100", recipe, context=128).models[0].engine == "vllm"
    assert plan("H100", recipe, context=128, tensor_parallel=1).models[0].engine == "builtin"
    dropped = "max-model-len,tensor-parallel-size"  # the file spells the second one differently
    assert plan("H100", recipe, drop_flags=dropped).models[0].engine == "builtin"


def test_engine_that_cannot_read_the_model_is_refused(refusal, tmp_path):
    gguf = write_dense_gguf(tmp_path / "model.gguf", 4)
    cases = [
        (gguf, "vllm"),
        (LLAMA_8B, "llamacpp"),
        (WHISPER_LARGE, "vllm"),
        (LLAMA_8B | BITSANDBYTES, "builtin"),
    ]
    assert {refusal("H100", model, engine=name).code for model, name in cases} == {
        "unsupported_model"
    }


@pytest.mark.parametrize(
    ("changes", "key", "claim"),
    [
        (
            {"hidden_act": "relu"},
            "hidden_act",
            "can run on vLLM, which implements LlamaForCausalLM",
        ),
        (
            {"model_type": "new", "architectures": ["NewForCausalLM"]},
            "model_type",
            "may run on vLLM",
        ),
        ({"quantization": {"bits": 4}}, "MLX", "may run on vLLM"),
    ],
)
def test_a_refusal_names_the_key_and_the_engine_to_install(plan_here, changes, key, claim):
    config = SMALL_LLAMA | {"architectures": ["LlamaForCausalLM"]} | changes
    for options in ({}, {"engine": "builtin"}, {"executor": "torch"}):
        with pytest.raises(InputError, match=f"(?s){key}.*{claim}.*berth engines install vllm"):
            plan_here("cuda", config, **options)


def test_a_refusal_points_to_an_installed_engine_for_the_format(plan_here, refusal, tmp_path):
    vllm = FakeEngine(tmp_path / "bin", "vllm", version="0.19.0").program
    with pytest.raises(InputError, match=r"Use --engine vllm\.$"):
        plan_here("cuda", SMALL_LLAMA | {"hidden_act": "relu"}, engine="builtin", engine_path=vllm)
    gguf = write_dense_gguf(tmp_path / "model.gguf", 4, family="olmo")
    assert str(refusal("H100", gguf, engine="builtin")).splitlines()[1:] == [
        "It can run on llama.cpp, which implements olmo. Use --engine llamacpp."
    ]


def test_gpu_precision_that_the_gpus_lack_does_not_fall_back_to_the_cpu(refusal):
    error = refusal("2xT4", SMALL_LLAMA, engine="builtin", precision="bfloat16")
    assert error.code == "no_usable_device" and "compute capability" in str(error)


def test_planner_uses_an_engine_that_it_has_never_heard_of(tmp_path):
    class NewAdapter(type(ADAPTERS["vllm"])):
        name = title = "new"

        def supports(self, checkpoint, config, device, install=None):
            return Supported(EnginePriority.PREFERRED, "it is new")

    inventory, installs = assume_installs(load_hardware("2xH100"))
    installs += [replace(each, engine="new") for each in installs if each.engine == "vllm"]
    machine = Machine(inventory, installs, {**ADAPTERS, "new": NewAdapter()})
    checkpoint, config = open_checkpoint(write_config(tmp_path, LLAMA_8B)), DeploymentConfig()
    request = ModelRequest("model", checkpoint, config, ADAPTERS["vllm"])
    result = make_plan([choose_engine_again(request, machine)], machine)
    assert result.models[0].engine == "new" and "because it is new" in result.models[0].reasons[0]
    assert replica_devices(result) == [["cuda:0"], ["cuda:1"]]


def test_engines_are_asked_no_more_often_about_many_equal_gpus(plan, monkeypatch):
    questions, supports = [], EngineAdapter.supports

    def record(*arguments):
        questions.append(arguments)
        return supports(*arguments)

    monkeypatch.setattr(EngineAdapter, "supports", record)
    plan("2xH100", LLAMA_8B)
    count_for_two = len(questions)
    questions.clear()
    plan("64xH100", LLAMA_8B)
    assert len(questions) == count_for_two > 0

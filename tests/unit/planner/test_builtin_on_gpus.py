import importlib.machinery

import pytest

import berth
from berth.engines import discovery
from berth.errors import InputError
from tests.support.drivers import install_nvml, nvidia_card
from tests.support.fake_engine import FakeEngine
from tests.support.full_size import LLAMA_8B, WHISPER_LARGE_V3
from tests.support.plans import GIB, flag, groups
from tests.support.shapes import write_config

LLAMA = {"model_type": "llama", **LLAMA_8B}
WHISPER = {"model_type": "whisper", **WHISPER_LARGE_V3}
VERSIONS = {
    "cpu": "cuda: Optional[str] = None\nhip: Optional[str] = None\nxpu: Optional[str] = None\n",
    "cuda": "__all__ = ['cuda', 'hip']\ncuda: Optional[str] = '13.0'\nhip: Optional[str] = None\n",
    "rocm": "cuda = None\nhip = '6.4.43482'\n",
}


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Plans for this machine, with two A6000s and some build of PyTorch or none."""
    install_nvml(monkeypatch, [nvidia_card("NVIDIA RTX A6000", 49140, 629) for _ in range(2)])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", "")

    def plan(torch, config, **options):
        (tmp_path / "version.py").write_text(VERSIONS.get(torch, ""))
        spec = importlib.machinery.ModuleSpec("torch", None, origin=str(tmp_path / "__init__.py"))
        monkeypatch.setattr(discovery, "find_spec", lambda name: torch and spec)
        model = write_config(tmp_path / "model", config) if isinstance(config, dict) else config
        return berth.plan(model, **options)

    return plan


def test_whisper_gets_a_replica_on_each_selected_gpu(plan):
    placement = plan("3xRTX-A6000", WHISPER, exclude_device="1")
    assert groups(placement) == [["cuda:0"], ["cuda:2"]]
    replica = placement.models[0].replicas[1]
    chosen = [
        flag(replica, name) for name in ("--executor", "--device", "--precision", "--windows")
    ]
    assert (
        chosen == ["torch", "cuda", "float16", "48"] and replica.env["CUDA_VISIBLE_DEVICES"] == "2"
    )
    assert replica.memory.weights_bytes == pytest.approx(2 * 1.543e9, rel=0.01)


@pytest.mark.parametrize(
    ("hardware", "device", "precision"),
    [("MI300X", "cuda", "bfloat16"), ("M4-Max", "mps", "float16"), ("V100", "cuda", "float16")],
)
def test_other_devices(plan, hardware, device, precision):
    (replica,) = plan(hardware, LLAMA, engine="builtin").models[0].replicas
    assert (flag(replica, "--device"), flag(replica, "--precision")) == (device, precision)


def test_a_language_model_where_there_is_no_vllm(here):
    placement = here("cuda", LLAMA)
    assert groups(placement) == [["cuda:0"], ["cuda:1"]] and not placement.warnings
    replica = placement.models[0].replicas[0]
    assert replica.memory.kv_bytes == int(flag(replica, "--kv-tokens")) * 32 * 2 * 8 * 128 * 2
    assert 42 * GIB < replica.memory.total_bytes < replica.devices[0].free_bytes
    assert here("cuda", LLAMA, device="1").models[0].engine == "builtin"


def test_vllm_comes_first_unless_beams_are_the_default(here, tmp_path):
    vllm = FakeEngine(tmp_path / "bin", "vllm", version="0.19.0").program
    assert here("cuda", LLAMA, engine_path=vllm).models[0].engine == "vllm"
    (recipe := tmp_path / "r.yaml").write_text("source: ./model\nsampling: {num_beams: 4}")
    assert here("cuda", recipe, engine_path=vllm).models[0].engine == "builtin"
    assert here("cpu", recipe, engine_path=vllm).models[0].engine == "vllm"
    assert here("cuda", recipe, engine_path=vllm, tensor_parallel=2).models[0].engine == "vllm"
    assert berth.plan(recipe, hardware="2xT4").models[0].engine == "vllm"  # one would not hold it


@pytest.mark.parametrize("torch", [None, "cpu", "rocm"])
@pytest.mark.parametrize("config", [WHISPER, LLAMA | {"num_hidden_layers": 2}])
def test_a_gpu_without_its_pytorch_gets_the_command(here, torch, config):
    placement, command = here(torch, config), "pip install --force-reinstall torch`"
    assert groups(placement) == [["cpu"]]
    assert "RUNS ON THE CPU" in placement.warnings[0] and command in placement.warnings[0]
    with pytest.raises(InputError, match=command):
        here(torch, config, device="gpu")


def test_options_that_choose_the_executor(here):
    for options in ({"executor": "cpu"}, {"precision": "int8"}):
        placement = here("cuda", WHISPER, **options)
        assert groups(placement) == [["cpu"]] and "is for a CPU" in placement.unused["cuda:0"]
    (replica,) = here("cpu", WHISPER, executor="torch", device="cpu").models[0].replicas
    assert (flag(replica, "--executor"), flag(replica, "--precision")) == ("torch", "float32")
    with pytest.raises(InputError, match="needs PyTorch"):
        here(None, WHISPER, executor="torch", device="cpu")
    with pytest.raises(InputError, match="under PyTorch it is"):
        here("cuda", WHISPER, executor="torch", precision="int8")

"""Explaining an engine's exit."""

import pytest

from berth.engines.base import FailureDiagnosis, describe_exit
from berth.engines.registry import ADAPTERS
from tests.support.adapters import CPU, gpu, make_install, make_plan


def diagnose(engine, status, *log_lines, devices=(CPU,)):
    return ADAPTERS[engine].diagnose(make_plan(make_install(engine), devices), status, log_lines)


@pytest.mark.parametrize("engine", ADAPTERS)
def test_every_engine_recognizes_the_common_failures(engine):
    assert "out of memory" in diagnose(engine, 1, "std::bad_alloc").cause
    assert "lack of memory" in diagnose(engine, 137).cause
    assert diagnose(engine, 1, "Address already in use").is_port_conflict
    assert diagnose(engine, 1, "goodbye") == FailureDiagnosis(None)


@pytest.mark.parametrize(
    ("engine", "line", "advice"),
    [
        ("vllm", "the estimated maximum model length is 9", "--context"),
        ("vllm", "GatedRepoError", "HF_TOKEN"),
        ("llamacpp", "unknown model architecture: 'x'", "Update llama.cpp"),
    ],
)
def test_an_engines_own_messages_get_its_own_advice(engine, line, advice):
    assert advice in diagnose(engine, 1, line).cause
    assert diagnose("builtin", 1, line).cause is None


def test_vllms_routine_log_lines_do_not_hide_the_cause():
    log = ["config: trust_remote_code=False", "using nccl==2.27", "No space left on device"]
    assert "disk" in diagnose("vllm", 1, *log).cause


def test_only_the_builtin_engines_status_2_means_bad_input():
    assert [name for name in ADAPTERS if diagnose(name, 2).is_bad_input] == ["builtin"]
    assert not diagnose("builtin", 2, "Address already in use").is_bad_input


def test_llamacpp_on_several_devices_suggests_one():
    devices = [gpu(index=2), gpu(index=3)]
    assert diagnose("llamacpp", 1, devices=devices).cause.endswith("--device cuda:2")
    assert diagnose("vllm", 1, devices=devices).cause is None


def test_an_exit_status_is_told_apart_from_a_signal():
    assert [describe_exit(status) for status in (3, 137)] == ["exited with status 3", "was killed"]
    assert "signal" in describe_exit(139)

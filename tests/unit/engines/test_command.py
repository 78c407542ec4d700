"""The commands and environments that start each engine."""

import socket
from dataclasses import replace

import pytest

from berth.engines.base import PlacementGroupSpec
from berth.engines.registry import ADAPTERS
from berth.errors import InputError
from berth.protocol.chat_template import ChatTemplateInfo
from berth.protocol.reasoning import REASONING_FORMATS
from berth.protocol.thinking import ThinkingControls
from berth.utils.units import GIB
from tests.support.adapters import gpu, make_install, make_plan, make_served
from tests.support.tools import TEMPLATES

VLLM = ADAPTERS["vllm"]
VLLM_INSTALL = make_install("vllm", version=(0, 19, 0))


@pytest.mark.parametrize(
    ("template", "parser"),
    [("hermes", "hermes"), ("llama", "llama3_json"), ("mistral", "mistral"), ("none", None)],
)
def test_vllms_parsers_follow_the_chat_template(llama, template, parser):
    def command(engine_args="", **fields):
        served = make_served(llama, TEMPLATES[template], **fields)
        plan = make_plan(VLLM_INSTALL, [gpu()], engine_args)
        return " ".join(VLLM.build_command(served, plan, {}).command)

    assert (f"--tool-call-parser {parser} --enable-auto-tool-choice" in command()) == bool(parser)
    assert "--reasoning-parser" not in command() + command(splits_reasoning=True)
    assert command("--tool-call-parser pythonic").count("--tool-call-parser") == 1


@pytest.mark.parametrize(
    ("version", "cpus", "binding"),
    [((0, 11, 0), (), "all"), ((0, 11, 1), (), "nobind"), ((0, 11, 1), (4, 5, 6), "4-6")],
)
def test_vllm_on_a_cpu_is_bound_as_its_version_allows(llama, version, cpus, binding):
    plan = make_plan(make_install("vllm", "cpu", version=version), cpus=cpus)
    launch = VLLM.build_command(make_served(llama), plan, {})
    assert launch.env["VLLM_CPU_OMP_THREADS_BIND"] == binding


@pytest.mark.parametrize(("num_nodes", "executor"), [(1, "mp"), (2, "ray")])
def test_vllm_uses_ray_only_across_nodes(llama, num_nodes, executor):
    group = PlacementGroupSpec(({"GPU": 1},) * num_nodes, (), 0, 1)
    plan = make_plan(VLLM_INSTALL, [gpu()], placement_group=group)
    launch = VLLM.build_command(make_served(llama), plan, {})
    assert f"--distributed-executor-backend {executor}" in " ".join(launch.command)
    assert ("CUDA_VISIBLE_DEVICES" in launch.env) == (num_nodes == 1)


@pytest.mark.parametrize(
    ("variable", "value", "replacement"),
    [
        ("NCCL_SOCKET_IFNAME", "eth", None),
        ("NCCL_SOCKET_IFNAME", "^ib", None),
        ("NCCL_SOCKET_IFNAME", "=eth", "lo"),
        ("GLOO_SOCKET_IFNAME", "eth0", None),
        ("GLOO_SOCKET_IFNAME", "eth0,ib0", "lo"),
    ],
)
def test_a_missing_interface_becomes_loopback(llama, monkeypatch, variable, value, replacement):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    plan = make_plan(VLLM_INSTALL, [gpu()])
    launch = VLLM.build_command(make_served(llama), plan, {variable: value})
    assert launch.env.get(variable) == replacement and bool(launch.warnings) == bool(replacement)


def test_vllm_refuses_a_model_name_that_looks_like_a_flag(llama):
    with pytest.raises(InputError) as error:
        VLLM.build_command(make_served(llama, names=("a", "--b")), make_plan(VLLM_INSTALL), {})
    assert error.value.code == "invalid_model_name"


def test_llamacpp_counts_devices_from_zero_behind_a_mask(gguf):
    install = make_install("llamacpp", device_names={"CUDA0": "cuda:0", "CUDA1": "cuda:1"})
    plan = make_plan(install, [gpu(index=1)])
    launch = ADAPTERS["llamacpp"].build_command(make_served(gguf), plan, {})
    assert "--device CUDA0" in " ".join(launch.command) and launch.notes
    assert launch.env["CUDA_VISIBLE_DEVICES"] == "1"


@pytest.mark.parametrize(("spare_gib", "limit"), [(64, None), (3, "1536")])
def test_llamacpps_prompt_cache_takes_at_most_half_of_spare_memory(gguf, spare_gib, limit):
    plan = make_plan(make_install("llamacpp", "cpu"), spare_host_bytes=spare_gib * GIB)
    launch = ADAPTERS["llamacpp"].build_command(make_served(gguf), plan, {})
    assert launch.env.get("LLAMA_ARG_CACHE_RAM") == limit


@pytest.mark.parametrize(
    ("engine", "flag"), [("vllm", "--disable-log-stats"), ("llamacpp", "--no-slots")]
)
def test_a_flag_can_hide_an_engines_progress(engine, flag):
    assert ADAPTERS[engine].reports_progress(make_plan(make_install(engine)))
    assert not ADAPTERS[engine].reports_progress(make_plan(make_install(engine), engine_args=flag))


@pytest.mark.parametrize(
    ("can_think", "reasoning", "default"),
    [
        *[(False, None, "none"), (True, "think", "none"), (True, "seed_oss", "none")],
        *[(True, "harmony", "deepseek"), (True, None, "deepseek")],
    ],
)
def test_llama_server_leaves_only_plain_tags_in_the_content(llama, can_think, reasoning, default):
    template = ChatTemplateInfo(
        thinking=ThinkingControls(can_think=can_think),
        reasoning_format=next((f for f in REASONING_FORMATS if f.name == reasoning), None),
    )

    def read_variable(engine_args="", **fields):
        served = replace(make_served(llama, **fields), template=template)
        plan = make_plan(make_install("llamacpp"), engine_args=engine_args)
        return ADAPTERS["llamacpp"].build_command(served, plan, {}).env.get("LLAMA_ARG_THINK")

    assert read_variable() == default
    assert read_variable(splits_reasoning=True) == "deepseek"
    assert read_variable("--reasoning-format none") is None

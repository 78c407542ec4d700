"""The public Python names, the entry points, and the built-in engine's command line."""

import contextlib
import inspect
import logging
import os
import pkgutil
import subprocess
import sys
from importlib.metadata import distribution

import pytest

import berth
import berth.ray
from berth.errors import BerthError, InputError
from tests.released.harness import find_free_port, load_data, request, wait_until

RELEASED = load_data("python")


def assert_has_members(kind, result):
    assert [name for name in RELEASED["members"][kind] if not hasattr(result, name)] == []


def test_packages_export_the_released_names():
    assert {"devices", "nodes", "plan", "serve"} <= set(berth.__all__)
    ray_names = {"LLMConfig", "ModelLoadingConfig", "build_app", "build_openai_app"}
    assert ray_names <= set(berth.ray.__all__)


@pytest.mark.parametrize(("import_path", "released"), RELEASED["signatures"].items())
def test_function_keeps_its_parameters(import_path, released):
    expected = inspect.signature(eval(f"lambda {released}: None")).parameters
    actual = inspect.signature(pkgutil.resolve_name(import_path)).parameters
    for name, parameter in expected.items():
        assert (actual[name].kind, actual[name].default) == (parameter.kind, parameter.default)
    for name in actual.keys() - expected.keys():
        assert actual[name].default is not inspect.Parameter.empty


def test_errors_have_their_exit_statuses():
    assert issubclass(InputError, BerthError)
    assert (BerthError("a").exit_status, InputError("a").exit_status) == (1, 2)


def test_unknown_option_raises_type_error(files):
    with pytest.raises(TypeError, match="no_such_option"):
        berth.plan(files / "llama", no_such_option=1)


def test_inventory_has_the_released_members():
    assert_has_members("inventory", berth.devices())


def test_plan_has_the_released_members(files):
    plan = berth.plan(files / "llama", name="my-model", hardware="H100", engine_version="0.11.0")
    assert_has_members("plan", plan)
    assert "my-model" in str(plan)


def test_server_has_the_released_members_and_logs_to_berth(smollm, caplog):
    caplog.set_level(logging.INFO, "berth")
    with berth.serve(smollm, name=["a", "b"], port=0, device="cpu", on_demand=True) as server:
        assert_has_members("server", server)
        assert (server.url, server.grpc_port) == (f"http://127.0.0.1:{server.ports[0]}", None)
        assert server.plan.to_json()["models"][0]["name"] == "a"
        assert request(f"{server.url}/v1/models/b")[0] == 200
    assert any(record.name.partition(".")[0] == "berth" for record in caplog.records)


def test_llm_config_keeps_its_fields():
    config = berth.ray.LLMConfig(
        model_loading_config={"model_id": "org/model"}, llm_engine="vLLM", log_engine_metrics=True
    )
    assert config.model_id == "org/model"
    assert config.model_loading_config == berth.ray.ModelLoadingConfig(model_id="org/model")
    assert config.model_loading_config.model_source is None
    for name, default in RELEASED["llm_config_defaults"].items():
        assert getattr(config, name) == default


def test_package_declares_its_entry_points_and_extras():
    package = distribution("berth")
    entry_points = {(each.group, each.name): each for each in package.entry_points}
    for group, target in [
        ("console_scripts", "berth.__main__:main"),
        ("vllm.general_plugins", "berth.ray.vllm_plugin:register"),
    ]:
        assert entry_points[group, "berth"].value == target
        assert callable(entry_points[group, "berth"].load())
    assert {"gpu", "ray"} <= set(package.metadata.get_all("Provides-Extra"))


def test_vllm_plugin_imports_no_large_library():
    script = "import sys, berth.ray.vllm_plugin as plugin; plugin.register(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "berth.ray" in modules
    assert {"ray", "torch", "numpy", "pydantic"}.isdisjoint(modules)


def build_engine_command(folder, port):
    arguments = (
        f"--precision int8 --executor cpu --device cpu --port {port} --threads 1 --context 512 "
        "--kv-tokens 2048 --split-reasoning --no-speculation"
    )
    return [sys.executable, "-m", "berth.inference", str(folder), *arguments.split()]


def test_engine_process_starts_from_the_released_arguments(smollm, weight_cache):
    def is_healthy():
        assert engine.poll() is None
        with contextlib.suppress(ConnectionError):
            return request(f"http://127.0.0.1:{port}/health")[0] == 200

    port, env = find_free_port(), os.environ | {"BERTH_WEIGHT_CACHE": str(weight_cache)}
    with subprocess.Popen(build_engine_command(smollm, port), env=env) as engine:
        try:
            assert wait_until(is_healthy)
        finally:
            engine.kill()


def test_engine_process_accepts_windows(tmp_path):
    command = [*build_engine_command(tmp_path / "absent", 0), "--windows", "2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    # It gets past its arguments, as far as looking for the model.
    assert result.returncode == 2 and str(tmp_path / "absent") in result.stderr

"""The steps from a `ServeConfig` to a plan with commands."""

import pytest

import berth
from berth.checkpoints.store import ModelStore
from berth.config.serve_config import read_serve_config
from berth.controller import prepare
from berth.engines.discovery import assume_installs
from berth.engines.registry import ADAPTERS
from berth.errors import InputError
from berth.hardware.hardware_file import load_hardware
from berth.planner.inputs import Machine
from berth.planner.planning import make_plan
from tests.support.plans import SMALL_LLAMA, WHISPER_LARGE, codes, flag_value
from tests.support.shapes import write_config


@pytest.fixture
def model(tmp_path):
    return write_config(tmp_path / "model", SMALL_LLAMA)


@pytest.fixture
def machine():
    return Machine(*assume_installs(load_hardware("2xH100")), ADAPTERS)


def configure(path, machine, **options):
    config = read_serve_config([str(path)], (), options)
    checkpoints = [prepare.resolve_checkpoint(recipe) for recipe in config.recipes]
    (resolved,) = prepare.configure_models(config, checkpoints, [machine], is_local=False)
    return resolved


def test_resolved_model_has_its_engine_and_the_settings_that_flags_gave(model, machine):
    request = configure(model, machine, engine_args="-tp 2 --max-model-len 1024 --seed 1").request
    assert request.engine is ADAPTERS["vllm"]
    assert (request.config.tensor_parallel, request.config.context) == (2, 1024)
    assert request.config.engine_args.words() == ["--seed", "1"]


def test_context_option_does_not_apply_to_a_speech_model(tmp_path, machine):
    whisper = write_config(tmp_path, WHISPER_LARGE)
    assert configure(whisper, machine, context="8k").request.config.context is None


def test_commands_are_added_after_planning(model, machine):
    resolved = configure(model, machine, context=1024)
    plan = make_plan([resolved.request], machine)
    prepared = prepare.build_commands([resolved], plan, machine.installs)
    assert not plan.models[0].replicas[0].command
    assert flag_value(prepared.models[0].replicas[0], "--max-model-len") == "1024"
    assert prepared.served == (resolved.served,)


def test_unsafe_flag_in_a_file_is_refused_unless_trusted_or_dropped(model, machine, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"source: {model}\nengine_args: --trust-remote-code")
    with pytest.raises(InputError) as caught:
        configure(recipe, machine)
    assert caught.value.code == "untrusted_file"
    assert configure(recipe, machine, trust_files=True).request.config.engine_args
    assert not configure(recipe, machine, drop_flags="trust-remote-code").request.config.engine_args


def test_autoscaling_without_ray_gives_the_minimum_and_a_warning(model):
    plan = berth.plan(model, hardware="4xH100", min_replicas=2, max_replicas=4)
    assert len(plan.models[0].replicas) == 2 and codes(plan.warnings) == ["autoscaling_needs_ray"]


def test_only_complete_touches_the_weights(model, monkeypatch):
    pulled = []
    monkeypatch.setattr(ModelStore, "pull", lambda _, each, **options: pulled.append(each.path))
    plan = berth.plan(model, hardware="H100")
    plan.complete(remote=True)
    assert not pulled
    plan.complete(remote=False)
    assert pulled == [model]

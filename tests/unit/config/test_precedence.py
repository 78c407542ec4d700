import pytest

from berth.config.options import OPTIONS
from berth.config.precedence import (
    Priority,
    Setting,
    make_config_source,
    merge_settings,
    read_deployment_config,
)
from berth.errors import InputError


def merge(**options_by_priority):
    """Merge sources given as `recipe={"context": "1k"}`, and return the values and warnings."""
    sources = [
        make_config_source(
            Priority[name.upper()],
            {key: Setting(OPTIONS[key].syntax.parse(key, v), name) for key, v in options.items()},
        )
        for name, options in options_by_priority.items()
    ]
    settings, warnings = merge_settings(sources)
    return {key: setting.value for key, setting in settings.items()}, warnings


def test_command_line_beats_a_variable_under_either_spelling():
    environ = {"BERTH_CONTEXT": "1k", "BERTH_REPLICAS": "2", "BERTH_DEVICE": "0, 2"}
    config = read_deployment_config({"ctx_size": "32K", "replicas": "auto"}, environ)
    assert (config.context, config.replicas, config.devices) == (32768, None, ("0", "2"))


def test_overridden_variable_is_not_validated():
    assert read_deployment_config({"threads": 2}, {"BERTH_THREADS": "many"}).threads == 2


def test_engine_flags_from_a_variable_and_the_command_line_are_both_kept():
    config = read_deployment_config({"engine_args": "-b 2"}, {"BERTH_ENGINE_ARGS": "-ub 1"})
    origins = [(flag.name, flag.origin) for flag in config.engine_args.items]
    assert origins == [("-ub", "BERTH_ENGINE_ARGS"), ("-b", "--engine-args")]


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"llamacpp": "vulkan"}, {"engine": "llamacpp", "backend": "vulkan"}),
        ({"llamacpp": "system"}, {"engine": "llamacpp", "backend": None}),
        ({"llamacpp": "auto"}, {"engine": None, "backend": None}),
        ({"llamacpp_device": "0,1"}, {"engine": "llamacpp", "devices": ("0", "1"), "spread": True}),
        ({"llamacpp_args": "-b 1"}, {"engine": "llamacpp"}),
        ({"ctx_size": 0}, {"engine": None, "context": None, "own_context": True}),
        ({"ctx_size": -1}, {"context": None, "own_context": False}),
    ],
)
def test_lemonade_alias_sets_the_options_it_stands_for(keywords, expected):
    config = read_deployment_config(keywords, {})
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.parametrize(
    "keywords",
    [
        {"engine": "vllm", "llamacpp": "vulkan"},
        {"device": "0", "llamacpp_device": "1"},
        {"min_replicas": 2},
        {"replicas": 2, "max_replicas": 3},
    ],
)
def test_conflicting_options_are_refused(keywords):
    with pytest.raises(InputError) as raised:
        read_deployment_config(keywords, {})
    assert raised.value.code == "conflicting_options"


def test_exclusions_add_up():
    values, _ = merge(deployment={"exclude_device": "0"}, command_line={"exclude_device": "1"})
    assert values == {"exclude_device": ("0", "1")}


def test_fixed_replicas_and_autoscaling_replace_each_other():
    fixed, scaling = {"replicas": 2}, {"min_replicas": 1, "max_replicas": 4}
    assert merge(deployment=scaling, command_line=fixed)[0] == fixed
    assert merge(deployment=fixed, command_line=scaling)[0] == scaling


def test_recipe_backend_is_a_preference_unless_it_is_cpu():
    assert merge(recipe={"backend": "rocm"})[0] == {"preferred_backend": "rocm"}
    assert merge(recipe={"backend": "cpu"})[0] == {"backend": "cpu"}


def test_exclusion_overrides_recipe_devices_but_narrows_deployment_devices():
    values, warnings = merge(recipe={"device": "0"}, command_line={"exclude_device": "0"})
    assert "device" not in values and len(warnings) == 1
    values, warnings = merge(deployment={"device": "0,1"}, command_line={"exclude_device": "0"})
    assert (values["device"], warnings) == (("0", "1"), [])


@pytest.mark.parametrize(
    ("device", "backend", "is_kept"),
    [
        ("Vulkan1", "vulkan", True),
        ("1", "cuda", True),
        ("cuda:1", "rocm", False),
        ("1", "cpu", False),
    ],
)
def test_deployment_devices_are_kept_if_the_chosen_backend_reaches_them(device, backend, is_kept):
    values, _ = merge(deployment={"device": device}, command_line={"backend": backend})
    assert ("device" in values) == is_kept


def test_new_device_list_is_not_spread():
    values, _ = merge(environment={"llamacpp_device": "0,1"}, command_line={"device": "2,3"})
    assert "spread" not in values

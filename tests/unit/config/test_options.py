import pytest

from berth.config.flags import Flags
from berth.config.options import read_deployment_config
from berth.errors import InputError


def test_the_command_line_beats_a_variable_under_either_spelling():
    environ = {"BERTH_CONTEXT": "1k", "BERTH_REPLICAS": "2", "BERTH_DEVICE": "0, 2"}
    runtime = read_deployment_config({"ctx_size": "32K", "replicas": "auto"}, environ)
    assert (runtime.context, runtime.replicas, runtime.devices) == (32768, None, ("0", "2"))


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"device": " "}, "--device is empty"),
        ({"replicas": "0"}, "from 1 to"),
        ({"replicas": True}, "whole number"),
        ({"engine": "ollama"}, "auto, builtin, vllm or llamacpp"),
        ({"engine": "vllm", "llamacpp": "vulkan"}, "contradicts --engine vllm"),
        ({"device": "0", "llamacpp_device": "1"}, "one setting"),
        ({"engine_args": "--x 'open"}, "cannot be split"),
    ],
)
def test_bad_options(given, problem):
    with pytest.raises(InputError, match=problem):
        read_deployment_config(given, {})


def test_flags_keep_negative_numbers_and_quoted_json():
    flags = Flags.parse("""--seed -1 --kwargs '{"a": "-b"}' --ctx_size=2K --range 1 -2 -v""")
    assert flags.words()[:6] == ["--seed", "-1", "--kwargs", '{"a": "-b"}', "--ctx_size", "2K"]
    assert (flags.count("--ctx-size"), flags.find("--range").values) == (2048, ("1", "-2"))

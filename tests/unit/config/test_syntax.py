import pytest

from berth.config.options import OPTIONS
from berth.errors import InputError


def parse(key, written):
    return OPTIONS[key].syntax.parse("the label", written)


@pytest.mark.parametrize(
    ("key", "written", "expected"),
    [
        ("context", 8192, 8192),
        ("context", " 8 K ", 8192),
        ("context", "8,192", 8192),
        ("context", "8192.0", 8192),
        ("context", "Auto", None),
        ("max_body_bytes", "64MiB", 64 * 2**20),
        ("max_body_bytes", "64m", 64 * 2**20),
        ("max_body_bytes", "64 MB", 64 * 10**6),
        ("max_body_bytes", "1.5G", 3 * 2**29),
        ("max_body_bytes", "1,048,576", 2**20),
        ("max_body_bytes", 2048, 2048),
        ("idle_seconds", "1.5s", 1.5),
        ("pinned", " Yes ", True),
        ("pinned", "off", False),
        ("pinned", 0, False),
        ("max_audio_seconds", "1.5s", 1.5),
        ("max_messages", "2k", 2048),
        ("engine", "llama.cpp", "llamacpp"),
        ("engine", "Built-in", "builtin"),
        ("device", ["0, 2", "cuda:3"], ("0", "2", "cuda:3")),
        ("device", range(2), ("0", "1")),
        ("device", "auto", ()),
        ("port", ["6001-6003", 6001], (6001, 6002, 6003)),
        ("grpc_port", "OFF", "off"),
        ("grpc_port", "0", 0),
        ("drop_flags", "--top-k, ub", ("top-k", "ub")),
        ("allow_origin", "https://App.example/", ("https://app.example",)),
        ("api_key", "one\n\n two\none", ("one", "two")),
        ("ray", "auto", "auto"),
    ],
)
def test_valid_value_is_parsed(key, written, expected):
    assert parse(key, written) == expected


@pytest.mark.parametrize(
    ("key", "written"),
    [
        ("replicas", "0"),
        ("replicas", True),
        ("replicas", "1.5"),
        ("max_body_bytes", "1023"),
        ("max_body_bytes", "-1MiB"),
        ("max_body_bytes", "1e9"),
        ("max_body_bytes", "1,5G"),
        ("max_body_bytes", "auto"),
        ("idle_seconds", "0"),
        ("idle_seconds", "nan"),
        ("pinned", "maybe"),
        ("pinned", "y"),
        ("max_json_depth", "3"),
        ("max_json_depth", "201"),
        ("engine", "ollama"),
        ("device", " "),
        ("port", "1-300"),
        ("port", "65536"),
        ("grpc_port", "65536"),
        ("host", ""),
    ],
)
def test_invalid_value_is_refused_under_its_label(key, written):
    with pytest.raises(InputError, match="the label") as raised:
        parse(key, written)
    assert raised.value.code == "invalid_value"


@pytest.mark.parametrize(
    ("key", "written", "problem"),
    [
        ("engine", "ollama", "auto, builtin, vllm or llamacpp"),
        ("replicas", "0", "whole number from 1 to"),
        ("device", " ", "is empty"),
    ],
)
def test_error_says_what_is_wrong(key, written, problem):
    with pytest.raises(InputError, match=problem):
        parse(key, written)


@pytest.mark.parametrize(("key", "written"), [("api_key", "secr\xe9t"), ("admin_key", "secr\net")])
def test_error_does_not_repeat_a_key(key, written):
    with pytest.raises(InputError) as raised:
        parse(key, written)
    assert "secr" not in str(raised.value) and raised.value.__cause__ is None

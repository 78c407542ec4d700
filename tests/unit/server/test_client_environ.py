"""The variables with which `berth run`'s command finds the server."""

from types import SimpleNamespace

import pytest

from berth.config.settings import ServerConfig
from berth.server.client_environ import build_client_environ

URL = "http://127.0.0.1:9000"


def build(environ, keys=(), url=URL):
    tasks = {"vectors": "embedding", "chat": "text", "other": "text"}
    served = [
        SimpleNamespace(names=(name,), checkpoint=SimpleNamespace(shape=SimpleNamespace(task=task)))
        for name, task in tasks.items()
    ]
    plan = SimpleNamespace(served=served, models=[SimpleNamespace(context=32768)] * len(served))
    config = SimpleNamespace(environ=environ, server=ServerConfig(api_key=keys))
    return build_client_environ(config, url, plan)


def test_each_client_gets_the_address_the_key_and_a_text_model():
    theirs = {"ANTHROPIC_AUTH_TOKEN": "theirs", "ANTHROPIC_MODEL": "claude-opus"}
    environ = build(theirs | {"ANTHROPIC_DEFAULT_HAIKU_MODEL": "other"}, keys=("k",))
    assert (environ["ANTHROPIC_BASE_URL"], environ["OLLAMA_HOST"]) == (URL, URL)
    names = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OLLAMA_API_KEY")
    assert {environ[name] for name in names} == {"k"}
    assert (environ["ANTHROPIC_MODEL"], environ["ANTHROPIC_DEFAULT_HAIKU_MODEL"]) == (
        "chat",
        "other",
    )


@pytest.mark.parametrize(
    ("given", "upper", "lower"),
    [
        ({}, "127.0.0.1", "127.0.0.1"),
        ({"no_proxy": ".corp,"}, ".corp,127.0.0.1", ".corp,127.0.0.1"),
        ({"NO_PROXY": "a", "no_proxy": "b, 127.0.0.1"}, "a,127.0.0.1", "b, 127.0.0.1"),
        ({"NO_PROXY": "*"}, "*", "*"),
    ],
)
def test_the_address_joins_both_spellings_of_no_proxy(given, upper, lower):
    environ = build(given)
    assert (environ["NO_PROXY"], environ["no_proxy"]) == (upper, lower)

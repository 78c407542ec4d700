"""What `berth run` tells Claude Code about the context of its model."""

from types import SimpleNamespace

import pytest

from berth.config.settings import ServerConfig
from berth.server.client_environ import build_client_environ

CONTEXTS = {"large": 65536, "small": 32768}


@pytest.mark.parametrize(
    ("given", "context", "output"),
    [
        ({}, "65536", "16384"),
        ({"CLAUDE_CODE_MAX_OUTPUT_TOKENS": "9000"}, "65536", "9000"),
        ({"ANTHROPIC_MODEL": "small"}, None, None),
    ],
)
def test_only_a_context_that_leaves_room_to_work_is_announced(given, context, output):
    checkpoint = SimpleNamespace(shape=SimpleNamespace(task="text"))
    plan = SimpleNamespace(
        served=[SimpleNamespace(names=(name,), checkpoint=checkpoint) for name in CONTEXTS],
        models=[SimpleNamespace(context=tokens) for tokens in CONTEXTS.values()],
    )
    config = SimpleNamespace(environ=given, server=ServerConfig())
    environ = build_client_environ(config, "http://127.0.0.1:9000", plan)
    assert environ.get("CLAUDE_CODE_MAX_CONTEXT_TOKENS") == context
    assert environ.get("CLAUDE_CODE_MAX_OUTPUT_TOKENS") == output

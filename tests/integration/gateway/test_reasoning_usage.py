"""The built-in engine's count of reasoning tokens."""

import pytest

from tests.support.scripted_model import REASONING


@pytest.mark.parametrize(("max_tokens", "expected"), [(3, 3), (9, REASONING.index("</think>") + 1)])
def test_usage_counts_the_tokens_through_the_end_of_the_reasoning(
    agent_server, max_tokens, expected
):
    create = agent_server.client.chat.completions.create
    messages = [{"role": "user", "content": "Think first."}]
    fields = {"model": "builtin", "messages": messages, "max_tokens": max_tokens, "temperature": 0}
    *_, last_chunk = create(**fields, stream=True, stream_options={"include_usage": True})
    for usage in (create(**fields).usage, last_chunk.usage):
        assert usage.completion_tokens_details.reasoning_tokens == expected

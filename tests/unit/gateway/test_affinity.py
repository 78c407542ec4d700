"""Which requests count as continuing an earlier one."""

from berth.gateway.affinity import hash_prefixes
from berth.protocol.requests import ChatRequest, CompletionRequest


def hash_chat(*texts, **fields):
    messages = [{"role": "user", "content": text} for text in texts]
    return hash_prefixes(ChatRequest(messages=messages, **fields))


def hash_prompt(prompt):
    return hash_prefixes(CompletionRequest(prompt=prompt))


def test_a_conversation_is_a_prefix_only_of_its_continuation():
    whole = hash_chat("rules", "one")[-1]
    assert whole in hash_chat("rules", "one", "more")
    assert whole not in hash_chat("rules", "two")


def test_a_prompt_is_a_prefix_only_of_its_continuation():
    whole = hash_prompt("r" * 200 + "a" * 100)[-1]
    assert whole in hash_prompt("r" * 200 + "a" * 900)
    assert whole not in hash_prompt("r" * 900)
    assert hash_prompt(list(range(40)))[-1] in hash_prompt(list(range(90)))


def test_prompts_with_different_salts_share_no_prefix():
    assert set(hash_chat("a", "b")).isdisjoint(hash_chat("a", "b", cache_salt="mine"))

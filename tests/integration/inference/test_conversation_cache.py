"""A served hybrid model resumes a conversation, although its template drops earlier thoughts."""

import shutil

import pytest

from tests.support.checkpoints import edit_json
from tests.support.servers import run_server

THINKING_TEMPLATE = """\
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
<think>
{% endif %}"""
SYSTEM = (
    "You are a careful assistant. Answer in a sentence or two, and say when you are unsure. " * 5
)


@pytest.fixture(params=["plain", pytest.param("Qwen3.5-4B", marks=pytest.mark.reference_data)])
def client(request, random_checkpoint, tmp_path):
    template = THINKING_TEMPLATE
    if request.param != "plain":
        folder = request.getfixturevalue("reference_data") / "templates"
        template = (folder / f"lcpp-{request.param}.jinja").read_text()
    model = shutil.copytree(random_checkpoint("qwen3_5"), tmp_path / "hybrid")
    edit_json(model / "config.json", max_position_embeddings=4096)
    edit_json(model / "tokenizer_config.json", chat_template=template)
    with run_server(model, "--name", "hybrid", "--precision", "float32") as server:
        yield server.client


def ask(client, messages, **fields):
    """Return a reply that is all thoughts, since random weights never close them."""
    options = {"model": "hybrid", "temperature": 0, "max_tokens": 48, "logprobs": True}
    extra = {"ignore_eos": True, **fields}
    return client.chat.completions.create(messages=messages, **options, extra_body=extra)


def test_ten_turns_come_mostly_from_the_cache_and_get_the_same_answers(client):
    messages, usages = [{"role": "system", "content": SYSTEM}], []
    for turn in range(10):
        messages.append({"role": "user", "content": f"What is the use of tool number {turn}?"})
        reply = ask(client, messages)
        usages.append(reply.usage)
        if turn in (1, 9):
            uncached = ask(client, messages, cache_salt=f"turn {turn}")
            assert uncached.usage.prompt_tokens_details.cached_tokens == 0
            assert uncached.choices[0].logprobs == reply.choices[0].logprobs
        answer = f"Tool number {turn} tightens the bolts of that size, and nothing else."
        messages.append({"role": "assistant", "content": answer, "reasoning_content": "Bolts?"})

    num_cached = [usage.prompt_tokens_details.cached_tokens for usage in usages]
    num_tokens = [usage.prompt_tokens for usage in usages]
    assert num_cached[1:] == [(length - 8) // 16 * 16 for length in num_tokens[:-1]]
    assert sum(num_cached) > 0.8 * sum(num_tokens)

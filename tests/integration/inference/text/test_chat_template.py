"""Finding, rendering and sandboxing chat templates."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from berth.checkpoints.store import open_checkpoint
from berth.inference.text.chat_template import ChatTemplate
from berth.protocol.errors import ApiError
from tests.support.servers import wait_until

HELLO = [{"role": "user", "content": "<é> {{ 1 + 1 }}"}]
ENDLESS_LOOP = "{% for a in range(10**5) %}{% for b in range(10**5) %}{% endfor %}{% endfor %}"


def load_template(folder):
    checkpoint = open_checkpoint(folder)
    return ChatTemplate(checkpoint.chat_templates, checkpoint.special_tokens)


def write_template(folder, source, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": source, **settings}))
    return load_template(folder)


def test_a_real_template_renders_as_in_transformers(smollm):
    from transformers import AutoTokenizer

    messages = [*HELLO, {"role": "assistant", "content": "Yes."}, *HELLO]
    reference = AutoTokenizer.from_pretrained(smollm)
    expected = reference.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert load_template(smollm).render(messages) == expected


def test_templates_can_use_the_helpers_that_transformers_provides(folder):
    source = (
        "{{ bos_token }}{% for m in messages * 2 %}\n  {% generation %}{{ m.content | tojson }}"
        "{% endgeneration %}{% break %}{% endfor %}{{ strftime_now('%Y') | length }}"
    )
    prompt = write_template(folder, source, bos_token={"content": "<s>"}).render(HELLO)
    assert prompt == '<s>"<é> {{ 1 + 1 }}"4'


def test_a_jinja_file_overrides_the_templates_in_the_tokenizer_config(folder):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "listed"}]
    assert write_template(folder, named).render(HELLO) == "listed"
    (folder / "chat_template.jinja").write_bytes("a\r\nb\r\n".encode("utf-8-sig"))
    assert load_template(folder).render(HELLO) == "a\nb"


def test_the_developer_role_becomes_system_in_a_template_that_lacks_it(folder):
    messages = [{"role": "developer", "content": ""}]
    assert write_template(folder, "{{ messages[0].role }}").render(messages) == "system"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        (ENDLESS_LOOP, "takes too long"),
        ("{{ messages | length + 9 ** (9 ** 9) }}", "takes too long"),
        ("{{ messages[0].role * 10**9 }}", "too much memory"),
        ("{{ messages[0].role * 10**6 }}", "writes too much"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% include 'tokenizer_config.json' %}", "no loader"),
        (None, "no chat template"),
        ("", "no chat template"),
        ("{% for %}", "tokenizer_config.json does not compile"),
        ("{% break %}", "does not compile"),
    ],
)
def test_a_template_that_fails_gives_a_400_with_the_cause(folder, source, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        write_template(folder, source).render(HELLO)
    assert (caught.value.status, caught.value.param) == (400, "messages")


def test_a_template_may_change_lists_but_no_change_outlives_its_render(folder):
    source = (
        "{% macro add(seen=[]) %}{{ seen.append(1) or seen }}{% endmacro %}{{ add() }}"
        "{% set own = [] %}{{ own.append(messages.pop().role) or own }}"
    )
    template, messages = write_template(folder, source), list(HELLO)
    assert [template.render(messages) for _ in range(2)] == ["[1]['user']"] * 2
    assert messages == HELLO


def test_a_requests_variables_reach_the_template(folder):
    template = write_template(folder, "{{ enable_thinking is not false }}")
    assert template.render(HELLO) == "True"
    assert template.render(HELLO, {"enable_thinking": False}) == "False"


def test_an_endless_render_does_not_block_other_requests(folder):
    template = write_template(folder, "{% if spin %}" + ENDLESS_LOOP + "{% endif %}done")
    with ThreadPoolExecutor(1) as pool:
        endless = pool.submit(template.render, HELLO, {"spin": True})
        wait_until(template._sandbox._idle_worker.empty)
        assert template.render(HELLO) == "done" and not endless.done()
    assert "takes too long" in str(endless.exception())
    assert template.render(HELLO) == "done"


def chatml(content, turn_start=""):
    return (
        "{% for m in messages %}<|{{ m.role }}|>\n" + content + "<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>\n" + turn_start + "{% endif %}"
    )


VERBATIM = chatml("{{ m.content }}")
TRIMMING = chatml("{{ m.content | trim }}")
EMPTY_THOUGHTS = chatml("{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}")
NO_THOUGHTS = chatml("{{ m.content.split('</think>')[-1] }}", turn_start="<think>\n")


@pytest.mark.parametrize(
    ("source", "start", "expected"),
    [
        (VERBATIM, "Hi ", "Hi "),
        (VERBATIM, "end", "end"),
        (VERBATIM, "", ""),
        (TRIMMING, " Hi \n", "Hi"),
        (TRIMMING, "", ""),
        (EMPTY_THOUGHTS, "Hi", "<think></think>Hi"),
        (EMPTY_THOUGHTS, "<think>First", "<think>First"),
        (NO_THOUGHTS, "<think>First</think>Hi", "<think>First</think>Hi"),
    ],
)
def test_a_final_message_can_be_continued(folder, source, start, expected):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": start}]
    prompt = write_template(folder, source).render(messages, continue_final_message=True)
    assert prompt == f"<|user|>\nHi<|end|><|assistant|>\n{expected}"


def test_the_generation_prompt_can_be_left_out(folder):
    assert (
        write_template(folder, VERBATIM).render(HELLO, add_generation_prompt=False).endswith("d|>")
    )

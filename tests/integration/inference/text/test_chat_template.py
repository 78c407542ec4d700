import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from berth.inference.text.chat_template import ChatTemplate
from berth.protocol.errors import ApiError
from tests.support.servers import wait_until

HELLO = [{"role": "user", "content": "<é> {{ 1 + 1 }}"}]


def template(folder, source, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": source, **settings}))
    return ChatTemplate(folder)


def test_equals_transformers(smollm):
    messages = [*HELLO, {"role": "assistant", "content": "Yes."}, *HELLO]
    reference = AutoTokenizer.from_pretrained(smollm)
    expected = reference.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert ChatTemplate(smollm).render(messages) == expected


def test_the_helpers_that_templates_expect(tmp_path):
    source = (
        "{{ bos_token }}{% for m in messages %}\n  {% generation %}{{ m.content | tojson }}"
        "{% endgeneration %}{% break %}{% endfor %}{{ strftime_now('%Y') | length }}"
    )
    rendered = template(tmp_path, source, bos_token={"content": "<s>"}).render(HELLO * 2)
    assert rendered == '<s>"<é> {{ 1 + 1 }}"4'


def test_where_a_template_may_be_kept(tmp_path):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "listed"}]
    assert template(tmp_path, named).render(HELLO) == "listed"
    (tmp_path / "chat_template.jinja").write_bytes("a\r\nb\r\n".encode("utf-8-sig"))
    assert ChatTemplate(tmp_path).render(HELLO) == "a\nb"


def test_developer_is_system_to_older_templates(tmp_path):
    messages = [{"role": "developer", "content": ""}]
    assert template(tmp_path, "{{ messages[0].role }}").render(messages) == "system"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for a in range(10**5) %}{% for b in range(10**5) %}{% endfor %}{% endfor %}", "long"),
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
def test_a_refusal_is_a_bad_request(tmp_path, source, message):
    with pytest.raises(ApiError, match=message) as caught:
        template(tmp_path, source).render(HELLO)
    assert (caught.value.status, caught.value.param) == (400, "messages")


def test_variables_from_the_request(tmp_path):
    thinking = template(tmp_path, "{{ enable_thinking is not false }}")
    assert thinking.render(HELLO) == "True"
    assert thinking.render(HELLO, {"enable_thinking": False}) == "False"


def test_one_that_runs_away_holds_up_no_other_request(tmp_path):
    endless = "{% for a in range(10**5) %}{% for b in range(10**5) %}{% endfor %}{% endfor %}"
    chat = template(tmp_path, "{% if spin %}" + endless + "{% endif %}done")
    with ThreadPoolExecutor(1) as pool:
        spinning = pool.submit(chat.render, HELLO, {"spin": True})
        wait_until(chat._idle.empty)
        assert chat.render(HELLO) == "done" and not spinning.done()
    assert "takes too long" in str(spinning.exception())
    assert chat.render(HELLO) == "done"

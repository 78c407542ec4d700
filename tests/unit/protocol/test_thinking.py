"""Turning `reasoning_effort` and `enable_thinking` into a template's own variables."""

import pytest

from berth.protocol.chat_template import adapt_to_template
from berth.protocol.requests import ChatRequest
from berth.protocol.template_probe import probe_template
from tests.support.conversations import render_trusted, write_chat

TEMPLATES = {
    "never": "{# enable_thinking is only mentioned here #}",
    "always": "<think>",
    "switch": "{{ '<think></think>' if enable_thinking is false }}",
    "other switch": "{{ 'Think first.' if thinking }}",
    "budget": "{{ 'Answer at once.' if thinking_budget == 0 }}",
    "any effort": "Reasoning: {{ reasoning_effort or 'medium' }}",
    "two efforts": "{% set effort = reasoning_effort or 'none' %}{{ effort }}"
    "{{ raise_exception('refused') if effort not in ['none', 'high'] }}",
    "unknown": None,
}
ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}


def effort(name):
    return {"reasoning_effort": name}


@pytest.mark.parametrize(
    ("template", "fields", "variables", "ignored"),
    [
        ("never", effort("high"), {}, ["reasoning_effort"]),
        ("never", {"think": True}, {}, ["think"]),
        ("never", effort("none") | OFF, {}, []),
        ("always", ON, {}, []),
        ("always", effort("low"), {}, ["reasoning_effort"]),
        ("always", effort("none") | OFF, {}, ["enable_thinking", "reasoning_effort"]),
        ("switch", effort("none"), OFF, []),
        ("switch", effort("low"), ON, []),
        ("switch", effort("low") | OFF, OFF, ["reasoning_effort"]),
        ("switch", ON | {"chat_template_kwargs": OFF}, OFF, ["enable_thinking"]),
        ("switch", OFF | {"chat_template_kwargs": {"a": 1}}, OFF | {"a": 1}, []),
        ("other switch", effort("high"), ON | {"thinking": True}, []),
        ("budget", OFF, OFF | {"thinking_budget": 0}, []),
        (
            "budget",
            ON | {"chat_template_kwargs": {"thinking_budget": 9}},
            ON | {"thinking_budget": 9},
            [],
        ),
        ("any effort", effort("low"), effort("low"), []),
        ("any effort", effort("none"), {}, ["reasoning_effort"]),
        ("any effort", effort("plenty"), {}, ["reasoning_effort"]),
        (
            "any effort",
            effort("low") | {"chat_template_kwargs": effort("high")},
            effort("high"),
            ["reasoning_effort"],
        ),
        ("two efforts", effort("low"), ON | effort("high"), []),
        ("two efforts", ON, ON | effort("high"), []),
        ("two efforts", OFF, OFF | effort("none"), []),
        ("unknown", effort("low"), ON | effort("low"), []),
        ("unknown", effort("none"), OFF, []),
    ],
)
def test_thinking_fields_become_the_templates_variables(template, fields, variables, ignored):
    info = None
    if source := TEMPLATES[template]:
        source += "{% for m in messages %}{{ m.content }}{% endfor %}"
        info = probe_template(source, source, render_trusted)
    request = adapt_to_template(ChatRequest.model_validate(write_chat("u", **fields)), info)
    assert (request.chat_template_kwargs, request.list_ignored_fields()) == (variables, ignored)
    assert request.model_dump(exclude_unset=True).keys() <= {"messages", "chat_template_kwargs"}

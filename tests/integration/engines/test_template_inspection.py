"""Probing, in the sandbox, the chat template that an engine will use."""

import pickle

import pytest

import berth
from berth.checkpoints.template_sandbox import TemplateError, TemplateSandbox
from berth.checkpoints.templates import ChatTemplates
from berth.config.flags import Flags
from berth.engines.base.templates import inspect_template
from berth.engines.registry import ADAPTERS
from berth.protocol.requests import ChatRequest
from tests.support.conversations import STRICT_TEMPLATES, write_chat
from tests.support.scripted_model import write_scripted_model

LENIENT, STRICT = STRICT_TEMPLATES["lenient"], STRICT_TEMPLATES["system only first"]


def inspect(source, *flags):
    return inspect_template(ChatTemplates(source, source), Flags.parse(flags))


def test_a_template_that_a_flag_gives_is_probed_in_place_of_the_models(tmp_path):
    (path := tmp_path / "strict.jinja").write_text(STRICT)
    assert inspect(LENIENT).rules.allows_later_system
    assert not inspect(LENIENT, "--chat-template-file", str(path)).rules.allows_later_system
    assert not inspect(LENIENT, "--chat-template", STRICT).rules.allows_later_system


@pytest.mark.parametrize("name", ["chatml", "x" * 5000], ids=["short", "long"])
def test_a_template_that_a_flag_only_names_is_unknown(name):
    assert inspect(STRICT, "--chat-template", name) is None


def test_a_template_that_does_not_compile_is_unknown():
    assert inspect("{% for %}") is None


def test_an_endless_template_is_given_up_on(caplog):
    endless = "{% for a in range(10**5) %}{% for b in range(10**5) %}{% endfor %}{% endfor %}"
    assert inspect(endless) is None and "takes too long" in caplog.text


def test_a_probe_that_fails_is_run_again_for_the_next_plan(monkeypatch):
    def fail(*_):
        raise TemplateError("it takes too long")

    source = LENIENT + "{# No other test has probed this. #}"
    with monkeypatch.context() as patch:
        patch.setattr(TemplateSandbox, "probe", fail)
        assert inspect(source) is None
    assert inspect(source).rules.allows_later_system


def test_a_plan_carries_what_the_probes_found_to_another_process(tmp_path):
    folder = write_scripted_model(tmp_path / "model", template=STRICT)
    plan = berth.plan(folder, hardware="1xH100")
    (served,) = pickle.loads(pickle.dumps(plan)).served
    translator = ADAPTERS["llamacpp"].model_translator(served, plan.models[0].replicas[0])
    body = translator.translate(ChatRequest.model_validate(write_chat("sus"))).body
    assert [message["role"] for message in body["messages"]] == ["system", "user", "user"]


def test_a_plan_shows_the_formats_of_a_chat(tmp_path):
    image = "{% for p in m.content %}{{ '<i>' if p.type == 'image' else p.text or p }}{% endfor %}"
    template = LENIENT.replace("{{ m.content or '' }}", image).replace(
        "<assistant>", "<assistant><think>"
    )
    plan = berth.plan(
        write_scripted_model(tmp_path / "model", template=template), hardware="1xH100"
    )
    assert plan.to_json()["models"][0]["chat"] == {
        **{"tool_format": "hermes", "reasoning_format": "think", "opens_reasoning": True},
        **{"images": False, "template_images": True},
    }
    rows = "Chat\n  Tool format       hermes\n  Reasoning format  think (the prompt opens it)\n"
    assert f"{rows}  Images            no (the chat template has them" in str(plan)


@pytest.mark.parametrize(
    ("template", "tool_format"),
    [
        (LENIENT, "hermes"),
        (LENIENT.replace("<tool_call>", "<call>"), "unknown"),
        (STRICT_TEMPLATES["alternating, without system or tools"], None),
    ],
    ids=["known", "unknown", "none"],
)
def test_a_plan_warns_if_the_builtin_engine_cannot_parse_calls(tmp_path, template, tool_format):
    folder = write_scripted_model(tmp_path / "model", template=template)
    plan = berth.plan(folder, hardware="1xH100", engine="builtin", device="cpu").to_json()
    assert plan["models"][0]["chat"]["tool_format"] == tool_format
    has_warning = any("cannot parse the tool calls" in text for text in plan["warnings"])
    assert has_warning == (tool_format == "unknown")

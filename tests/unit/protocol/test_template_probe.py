"""What the probes find in small templates, each of which differs from the others in one way."""

import pytest

from berth.protocol.tool_calls.formats import TOOL_CALL_FORMATS
from tests.support.conversations import inspect, render_builtin, render_externally, write_chat

ENGINES = pytest.mark.parametrize("render_chat", [render_builtin, render_externally])
TOOLS = "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}"
JSON = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
HERMES = f"<tool_call>{JSON}</tool_call>"


def write_template(start=TOOLS, content="{{ m.content }}", call="", prompt=""):
    calls = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    turns = "{% for m in messages %}<{{ m.role }}>" + content + calls + "</>{% endfor %}"
    return start + turns + "{% if add_generation_prompt %}<assistant>" + prompt + "{% endif %}"


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (HERMES, "hermes"),
        (JSON, "llama3_json"),
        ("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments }}", "mistral"),
        ("<function={{ c.function.name }}>{{ c.function.arguments }}</function>", "functionary"),
        ('{# <tool_call>"arguments" #}{{ c.function.name }} {{ c.function.arguments }}', None),
        (f"<invoke>{JSON}", None),
        (f"<calls>{HERMES}", None),
        (f"<tool_call>{JSON}</call>", None),
        (HERMES.replace("| tojson", "| string | tojson"), None),
    ],
)
def test_a_format_must_read_the_templates_calls_exactly(call, name):
    info = inspect(write_template(call=call))
    assert (info.tool_call_format and info.tool_call_format.name) == name
    assert info.supports_tools and info.supports_tool_history


def test_the_formats_have_distinct_names():
    assert len({each.name for each in TOOL_CALL_FORMATS}) == len(TOOL_CALL_FORMATS)


def test_a_cue_counts_only_if_the_template_renders_no_calls():
    start = TOOLS + "Answer with <|tool_call|>."
    assert inspect(write_template(start)).tool_call_format.name == "granite"
    assert inspect(write_template(start, call="{{ c.function }}")).tool_call_format is None


def test_an_unknown_format_gets_the_fallback_only_where_berth_parses():
    source, chat = write_template(call="CALL {{ c.function }}"), write_chat("uct")
    builtin, external = render_builtin(source, chat), render_externally(source, chat)
    assert builtin.count("<tool_call>") == 2 and "CALL" not in builtin
    assert "CALL" in external and "<tool_call>" not in external


@ENGINES
def test_tools_reach_another_variable_and_calls_are_written_as_text(render_chat):
    start = '{% if xml_tools %}{{ xml_tools }}Call: <tool_call>\n{"name": ...{% endif %}'
    prompt = render_chat(write_template(start), write_chat("uct"))
    assert "Gives the weather." in prompt and "You can use these functions" not in prompt
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "text100"}}\n</tool_call>'
    assert f"<assistant>{call}</><tool>text2</>" in prompt


@ENGINES
def test_tools_are_described_in_the_format_of_the_templates_calls(render_chat):
    call = "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
    prompt = render_chat(write_template("", call=call), write_chat("uct"))
    assert "Gives the weather." in prompt and '[TOOL_CALLS]FUNCTION[ARGS]{"KEY"' in prompt
    assert '[TOOL_CALLS]weather[ARGS]{"city": "text100"}' in prompt


@ENGINES
def test_an_id_is_replaced_if_it_is_too_short(render_chat):
    call = "{{ raise_exception('too short') if c.id | length < 9 }}" + HERMES
    assert "text100" in render_chat(write_template(call=call), write_chat("uct", "c{}"))


@pytest.mark.parametrize(
    ("parts", "name", "is_open"),
    [
        ({"start": "{# <think> #}"}, None, False),
        ({"start": "<|think|>"}, None, False),
        ({"start": "Use [THINK] and [/THINK]."}, "mistral", False),
        ({"prompt": "<think>\n"}, "think", True),
        ({"prompt": "{{ '<think>' if thinking }}"}, "think", False),
        ({"prompt": "{{ '<think></think>' if enable_thinking is false }}"}, "think", False),
        ({"content": "{{ m.content.split('</seed:think>')[-1] }}"}, "seed_oss", False),
    ],
)
def test_the_reasoning_format_is_found_in_prompts(parts, name, is_open):
    info = inspect(write_template(**parts))
    assert (info.reasoning_format and info.reasoning_format.name) == name
    assert (info.opens_reasoning, info.supports_thinking) == (is_open, bool(name))


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_goes_under_the_key_that_the_template_reads(key):
    content = "{{ '<think>' ~ m.KEY ~ '</think>' if m.KEY }}{{ m.content }}".replace("KEY", key)
    prompt = render_builtin(write_template(content=content), write_chat("uru"))
    assert "<think>Hm.</think>text1" in prompt


def test_a_template_that_requires_reasoning_gets_an_empty_one():
    content = "{{ m.reasoning_content + m.content if m.role == 'assistant' else m.content }}"
    assert "text1" in render_builtin(write_template(content=content), write_chat("uau"))


def test_images_are_found_in_a_template_that_takes_only_parts():
    content = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
    assert inspect(write_template(content=content)).renders_images
    assert "<user>text0</>" in render_builtin(write_template(content=content), write_chat("u"))
    assert not inspect(write_template()).renders_images

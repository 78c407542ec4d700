"""A tool loop with each real chat template, in which the model writes as its template does."""

import json

import pytest

from tests.support.conversations import inspect, render_builtin, render_externally, write_chat
from tests.support.template_turns import THOUGHT, TemplateModel, list_calls, write_reply
from tests.support.tools import tool

pytestmark = pytest.mark.reference_data

# The formats of each template's calls and reasoning, and whether its prompt opens the reasoning.
TEMPLATES = {
    "lcpp-GLM-4.7-Flash": ("glm", "think", True),
    "lcpp-HuggingFaceTB-SmolLM3-3B": (None, "think", False),
    "lcpp-Mistral-Small-3.2-24B-Instruct-2506": ("mistral", None, False),
    "lcpp-NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", None, False),
    "lcpp-Qwen3.5-4B": ("qwen3_xml", "think", True),
    "lcpp-deepseek-ai-DeepSeek-V3.1": ("deepseek_v31", "think", False),
    "lcpp-google-gemma-4-31B-it": ("gemma4", "gemma4", False),
    "lcpp-ibm-granite-granite-3.3-2B-Instruct": ("granite", "think", False),
    "lcpp-mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "mistral", False),
    "lcpp-mistralai-Mistral-Nemo-Instruct-2407": ("mistral_json", None, False),
    "lcpp-moonshotai-Kimi-K2": ("kimi_k2", None, False),
    "lcpp-openai-gpt-oss-120b": ("harmony", "harmony", False),
    "trl-deepseek_r1_distill": (None, "think", True),
    "trl-gemma3": (None, None, False),
    "trl-llama3_1": ("llama3_json", None, False),
    "trl-llama3_2": ("llama3_json", None, False),
    "trl-mistral": (None, None, False),
    "trl-mistral_v3": (None, None, False),
    "trl-phi3_5": (None, None, False),
    "trl-phi4": (None, None, False),
    "trl-phi4_mini": (None, None, False),
    "trl-phi4_mini_reasoning": (None, "think", False),
    "trl-qwen2_5": ("hermes", None, False),
    "trl-qwen3": ("hermes", "think", False),
    "trl-qwen3_coder": ("qwen3_xml", None, False),
    "trl-qwen3_instruct_2507": ("hermes", None, False),
    "trl-qwen3_thinking_2507": ("hermes", "think", True),
}
WITH_TOOLS = [name for name, (call_format, *_) in TEMPLATES.items() if call_format]
# Granite 3.3's template renders no calls. It asks for `<|tool_call|>` and then a JSON list.
GRANITE_CALL = '<|tool_call|>[{"name": "clock", "arguments": {"zone": "007"}}]'


def describe(name, **types):
    properties = {key: schema | {"description": key} for key, schema in types.items()}
    parameters = {"type": "object", "properties": properties, "required": [*types][:1]}
    return tool(name, parameters, description=f"Reads the {name}.")


STRING = {"type": "string"}
TOOLS = [
    describe(
        "weather",
        city=STRING,
        days={"type": "integer"},
        metric={"type": "boolean"},
        hours={"type": "array", "items": {"type": "number"}},
        area={"type": "object", "properties": {"name": STRING}},
    ),
    describe("clock", zone=STRING),
]
CITY = 'Tromsø "N" <a>\n& {b}'
WEATHER = ("weather", {"days": 2, "city": CITY, "metric": True, "hours": [6, 7.5]})
WEATHER[1]["area"] = {"name": "x"}
CLOCK = ("clock", {"zone": "007"})
QUESTION, ANSWER = [{"role": "user", "content": "How is the weather?"}], "It is 21 °C."


@pytest.fixture
def read_template(reference_data):
    return lambda name: (reference_data / "templates" / f"{name}.jinja").read_text()


def write_calls(model, calls, reasoning):
    """A template that renders one call at a time has the text of each, but not what joins them."""
    if model.info.tool_rules.allows_parallel_calls or len(calls) == 1:
        return model.write(QUESTION, write_reply(calls=calls, reasoning=reasoning))
    first, second = (
        write_calls(model, [c], r) for c, r in zip(calls, (reasoning, ""), strict=True)
    )
    call_format = model.info.output_format
    second = second[max(second.find(call_format.start_marker), 0) :]
    return first + call_format.separator + second.removeprefix(call_format.start_marker)


def check_tool_loop(source, calls, *, thinks):
    model = TemplateModel(source, TOOLS, thinks=thinks)
    reasoning = THOUGHT if thinks and model.info.reasoning_format else None
    output = write_calls(model, calls, reasoning)
    called = model.read(QUESTION, output)
    assert (list_calls(called), (called["content"] or "").strip()) == (calls, ""), output
    assert called.get("reasoning_content", "") == (THOUGHT if THOUGHT in output else ""), output

    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Result {index}"}
        for index, call in enumerate(called["tool_calls"])
    ]
    messages = [*QUESTION, called | {"content": ""}, *results]
    prompt = model.render(messages)
    assert all(each["function"]["description"] in prompt for each in TOOLS)
    history = prompt.rpartition(QUESTION[0]["content"])[2]
    assert all(text in history for text in ("Troms", "7.5", *(r["content"] for r in results)))
    assert json.dumps(json.dumps(WEATHER[1]["area"]))[1:-1] not in history, "encoded twice"
    assert "'type'" not in history, "a list of parts is printed"
    keeps_thought = "reasoning_content" in called and model.info.tool_style.reasoning_key
    assert (THOUGHT in history) == bool(keeps_thought)

    output = model.write(messages, write_reply(ANSWER, reasoning=reasoning))
    answered = model.read(messages, output)
    assert (answered["content"].strip(), list_calls(answered)) == (ANSWER, []), output

    messages += [answered, {"role": "user", "content": "And the time?"}]
    output = model.write(messages, write_reply(calls=[CLOCK], reasoning=reasoning))
    assert list_calls(model.read(messages, output, requires_tool_call=True)) == [CLOCK], output


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_templates_formats_are_found(read_template, name):
    info = inspect(read_template(name))
    names = [each and each.name for each in (info.tool_call_format, info.reasoning_format)]
    assert (*names, info.opens_reasoning) == TEMPLATES[name]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_call_its_result_and_a_second_turn(read_template, name):
    check_tool_loop(read_template(name), [WEATHER], thinks=False)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_parallel_calls_after_reasoning(read_template, name):
    check_tool_loop(read_template(name), [WEATHER, CLOCK], thinks=True)


def test_granite_calls_as_its_template_asks(read_template):
    source = read_template("lcpp-ibm-granite-granite-3.3-2B-Instruct")
    model = TemplateModel(source, TOOLS, thinks=False)
    assert model.write(QUESTION, write_reply(calls=[CLOCK])) == GRANITE_CALL
    assert list_calls(model.read(QUESTION, GRANITE_CALL)) == [CLOCK]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_reasoning_from_another_model_is_rendered_or_left_out(read_template, name):
    called = write_reply("Let me see.", [CLOCK], THOUGHT)
    result = {"role": "tool", "tool_call_id": "call_0", "content": "Noon"}
    prompt = TemplateModel(read_template(name), TOOLS, thinks=True).render(
        [*QUESTION, called, result]
    )
    assert "Noon" in prompt and "'thinking'" not in prompt


@pytest.mark.parametrize("render_chat", [render_builtin, render_externally])
def test_kimis_results_name_their_calls(read_template, render_chat):
    prompt = render_chat(read_template("lcpp-moonshotai-Kimi-K2"), write_chat("upttct"))
    assert [prompt.count(f"functions.weather:{number}") for number in (0, 1)] == [4, 2]

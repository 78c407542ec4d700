"""The Responses, Anthropic and Ollama clients, against families that do not call as Hermes does.

Each client sends back what it was given. The prompt must then have the model's own markup again.
"""

import json
from typing import NamedTuple

import anthropic
import ollama
import pytest

from tests.support.families import FAMILIES
from tests.support.family_model import (
    RESULT,
    SCENES,
    THOUGHT,
    TOOLS,
    WEATHER,
    convert_family_model,
    write_family_model,
)
from tests.support.llamacpp import real_server
from tests.support.servers import fetch, run_server

pytestmark = pytest.mark.reference_data
# What each family's prompt has for a thought that led to a call, and for that call's result.
HISTORY = {
    "gpt-oss": (
        f"<|start|>assistant<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant "
        'to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo", "days": 2}'
        "<|call|><|start|>functions.weather to=assistant"
    ),
    "gemma4": (
        f"<|turn>model\n<|channel>thought\n{THOUGHT}\n<channel|><|tool_call>call:weather"
        '{city:<|"|>Oslo<|"|>,days:2}<tool_call|><|tool_response>response:weather'
    ),
    "qwen3.5": (
        f"<think>\n{THOUGHT}\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n"
        "</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call><|im_end|>\n"
        "<|im_start|>user\n<tool_response>"
    ),
}
MODELS = [f"{family}@{engine}" for family in HISTORY for engine in ("builtin", "llamacpp")]
FUNCTIONS = [tool["function"] for tool in TOOLS]
QUESTION = {"role": "user", "content": SCENES["thought-call"].cue}


class Turn(NamedTuple):
    """One answer. `history` has the messages that a client adds for it, with its calls' results."""

    reasoning: str
    content: str
    calls: list
    history: list
    prompt_tokens: int


@pytest.fixture(scope="module")
def family_server(reference_data, tmp_path_factory):
    root, models = tmp_path_factory.mktemp("families"), []
    for name in HISTORY:
        folder = write_family_model(root / name, FAMILIES[name], reference_data / "templates")
        gguf = convert_family_model(folder, root / f"{name}.gguf")
        # With this many cues, the script needs its zero weights exactly, and int8 rotates them.
        models.append({"source": str(folder), "name": f"{name}@builtin", "precision": "float32"})
        models.append({"source": str(gguf), "name": f"{name}@llamacpp"})
    (deployment := root / "deployment.json").write_text(json.dumps({"models": models}))
    options = ["--engine-path", real_server(), "--device", "cpu", "--threads", 1, "--replicas", 1]
    options += ["--context", 4096, "--concurrency", 1]
    with run_server(deployment, *options) as server:
        server.wait_for(f"(?s)(Serving .*?){{{len(MODELS)}}}")
        yield server


def ask_responses(server, model, messages, stream):
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    fields = {"model": model, "input": messages, "tools": tools, "reasoning": {"effort": "medium"}}
    if stream:
        with server.client.responses.stream(**fields, temperature=0) as events:
            response = events.get_final_response()
    else:
        response = server.client.responses.create(**fields, temperature=0)
    thoughts = [item.content[0].text for item in response.output if item.type == "reasoning"]
    calls = [item for item in response.output if item.type == "function_call"]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
        for call in calls
    ]
    called = [(call.name, json.loads(call.arguments)) for call in calls]
    history = [*response.output, *results]
    return Turn(
        "".join(thoughts), response.output_text, called, history, response.usage.input_tokens
    )


def ask_anthropic(server, model, messages, stream):
    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in FUNCTIONS
    ]
    fields = {"model": model, "messages": messages, "tools": tools, "max_tokens": 200}
    fields |= {"thinking": {"type": "adaptive"}, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        if stream:
            with client.messages.stream(**fields) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**fields)
    calls = [block for block in message.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": RESULT} for c in calls]
    return Turn(
        "".join(block.thinking for block in message.content if block.type == "thinking"),
        "".join(block.text for block in message.content if block.type == "text"),
        [(call.name, call.input) for call in calls],
        [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}],
        message.usage.input_tokens + message.usage.cache_read_input_tokens,
    )


def ask_ollama(server, model, messages, stream):
    fields = {"tools": TOOLS, "think": True, "options": {"temperature": 0}, "stream": stream}
    reply = ollama.Client(server.url).chat(model, messages, **fields)
    parts = list(reply) if stream else [reply]
    message = ollama.Message(
        role="assistant",
        thinking="".join(part.message.thinking or "" for part in parts),
        content="".join(part.message.content for part in parts),
        tool_calls=[call for part in parts for call in part.message.tool_calls or ()],
    )
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    results = [{"role": "tool", "tool_name": name, "content": RESULT} for name, _ in calls]
    history = [message, *results]
    return Turn(message.thinking, message.content, calls, history, parts[-1].prompt_eval_count)


def render_history(server, model):
    """Return the prompt of the second turn on the chat route, and its number of tokens."""
    _, call, result = SCENES["result"].fields["messages"]
    messages = [QUESTION, call | {"reasoning_content": THOUGHT}, result]
    body = {"model": model, "messages": messages, "tools": TOOLS, "enable_thinking": True}
    prompt = fetch(f"{server.url}/apply-template", body)[1]["prompt"]
    return prompt, fetch(f"{server.url}/tokenize", body)[1]["count"]


@pytest.mark.parametrize("ask", [ask_responses, ask_anthropic, ask_ollama])
@pytest.mark.parametrize("model", MODELS)
def test_a_thought_and_a_call_come_back_in_the_familys_own_form(family_server, model, ask):
    prompt, num_tokens = render_history(family_server, model)
    assert HISTORY[model.partition("@")[0]] in prompt
    for stream in (False, True):
        first = ask(family_server, model, [QUESTION], stream)
        assert (first.reasoning.strip(), first.content, first.calls) == (THOUGHT, "", [WEATHER])
        second = ask(family_server, model, [QUESTION, *first.history], stream)
        assert (second.content, second.calls) == (SCENES["result"].content, [])
        assert second.prompt_tokens == num_tokens


@pytest.mark.parametrize("model", MODELS)
def test_ollamas_generate_separates_reasoning_with_and_without_a_context(family_server, model):
    client, scene, context = ollama.Client(family_server.url), SCENES["thought"], None
    for _ in range(2):
        fields = {"think": True, "context": context, "options": {"temperature": 0}}
        *parts, last = client.generate(model, scene.cue, stream=True, **fields)
        assert "".join(part.thinking or "" for part in parts).strip() == THOUGHT
        assert "".join(part.response for part in parts) == scene.content
        context = last.context

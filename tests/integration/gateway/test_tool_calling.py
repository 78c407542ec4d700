"""Structured output and tools on a real model, through the clients that people use."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import jsonschema
import pytest

from tests.support.servers import fetch
from tests.support.tools import SCHEMAS, TOOLS, WEATHER, Trip, check_agent_requests, closed, tool

MESSAGES = [{"role": "user", "content": "What is the weather in Oslo?"}]
TOPICS = ["a sailor", "a small town", "my cat", "the moon", "a train to Rome"]


def schema_format(schema, **options):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, **options}}


def test_200_generations_over_20_schemas_validate(server):
    def generate(case):
        schema, topic, width = case
        (choice,) = server.client.chat.completions.create(
            model="smol",
            messages=[{"role": "user", "content": f"Describe {topic} in JSON."}],
            response_format=schema_format(schema),
            max_tokens=48,
            seed=1,
            extra_body={"num_beams": width} if width > 1 else {"temperature": 1},
        ).choices
        if choice.finish_reason != "length":
            checker = jsonschema.FormatChecker()
            jsonschema.validate(json.loads(choice.message.content), schema, format_checker=checker)
        return choice.finish_reason

    cases = [(schema, topic, width) for schema in SCHEMAS for topic in TOPICS for width in (1, 4)]
    with ThreadPoolExecutor(16) as pool:
        reasons = list(pool.map(generate, cases))
    print(f"{reasons.count('stop')} whole, {reasons.count('length')} cut off")
    assert len(reasons) == 200 and reasons.count("stop") > 160


def test_every_beam_and_a_completion_match_the_schema(server):
    answer = server.client.chat.completions.parse(
        model="smol", messages=MESSAGES, response_format=Trip, n=3, extra_body={"num_beams": 3}
    )
    assert [type(choice.message.parsed) for choice in answer.choices] == [Trip] * 3
    constraint = {"response_format": schema_format(closed(cold={"type": "boolean"}))}
    # The default of 16 tokens is less than the white space that the grammar allows.
    completion = server.client.completions.create(
        model="smol", prompt="Ice:", max_tokens=128, extra_body=constraint
    )
    assert json.loads(completion.choices[0].text).keys() == {"cold"}


def test_a_call_is_streamed_and_its_result_is_accepted(server):
    fields = {"model": "smol", "tools": TOOLS, "temperature": 0, "max_tokens": 40}
    with server.client.chat.completions.stream(
        messages=MESSAGES, tool_choice=tool("weather"), **fields
    ) as stream:
        pieces = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and len(pieces) > 2
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])

    result = {"role": "tool", "tool_call_id": call.id, "content": "Snow"}
    messages = [*MESSAGES, choice.message.model_dump(), result]
    assert server.client.chat.completions.create(messages=messages, **fields).choices[0].message


def test_the_built_in_engine_serves_typical_agent_requests(server):
    check_agent_requests(server.client, "smol")


def test_langchain_gets_structured_output_and_tool_calls(server):
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool as as_tool
    from langchain_openai import ChatOpenAI

    @as_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        return f"It is snowing in {city}."

    chat = ChatOpenAI(
        base_url=f"{server.url}/v1", api_key="unused", model="smol", temperature=0, max_tokens=64
    )
    for method in ("json_schema", "function_calling"):
        assert isinstance(chat.with_structured_output(Trip, method=method).invoke("Go."), Trip)

    messages = [HumanMessage(MESSAGES[0]["content"])]
    calling = chat.bind_tools([weather], tool_choice="any", parallel_tool_calls=False)
    first, *rest = calling.stream(messages)
    messages.append(sum(rest, first))
    messages += [weather.invoke(call) for call in messages[-1].tool_calls]
    assert "snowing" in messages[-1].content
    assert chat.bind_tools([weather]).invoke(messages).content


def test_guidellm_runs_a_benchmark_with_no_errors(server, smollm, tmp_path):
    options = {
        "--backend": f"kind=openai_http,target={server.url}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=6",
        "--tokenizer": f"kind=huggingface_auto,model={smollm}",
        "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        "--output": "kind=json,path=report.json",
    }
    command = [Path(sys.executable).with_name("guidellm"), "run", *chain(*options.items())]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    (run,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    totals = run["metrics"]["request_totals"]
    assert totals["successful"] >= 5 and not totals["errored"]
    assert run["metrics"]["output_token_count"]["successful"]["mean"] == 8


def make_nested_schema(depth):
    return {"type": "array", "items": make_nested_schema(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "param", "problem"),
    [
        ({"response_format": schema_format({"type": "strin"})}, "response_format", "strin"),
        ({"response_format": schema_format({"enum": []})}, "response_format", "keyword enum"),
        ({"response_format": schema_format({"$ref": "#"})}, "response_format", "no JSON value"),
        (
            {"response_format": schema_format({"uniqueItems": True}, strict=True)},
            "response_format",
            "uniqueI",
        ),
        ({"response_format": schema_format({"$ref": "a.json"})}, "response_format", "fetched"),
        ({"response_format": schema_format(make_nested_schema(80))}, "response_format", "64 deep"),
        ({"response_format": schema_format({"title": "a" * 2**18})}, "response_format", "262144"),
        ({"response_format": schema_format("{}")}, "response_format", "an object"),
        ({"response_format": {"type": "xml"}}, "response_format", "json_object"),
        (
            {"response_format": {"type": "json_object"}, "min_tokens": 2},
            "min_tokens",
            "response_format",
        ),
        ({"tools": [tool("a\nb")]}, "tools", "function.name"),
        ({"tools": [tool("f", closed(a={"type": 3}), strict=True)]}, "tools", r"tools[0]"),
        ({"tools": [WEATHER, WEATHER]}, "tools", "same name"),
        ({"tools": [WEATHER], "tool_choice": tool("other")}, "tool_choice", "not among"),
        ({"tool_choice": "required"}, "tool_choice", "not among"),
        ({"messages": [{"role": "assistant", "tool_calls": [3]}]}, "messages[0]", "tool_calls"),
    ],
)
def test_an_invalid_schema_or_tool_is_refused(server, fields, param, problem):
    status, body = fetch(f"{server.url}/v1/chat/completions", {"messages": MESSAGES} | fields)
    assert (status, body["error"]["param"]) == (400, param)
    assert problem in body["error"]["message"]

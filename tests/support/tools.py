"""Sample tools and JSON schemas, and a chat template for each tool-call format."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel


class Stop(BaseModel, extra="forbid"):
    city: Literal["Oslo", "Rome"]
    nights: Literal[1, 2, 3]


class Trip(BaseModel, extra="forbid"):
    first: Stop
    by_train: bool


def tool(name, parameters=None, **more):
    function = {"name": name, **({"parameters": parameters} if parameters else {}), **more}
    return {"type": "function", "function": function}


def closed(**properties):
    """Return the schema of an object that has exactly these properties."""
    whole = {"type": "object", "properties": properties, "required": list(properties)}
    return whole | {"additionalProperties": False}


def array(items, min_items=0, max_items=3):
    return {"type": "array", "items": items, "minItems": min_items, "maxItems": max_items}


WORD, FLAG = {"type": "string", "maxLength": 12}, {"type": "boolean"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
WEATHER = tool("weather", closed(city=WORD), description="The weather in a city")
TOOLS = [WEATHER, tool("plan.trip", Trip.model_json_schema()), tool("now")]

SCHEMAS = [
    closed(name={"type": "string"}, age={"type": "integer"}),
    closed(colour={"enum": ["red", "grün", "青", 'say "hi"', None, 3.5]}),
    closed(fixed={"const": {"a": [1, 2]}}),
    closed(tags=array(WORD, 1)),
    closed(outer=closed(inner=closed(flag=FLAG))),
    closed(price={"type": "number", "exclusiveMinimum": 0.5, "maximum": 2}),
    closed(count={"type": "integer", "minimum": -20, "maximum": 20, "multipleOf": 5}),
    closed(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    closed(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    closed(note={"type": ["string", "null"], "minLength": 2, "maxLength": 8}),
    closed(value={"anyOf": [DIGIT, array(FLAG), closed(x=WORD)]}),
    closed(pair={"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2}),
    closed(**{"naïve key": FLAG, 'with "quotes"\n': DIGIT}),
    closed(a=DIGIT, b=FLAG, c=WORD) | {"required": ["b"]},
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
    {"oneOf": [closed(kind={"const": "cat"}, lives=DIGIT), closed(kind={"const": "dog"})]},
    {"allOf": [{"type": "object", "required": ["n"]}, closed(n=DIGIT)]},
    closed(value=DIGIT, children=array({"$ref": "#"}, max_items=1)),
    Trip.model_json_schema(),
    array(closed(id=DIGIT), 2, 2),
]

_TURNS = """{% if tools %}tools: {{ tools | tojson }}
{% endif %}{% for m in messages %}{{ m.role }}: {{ m.content }}
{%- for call in m.tool_calls or [] %}CALL{% endfor %}{{ eos_token }}{% endfor %}"""
_NAME, _ARGUMENTS = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
TEMPLATES = {
    family: _TURNS.replace("CALL", call)
    for family, call in {
        "hermes": f'<tool_call>{{"name": "{_NAME}", "arguments": {_ARGUMENTS} }}</tool_call>',
        "llama": "{% if m.tool_calls[1:] %}{{ raise_exception('ipython takes one') }}{% endif %}"
        + f'{{"name": "{_NAME}", "parameters": {_ARGUMENTS} }}',
        "mistral": "{% if call.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
        + f'[TOOL_CALLS][{{"name": "{_NAME}", "arguments": {_ARGUMENTS} }}]',
        "later mistral": f"[TOOL_CALLS]{_NAME}[ARGS]{_ARGUMENTS}",
        "none": "",
    }.items()
}
TEMPLATES["none"] = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"

# With this template, an engine treats SmolLM2 as a model that supports tools.
CHATML_WITH_TOOLS = """{% if tools %}<|im_start|>system
Functions: {% for tool in tools %}{{ tool | tojson }}{% endfor %}
Call one as <tool_call>
{"name": NAME, "arguments": OBJECT}
</tool_call><|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content or "" }}{% for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def check_agent_requests(client, model):
    """Send the requests that agents commonly make. Every engine must serve them."""
    messages = [{"role": "user", "content": "Plan a trip to Oslo, by train."}]
    fields = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 80}
    assert client.chat.completions.parse(response_format=Trip, **fields).choices[0].message.parsed
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": closed(cold=FLAG)},
    }
    text = client.completions.create(
        model=model, prompt="Ice:", temperature=0, extra_body={"response_format": response_format}
    )
    assert json.loads(text.choices[0].text).keys() == {"cold"}
    with pytest.raises(openai.BadRequestError):
        broken = {"name": "a", "schema": {"type": "strin"}}
        client.chat.completions.create(
            response_format=response_format | {"json_schema": broken}, **fields
        )

    named = {"tools": TOOLS[1:], "tool_choice": tool("plan.trip"), **fields}
    whole = client.chat.completions.create(**named).choices[0].message
    with client.chat.completions.stream(**named) as stream:
        streamed = stream.get_final_completion().choices[0].message
    for message in (whole, streamed):
        (call,) = message.tool_calls
        assert call.function.name == "plan.trip" and Trip.model_validate_json(
            call.function.arguments
        )
    one = {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False}
    assert client.chat.completions.create(**one, **fields).choices[0].message.tool_calls

    result = {"role": "tool", "tool_call_id": whole.tool_calls[0].id, "content": "Booked"}
    messages += [whole.model_dump(exclude_none=True), result]
    last = client.chat.completions.create(tools=TOOLS[1:], **fields | {"max_tokens": 4})
    assert last.usage.prompt_tokens > 200, "the tools should be in the prompt"

"""Conversations that clients send and that some chat templates refuse, and strict templates."""

import json
import re
from functools import cache

from berth.checkpoints.template_worker import compile_template
from berth.engines.base import RequestTranslator
from berth.protocol.requests import ChatRequest
from berth.protocol.template_probe import probe_template

MARKER = re.compile("text[0-9]+")
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Gives the weather.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
_ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}


def write_chat(letters, call_id="abcdefgh{}", **fields):
    """Write a request with a message for each letter, and a marker in each message.

    Besides the initials of the roles, `c` is a call, `p` is two calls, `t` is a tool result, `r` is
    a reply with reasoning, and `n` is a reply with null content.
    """
    messages, num_calls, num_results = [], 0, 0
    for index, letter in enumerate(letters):
        message = {"role": _ROLES.get(letter, "assistant"), "content": f"text{index}"}
        if letter in "cp":
            message |= {"content": None, "tool_calls": []}
            for _ in range(1 + (letter == "p")):
                arguments = json.dumps({"city": f"text{index}0{num_calls}"})
                call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
                message["tool_calls"].append(call | {"id": call_id.format(num_calls)})
                num_calls += 1
        elif letter == "t":
            message |= {"role": "tool", "tool_call_id": call_id.format(num_results)}
            num_results += 1
        elif letter in "rn":
            message |= {"reasoning_content": "Hm."} if letter == "r" else {"content": None}
        messages.append(message)
    return {"messages": messages, **({"tools": [TOOL]} if num_calls else {}), **fields}


def _with_tool(**definition):
    return write_chat(
        "u", tools=[{"type": "function", "function": {"name": "weather", **definition}}]
    )


def _without_ids(chat):
    for message in chat["messages"]:
        message.pop("tool_call_id", None)
        for call in message.get("tool_calls", ()):
            del call["id"]
    return chat


def _edit(chat, index, **fields):
    chat["messages"][index] |= fields
    return chat


def _with_arguments(arguments):
    call = {"id": "abcdefgh0", "type": "function"}
    call["function"] = {"name": "weather", "arguments": arguments}
    return _edit(write_chat("uct"), 1, tool_calls=[call])


CHATS = {
    "plain": write_chat("suau"),
    "tool loop": write_chat("suctau"),
    "system after a reply": write_chat("suasu"),
    "system last": write_chat("sus"),
    "system before a reply": write_chat("susau"),
    "system after a result": write_chat("sucts"),
    "system between a call and its result": write_chat("ucst"),
    "developer first": write_chat("du"),
    "developer after a reply": write_chat("suadu"),
    "two systems": write_chat("ssu"),
    "system and developer": write_chat("sdu"),
    "system, developer and two users": write_chat("sduu", tools=[TOOL]),
    "two users": write_chat("uu"),
    "two assistants": write_chat("uaau"),
    "reply before a call": write_chat("uactau"),
    "assistant first": write_chat("au"),
    "greeting after the system": write_chat("sau"),
    "greeting with tools": write_chat("sau", tools=[TOOL]),
    "system only": write_chat("s"),
    "no user in a tool loop": write_chat("sct"),
    "result last": write_chat("suct"),
    "user after a result": write_chat("uctu"),
    "result without a call": write_chat("utu", tools=[TOOL]),
    "calls without tools": write_chat("uctau", tools=[]),
    "parallel calls": write_chat("uptt"),
    "null content": write_chat("unu"),
    "empty tool_calls": _edit(write_chat("uau"), 1, tool_calls=[]),
    "reasoning": write_chat("uru"),
    "reasoning before a call": _edit(write_chat("uct"), 1, reasoning_content="Hm."),
    "tool without parameters": _with_tool(description="Gives the weather."),
    "tool without a description": _with_tool(parameters=TOOL["function"]["parameters"]),
    "tool with empty parameters": _with_tool(description="Gives the weather.", parameters={}),
    "Anthropic's ids": write_chat("uctct", "toolu_01A09q90qw90lq917835lq{}"),
    "no ids": _without_ids(write_chat("uptt")),
    "empty arguments": _with_arguments(""),
    "arguments cut short": _with_arguments('{"city": "text100'),
}


def find_problem(chat, prompt):
    """Say what is wrong with a chat's prompt, or return None if it has every message in place."""
    expected, found = MARKER.findall(str(chat["messages"])), MARKER.findall(prompt)
    if missing := [marker for marker in expected if marker not in found]:
        return f"drops {missing}"
    if chat.get("tools") and "weather" not in prompt:
        return "drops the tools"
    # Mistral's templates move the first system message, and parallel calls may be interleaved.
    texts = [m.get("content") for m in chat["messages"][1:] if m.get("content")]
    return None if [marker for marker in found if marker in texts] == texts else "moves a message"


def render_trusted(source, variables):
    """Render one of the tests' own templates in this process. None means that it refused."""
    try:
        copied = json.loads(json.dumps(variables))  # A template may change its variables.
        return compile_template(source).render({"add_generation_prompt": True} | copied)
    except Exception:
        return None


@cache
def inspect(source):
    """Return what one of the tests' own templates can do."""
    return probe_template(source, source, render_trusted)


def translate(source, chat):
    return RequestTranslator(inspect(source)).translate(ChatRequest.model_validate(chat)).body


def render_body(source, body):
    """Render a request as an external engine does, which first parses each call's arguments."""
    messages = json.loads(json.dumps(body["messages"]))
    for message in messages:
        message["content"] = message.get("content") or ""
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return _render(source, messages, body.get("tools"), body.get("chat_template_kwargs") or {})


def _render(source, messages, tools, variables):
    tools = tools or ([] if inspect(source).requires_tool_list else None)
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    return render_trusted(source, {"messages": messages, "tools": tools, **tokens, **variables})


def render_externally(source, chat):
    return render_body(source, translate(source, chat))


def render_builtin(source, chat):
    request = ChatRequest.model_validate(chat)
    messages = [message.model_dump() for message in request.messages]
    messages, tools = inspect(source).prepare(messages, request.tools)
    return _render(source, messages, tools, inspect(source).write_tool_variables(tools))


_TOOLS = "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}"
_CALLS = (
    "{% for c in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}"
)
_TURN = "<{{ m.role }}>{{ m.content or '' }}" + _CALLS + "</>"
_START = "{% if add_generation_prompt %}<assistant>{% endif %}"
_SPLIT_SYSTEM = (
    "{% set system = messages[0].content if messages[0].role == 'system' else none %}"
    "{% set turns = messages if system is none else messages[1:] %}"
)


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


def _loop(body, items="messages"):
    return "{% for m in " + items + " %}" + body + "{% endfor %}"


STRICT_TEMPLATES = {
    "lenient": _TOOLS + _loop(_TURN) + _START,
    "system only first": _TOOLS
    + _refuse("'user' not in messages | map(attribute='role')")
    + _loop(_refuse("m.role[0] == 'd' or m.role == 'system' and not loop.first") + _TURN)
    + _START,
    "alternating, without system or tools": _loop(
        _refuse("m.role != loop.cycle('user', 'assistant')") + "<{{ m.role }}>{{ m.content }}</>"
    )
    + _START,
    "alternating around calls": _SPLIT_SYSTEM
    + _loop(
        _refuse("m.role != loop.cycle('user', 'assistant') or m.role[0] == 'a' and not m.content"),
        "turns if m.role != 'tool' and 'tool_calls' not in m",
    )
    + _TOOLS
    + _loop(
        "{% for c in m.tool_calls or [] %}"
        + _refuse("c.id | length != 9")
        + "{% endfor %}"
        + _refuse("m.role == 'tool' and m.tool_call_id | length != 9")
        + "{{ system if system and loop.last and m.role == 'user' }}"
        + _TURN,
        "turns",
    ),
    "moves systems to the front": _loop("{{ m.content }}", "messages if m.role == 'system'")
    + _TOOLS
    + _loop(_TURN, "messages if m.role in ['user', 'assistant', 'tool']")
    + _START,
    "drops what it does not expect": _SPLIT_SYSTEM
    + "{{ system or '' }}{% for t in tools or [] %}"
    + "{{ t.function.name + t.function.description }}"
    + "{{ t.function.parameters.properties | tojson }}{% endfor %}"
    + _loop(
        "{% if m.role in ['user', 'assistant'] %}"
        + _TURN.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
        + "{% elif m.role == 'tool' and loop.previtem and loop.previtem.tool_calls %}"
        + "{{ m.name + ': ' + m.content }}{% endif %}",
        "turns",
    )
    + _START,
    "drops calls": _TOOLS + "{# tool_call #}" + _loop("<{{ m.role }}>{{ m.content }}</>") + _START,
}

"""Rewrites a conversation's earlier tool calls and results into a form that a template takes."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence

from pydantic_core import from_json

from berth.protocol.tool_calls.base import CALL_ID_LENGTH, ToolCallFormat
from berth.protocol.tool_calls.formats import FALLBACK_FORMAT
from berth.utils.validation import Json

RESULT_START = "<tool_response>"
_FALLBACK_INSTRUCTIONS = """You can use these functions:
<tools>
{tools}
</tools>
To use one, answer in this form, and its result will follow:
<tool_call>
{{"name": "FUNCTION", "arguments": {{"KEY": "VALUE"}}}}
</tool_call>"""


def complete_messages(messages: Sequence[Json]) -> list[Json]:
    """Fill in what clients leave out and engines or templates need, such as the ids of calls.

    A result without an id answers the first open call of its name, or else the first open call.
    """
    completed: list[Json] = []
    open_calls: dict[str, str] = {}  # The name of each call that has no result yet, by its id.
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            calls = [_complete_call(call, f"call_{index}_{n}") for n, call in enumerate(calls)]
            open_calls = {call["id"]: call["function"]["name"] for call in calls}
            message = message | {"tool_calls": calls}
        elif "tool_calls" in message or "content" not in message:
            message = {"content": ""} | {k: v for k, v in message.items() if k != "tool_calls"}
        if message["role"] == "tool":
            if not (call_id := message.get("tool_call_id")):
                named = (key for key, name in open_calls.items() if name == message.get("name"))
                call_id = next(named, None) or next(iter(open_calls), f"call_{index}")
            message = message | {"tool_call_id": str(call_id)}
            open_calls.pop(str(call_id), None)
        if isinstance(reasoning := message.get("reasoning"), str):  # vLLM's and OpenRouter's name
            message = {"reasoning_content": reasoning} | message
        completed.append(message)
    return completed


def encode_arguments(messages: Sequence[Json]) -> list[Json]:
    """Make each call's arguments a string of valid JSON, since the engines parse them."""
    return [
        m | {"tool_calls": list(map(_encode_call, m["tool_calls"]))} if "tool_calls" in m else m
        for m in messages
    ]


def name_results(messages: Sequence[Json]) -> list[Json]:
    """Give each tool result that has no name the name of the function that was called."""
    named: list[Json] = []
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool" and not message.get("name"):
            message = message | {"name": names.get(message["tool_call_id"], "unknown")}
        named.append(message)
    return named


def shorten_ids(messages: Sequence[Json]) -> list[Json]:
    """Hash each id that Mistral's templates would refuse, such as one from another server."""
    shortened: list[Json] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [c | {"id": _shorten_id(c["id"])} for c in calls]}
        if message["role"] == "tool":
            message = message | {"tool_call_id": _shorten_id(message["tool_call_id"])}
        shortened.append(message)
    return shortened


def serialize_calls(messages: Sequence[Json]) -> list[Json]:
    """Give each of several parallel calls a message of its own, followed by its result."""
    serial: list[Json] = []
    for message, results in _group_results(messages):
        if len(calls := message.get("tool_calls", ())) < 2:
            serial += [message, *results]
            continue
        by_id: dict[str, list[Json]] = {}
        for result in results:
            by_id.setdefault(result["tool_call_id"], []).append(result)
        for call in calls:
            serial += [message | {"tool_calls": [call]}, *by_id.pop(call["id"], ())]
            message = {"role": message["role"], "content": ""}
        serial += [result for unmatched in by_id.values() for result in unmatched]
    return serial


def write_lone_results_as_text(messages: Sequence[Json]) -> list[Json]:
    """Make a user's message of each tool result that follows no call, as in a shortened history."""
    written: list[Json] = []
    for message, results in _group_results(messages):
        group = [message, *results]
        if not message.get("tool_calls"):
            group = [_write_result(each) if each["role"] == "tool" else each for each in group]
        written += group
    return written


def adapt_tool_calls(messages: Sequence[Json], call_format: ToolCallFormat) -> list[Json]:
    """Adapt messages for a template that renders tool calls itself.

    Templates expect a call's arguments as an object, where the API has a string of JSON.
    """
    adapted: list[Json] = []
    for message in shorten_ids(messages) if call_format.requires_short_ids else messages:
        calls = [_decode_call(call) for call in message.get("tool_calls", ())]
        groups = [[call] for call in calls] if call_format.one_call_per_message else [calls]
        adapted += [message | {"tool_calls": group} for group in groups] if calls else [message]
    return adapted


def write_tools_as_text(
    messages: Sequence[Json], tools: Sequence[Json], *, use_system_role: bool
) -> list[Json]:
    """Write tools, calls and results into the messages, for a template that has no tool support."""
    runs: list[list[Json]] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], message.get("content", "")
        if role == "tool":
            message = _write_result(message)
        elif calls := message.get("tool_calls"):
            text = "\n".join(filter(None, [str(content), *map(_format_call, calls)]))
            message = {"role": role, "content": text}
        if follows_result and _is_text_from(message, "user"):
            # Merge the two user messages, since many templates require the roles to alternate.
            runs[-1].append(message)
        else:
            runs.append([message])
        follows_result = role == "tool" and isinstance(content, str)
    plain = [
        run[-1] | {"content": "\n".join(each["content"] for each in run)} if run[1:] else run[0]
        for run in runs
    ]
    if not tools:
        return plain

    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = _FALLBACK_INSTRUCTIONS.format(tools=listed)
    if _is_text_from(plain[0], "system", "developer"):
        instructions = f"{plain.pop(0)['content']}\n\n{instructions}"
    if not use_system_role and plain and _is_text_from(plain[0], "user"):
        return [plain[0] | {"content": f"{instructions}\n\n{plain[0]['content']}"}, *plain[1:]]
    return [{"role": "system", "content": instructions}, *plain]


def _group_results(messages: Sequence[Json]) -> Iterator[tuple[Json, Sequence[Json]]]:
    """Yield each message with the tool results that come straight after it."""
    starts = [i for i, message in enumerate(messages) if i == 0 or message["role"] != "tool"]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        yield messages[start], messages[start + 1 : end]


def _write_result(result: Json) -> Json:
    start, end = f"{RESULT_START}\n", "\n</tool_response>"
    if isinstance(content := result["content"], str):
        return {"role": "user", "content": start + content + end}
    parts = [{"type": "text", "text": start}, *content, {"type": "text", "text": end}]
    return {"role": "user", "content": parts}


def _is_text_from(message: Json, *roles: str) -> bool:
    return message["role"] in roles and isinstance(message["content"], str)


def _parse_arguments(call: Json) -> object:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):  # a token limit may have cut the JSON short
            return from_json(arguments)
    return arguments


def _complete_call(call: Json, default_id: str) -> Json:
    return call | {"id": str(call.get("id") or default_id), "type": "function"}


def _decode_call(call: Json) -> Json:
    function = {"name": call["function"]["name"], "arguments": _parse_arguments(call)}
    return {"id": call["id"], "type": "function", "function": function}


def _encode_call(call: Json) -> Json:
    """Arguments that are not an object, such as JSON that was cut short, become one's value."""
    function, arguments = call["function"], _parse_arguments(call)
    if not isinstance(arguments, dict):
        arguments = {"arguments": arguments}
    elif isinstance(text := function.get("arguments"), str) and text:
        return call
    return call | {"function": function | {"arguments": json.dumps(arguments, ensure_ascii=False)}}


def _shorten_id(call_id: str) -> str:
    if len(call_id) == CALL_ID_LENGTH and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:CALL_ID_LENGTH]


def _format_call(call: Json) -> str:
    return FALLBACK_FORMAT.write_calls([(call["function"]["name"], _parse_arguments(call))])

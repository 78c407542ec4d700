"""Rewrites a conversation's earlier tool calls and results into a form that a template takes."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence

from pydantic_core import from_json

from berth.protocol.markup import fill
from berth.protocol.tool_calls.base import CALL_ID_LENGTH, ToolCallFormat
from berth.utils.validation import Json

RESULT_START = "<tool_response>"
_TOOL_INSTRUCTIONS = """You can use these functions:
<tools>
{tools}
</tools>
To use one, answer in this form, and its result will follow:
{call}"""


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


def number_ids(messages: Sequence[Json], form: str, counts_all_calls: bool) -> list[Json]:
    """Replace each id that is not a call's name and a number in the given form."""
    numbered: list[Json] = []
    new_ids: dict[str, str] = {}
    num_earlier = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            numbers = enumerate(calls, num_earlier if counts_all_calls else 0)
            renamed = [_number_call(call, form, number) for number, call in numbers]
            new_ids |= {old["id"]: new["id"] for old, new in zip(calls, renamed, strict=True)}
            message, num_earlier = message | {"tool_calls": renamed}, num_earlier + len(calls)
        elif message.get("tool_call_id") in new_ids:
            message = message | {"tool_call_id": new_ids[message["tool_call_id"]]}
        numbered.append(message)
    return numbered


def write_calls_as_text(messages: Sequence[Json], call_format: ToolCallFormat) -> list[Json]:
    """Move each message's calls into its content, as the model wrote them."""
    written: list[Json] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            text = call_format.write_calls([(c["function"]["name"], _to_object(c)) for c in calls])
            if isinstance(content := message.get("content") or "", str):
                content = f"{content}\n{text}" if content else text
            else:
                content = [*content, {"type": "text", "text": text}]
            message = {k: v for k, v in message.items() if k != "tool_calls"} | {"content": content}
        written.append(message)
    return written


def write_results_as_text(messages: Sequence[Json]) -> list[Json]:
    """Make a user's message of each run of tool results."""
    runs: list[list[Json]] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        message = _write_result(message) if is_result else message
        if follows_result and _is_text_from(message, "user"):
            # Merge the two user messages, since many templates require the roles to alternate.
            runs[-1].append(message)
        else:
            runs.append([message])
        follows_result = is_result and _is_text_from(message, "user")
    return [
        run[-1] | {"content": "\n".join(each["content"] for each in run)} if run[1:] else run[0]
        for run in runs
    ]


def describe_tools(
    messages: Sequence[Json],
    tools: Sequence[Json],
    call_format: ToolCallFormat,
    *,
    use_system_role: bool,
) -> list[Json]:
    """List the tools at the start of a conversation, with an example of a call."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = call_format.write_calls([("FUNCTION", {"KEY": "VALUE"})])
    instructions, rest = _TOOL_INSTRUCTIONS.format(tools=listed, call=example), list(messages)
    if _is_text_from(rest[0], "system", "developer"):
        instructions = f"{rest.pop(0)['content']}\n\n{instructions}"
    if not use_system_role and rest and _is_text_from(rest[0], "user"):
        return [rest[0] | {"content": f"{instructions}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [{"role": "system", "content": instructions}, *rest]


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


def _number_call(call: Json, form: str, number: int) -> Json:
    prefix = fill(form, name=call["function"]["name"], id="")
    return call if call["id"].startswith(prefix) else call | {"id": f"{prefix}{number}"}


def _to_object(call: Json) -> Json:
    """Arguments that are not an object, such as JSON that was cut short, become one's value."""
    arguments = _parse_arguments(call)
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def _encode_call(call: Json) -> Json:
    function = call["function"]
    text = function.get("arguments")
    if text and isinstance(text, str) and isinstance(_parse_arguments(call), dict):
        return call
    text = json.dumps(_to_object(call), ensure_ascii=False)
    return call | {"function": function | {"arguments": text}}


def _shorten_id(call_id: str) -> str:
    if len(call_id) == CALL_ID_LENGTH and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:CALL_ID_LENGTH]

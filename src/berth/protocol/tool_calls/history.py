"""Rewrites a conversation's earlier tool calls and results into a form that a template takes."""

import contextlib
import hashlib
import json
from collections.abc import Sequence

from pydantic_core import from_json

from berth.protocol.tool_calls.base import CALL_ID_LENGTH, ToolCallFormat
from berth.protocol.tool_calls.formats import FALLBACK_FORMAT
from berth.utils.validation import Json

_FALLBACK_INSTRUCTIONS = """You can use these functions:
<tools>
{tools}
</tools>
To use one, answer in this form, and its result will follow:
<tool_call>
{{"name": "FUNCTION", "arguments": {{"KEY": "VALUE"}}}}
</tool_call>"""


def adapt_tool_calls(messages: Sequence[Json], call_format: ToolCallFormat) -> list[Json]:
    """Adapt messages for a template that renders tool calls itself.

    Templates expect a call's arguments as an object, where the API has a string of JSON.
    """
    adapted: list[Json] = []
    for message in messages:
        calls = [_adapt_call(call, call_format) for call in message.get("tool_calls") or ()]
        message = {key: value for key, value in message.items() if key != "tool_calls"}
        if "tool_call_id" in message:
            message["tool_call_id"] = _adapt_call_id(message["tool_call_id"], call_format)
        groups = [[call] for call in calls] if call_format.one_call_per_message else [calls]
        adapted += [message | {"tool_calls": group} for group in groups] if calls else [message]
    return adapted


def write_tools_as_text(
    messages: Sequence[Json], tools: Sequence[Json], *, use_system_role: bool
) -> list[Json]:
    """Write tools, calls and results into the messages, for a template that has no tool support."""
    plain: list[Json] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], message.get("content", "")
        if role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        elif calls := message.get("tool_calls"):
            text = "\n".join(filter(None, [str(content), *map(_format_call, calls)]))
            message = {"role": role, "content": text}
        if follows_result and _is_text_from(message, "user"):
            # Merge the two user messages, since many templates require the roles to alternate.
            message = message | {"content": f"{plain.pop()['content']}\n{message['content']}"}
        plain.append(message)
        follows_result = role == "tool"
    if not tools:
        return plain

    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = _FALLBACK_INSTRUCTIONS.format(tools=listed)
    if _is_text_from(plain[0], "system", "developer"):
        instructions = f"{plain.pop(0)['content']}\n\n{instructions}"
    if not use_system_role and plain and _is_text_from(plain[0], "user"):
        return [plain[0] | {"content": f"{instructions}\n\n{plain[0]['content']}"}, *plain[1:]]
    return [{"role": "system", "content": instructions}, *plain]


def _is_text_from(message: Json, *roles: str) -> bool:
    return message["role"] in roles and isinstance(message["content"], str)


def _parse_arguments(call: Json) -> object:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):  # a token limit may have cut the JSON short
            return from_json(arguments)
    return arguments


def _adapt_call(call: Json, call_format: ToolCallFormat) -> Json:
    function = {"name": call["function"]["name"], "arguments": _parse_arguments(call)}
    call_id = _adapt_call_id(call.get("id"), call_format)
    return {"id": call_id, "type": "function", "function": function}


def _adapt_call_id(call_id: object, call_format: ToolCallFormat) -> str:
    """Hash an id that the template would refuse, such as one that another server generated."""
    text = str(call_id)
    if not call_format.requires_short_ids or (len(text) == CALL_ID_LENGTH and text.isalnum()):
        return text
    return hashlib.sha256(text.encode()).hexdigest()[:CALL_ID_LENGTH]


def _format_call(call: Json) -> str:
    prefix = FALLBACK_FORMAT.start_marker + FALLBACK_FORMAT.format_prefix(call["function"]["name"])
    arguments = json.dumps(_parse_arguments(call), ensure_ascii=False)
    return prefix + arguments + FALLBACK_FORMAT.call_suffix

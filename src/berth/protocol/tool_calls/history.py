"""A conversation's calls and results, in the form that a chat template takes."""

import contextlib
import hashlib
import json
from collections.abc import Sequence

from pydantic_core import from_json

from berth.protocol.structured_output import Json
from berth.protocol.tool_calls.formats import HERMES, ID_LENGTH, ToolCallFormat

_INSTRUCTIONS = """You can use these functions:
<tools>
{tools}
</tools>
To use one, answer in this form, and its result will follow:
<tool_call>
{{"name": "FUNCTION", "arguments": {{"KEY": "VALUE"}}}}
</tool_call>"""


def for_template(messages: Sequence[Json], form: ToolCallFormat) -> list[Json]:
    """Templates want arguments as objects, where the API has JSON in a string."""
    adapted: list[Json] = []
    for message in messages:
        calls = [_call(call, form) for call in message.get("tool_calls") or ()]
        message = {key: value for key, value in message.items() if key != "tool_calls"}
        if "tool_call_id" in message:
            message["tool_call_id"] = _id(message["tool_call_id"], form)
        groups = [[call] for call in calls] if form.one_in_a_message else [calls]
        adapted += [message | {"tool_calls": group} for group in groups] if calls else [message]
    return adapted


def as_plain_text(messages: Sequence[Json], tools: Sequence[Json], has_system: bool) -> list[Json]:
    """For a template that knows nothing of tools. The model is asked for Hermes's format."""
    plain: list[Json] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], message.get("content", "")
        if role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        elif calls := message.get("tool_calls"):
            written = "\n".join(filter(None, [str(content), *map(_written, calls)]))
            message = {"role": role, "content": written}
        if follows_result and message["role"] == "user" and isinstance(message["content"], str):
            # Many templates want the roles to alternate.
            message = message | {"content": f"{plain.pop()['content']}\n{message['content']}"}
        plain.append(message)
        follows_result = role == "tool"
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = _INSTRUCTIONS.format(tools=listed)
    if plain[0]["role"] in ("system", "developer") and isinstance(plain[0]["content"], str):
        text = f"{plain.pop(0)['content']}\n\n{text}"
    if (
        not has_system
        and plain
        and plain[0]["role"] == "user"
        and isinstance(plain[0]["content"], str)
    ):
        return [plain[0] | {"content": f"{text}\n\n{plain[0]['content']}"}, *plain[1:]]
    return [{"role": "system", "content": text}, *plain]


def _arguments(call: Json) -> object:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):  # it may have been cut short
            return from_json(arguments)
    return arguments


def _call(call: Json, form: ToolCallFormat) -> Json:
    function = {"name": call["function"]["name"], "arguments": _arguments(call)}
    return {"id": _id(call.get("id"), form), "type": "function", "function": function}


def _id(given: object, form: ToolCallFormat) -> str:
    """A conversation may have begun with another server's."""
    text = str(given)
    if form.vllm_parser != "mistral" or (len(text) == ID_LENGTH and text.isalnum()):
        return text
    return hashlib.sha256(text.encode()).hexdigest()[:ID_LENGTH]


def _written(call: Json) -> str:
    arguments = json.dumps(_arguments(call), ensure_ascii=False)
    return HERMES.opener + HERMES.head_for(call["function"]["name"]) + arguments + HERMES.tail

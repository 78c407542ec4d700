"""Renders short conversations with a chat template, to see what the template makes of them.

Nothing here runs a template. The caller gives a function that does so in a sandbox.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from berth.protocol.message_style import MessageStyle
from berth.utils.validation import Json

# Takes a template's source and its variables. Returns None if the template refuses them.
Render = Callable[[str, Json], str | None]
Conversation = str | Sequence[Json]

_FUNCTION, _EXTRA_KEY = "look_up_word", "extra_key"
_ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
_MARKER = re.compile("probe[0-9]+")
_DEFINITION: Json = {
    "name": _FUNCTION,
    "description": "Looks up a word.",
    "parameters": {
        "type": "object",
        "properties": {
            "word": {"type": "string", "description": "The word."},
            "limit": {"type": "integer", "description": "The number of meanings."},
        },
        "required": ["word"],
    },
}


@dataclass(frozen=True)
class Prober:
    """Renders conversations that are written with a letter for each message.

    The letters are the keys of `_ROLES`, with `c` for a call, `p` for two parallel calls and `t`
    for a tool result. Each text and each call holds a marker that should appear in the prompt.

    Attributes:
        tools_variable: The variable that holds `tools`, besides the usual one.
        variables: Other variables for every conversation.
    """

    source: str
    render_template: Render
    tools: list[Json] | None = None
    tools_variable: str = "tools"
    style: MessageStyle = field(default_factory=MessageStyle)
    variables: Json = field(default_factory=dict)

    def with_style(self, **changes: bool | str | None) -> Self:
        return replace(self, style=replace(self.style, **changes))  # type: ignore[arg-type]

    def render(self, conversation: Conversation, **variables: object) -> str | None:
        """Return the prompt, or None if the template refuses the conversation."""
        context: Json = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
        context |= {"tools": self.tools, self.tools_variable: self.tools, "documents": None}
        context |= {"messages": self.style.apply(_to_messages(conversation))}
        return self.render_template(self.source, context | self.variables | variables)

    def shows(self, *conversations: Conversation) -> bool:
        """Whether each conversation's prompt has all of its markers, in order."""
        for messages in map(_to_messages, conversations):
            found = _MARKER.findall(self.render(messages) or "")
            if list(dict.fromkeys(found)) != _MARKER.findall(str(messages)):
                return False
        return True

    def render_reply(self, conversation: Conversation, **variables: object) -> str:
        """Return the part of the prompt that follows the text of the first message."""
        return (self.render(conversation, **variables) or "").rpartition(write_marker(0))[2]

    @property
    def describes_tools(self) -> bool:
        return _FUNCTION in (self.render("u") or "")

    @property
    def prints_parts(self) -> bool:
        """Whether content that is a list of parts is printed as a list, with all of its keys."""
        part = {"type": "text", "text": write_marker(1), _EXTRA_KEY: 1}
        return _EXTRA_KEY in self.render_reply(edit_chat("uau", 1, content=[part]))


def write_marker(index: int) -> str:
    """Return the text of the message at an index."""
    return f"probe{index}"


def write_chat(letters: str, id_prefix: str = "call0000") -> list[Json]:
    """Return the messages for some letters, as `Prober` describes them."""
    messages: list[Json] = []
    for index, letter in enumerate(letters):
        marker = write_marker(index)
        if letter in _ROLES:
            messages.append({"role": _ROLES[letter], "content": marker})
        elif letter == "t":
            call_id = f"{id_prefix}{letters[:index].count('t')}"
            result = {"role": "tool", "tool_call_id": call_id, "name": _FUNCTION}
            messages.append(result | {"content": marker})
        else:
            numbers = range(2 if letter == "p" else 1)
            calls = [_write_call(f"{id_prefix}{n}", f"{marker}{n}") for n in numbers]
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
    return messages


def edit_chat(letters: str, index: int, **fields: object) -> list[Json]:
    """Write a conversation with other values in one message. None removes a key."""
    messages = write_chat(letters)
    messages[index] = _update(messages[index], fields)
    return messages


def define_tool(**fields: object) -> list[Json]:
    """Return a list of one tool, with these fields in place of its own. None removes a key."""
    return [{"type": "function", "function": _update(_DEFINITION, fields)}]


def _to_messages(conversation: Conversation) -> Sequence[Json]:
    return write_chat(conversation) if isinstance(conversation, str) else conversation


def _write_call(call_id: str, marker: str) -> Json:
    function = {"name": _FUNCTION, "arguments": {"word": marker, "limit": 2}}
    return {"id": call_id, "type": "function", "function": function}


def _update(original: Json, fields: Json) -> Json:
    return {key: value for key, value in (original | fields).items() if value is not None}

"""Finds what a chat template can do, by rendering short conversations and reading the prompts.

Nothing here runs a template. The caller gives a function that does so in a sandbox.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from berth.protocol.chat_template import ChatTemplateInfo
from berth.protocol.conversation import ConversationRules
from berth.protocol.thinking import EFFORT_VARIABLES, EFFORTS, NO_EFFORT, SWITCHES, ThinkingControls
from berth.utils.validation import Json

# Takes a template's source and its variables. Returns None if the template refuses them.
Render = Callable[[str, Json], str | None]

_ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
_MARKER = re.compile("probe[0-9]+")
_FUNCTION, _RESULT_NAME, _UNKNOWN_EFFORT = "look_up_word", "result_name", "unheard"
_DEFINITION: Json = {
    "name": _FUNCTION,
    "description": "Looks up a word.",
    "parameters": {
        "type": "object",
        "properties": {"word": {"type": "string", "description": "The word."}},
        "required": ["word"],
    },
}


def probe_template(default: str, tool_use: str, render: Render) -> ChatTemplateInfo:
    """Inspect a model's templates. One that renders no plain chat is judged by its source."""
    info = ChatTemplateInfo.from_source(default or tool_use, tool_use)
    plain = _Prober(default, render, tools=None)
    if not plain.shows("uau"):
        plain = _Prober(default, render, tools=[])
    if plain.shows("uau"):
        info = replace(
            info,
            rules=plain.find_rules(),
            thinking=plain.find_thinking(info.thinking.can_think),
            requires_tool_list=plain.tools is not None,
        )
    with_tools = _Prober(tool_use, render, _define_tool())
    if with_tools.shows("uau"):
        describes_tools = with_tools.describes_tools
        # A template that refuses the probe's call may still take one as its engine writes it.
        renders_calls = with_tools.shows("uct") or with_tools.render("uct") is None
        info = replace(
            info,
            tool_rules=with_tools.find_rules(),
            supports_tools=info.supports_tools and describes_tools,
            supports_tool_history=info.supports_tools and describes_tools and renders_calls,
            tool_call_format=info.tool_call_format if describes_tools and renders_calls else None,
        )
    return info


class _Prober:
    """Renders conversations that are written with a letter for each message.

    The letters are the keys of `_ROLES`, with `c` for a call, `p` for two parallel calls and `t`
    for a tool result. Each text and each call holds a marker that should appear in the prompt.
    """

    def __init__(self, source: str, render: Render, tools: list[Json] | None) -> None:
        self._source, self._render, self.tools = source, render, tools
        self._arguments_are_text = False
        self.describes_tools = _FUNCTION in (self.render("u") or "")
        if not self.shows("uct"):  # llama.cpp gives such a template the arguments as a string.
            self._arguments_are_text = True

    def render(self, conversation: str | Sequence[Json], **variables: object) -> str | None:
        messages = self._write(conversation) if isinstance(conversation, str) else conversation
        defaults = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
        context = {"messages": messages, "tools": self.tools, "documents": None}
        return self._render(self._source, defaults | context | variables)

    def shows(self, *conversations: str | Sequence[Json]) -> bool:
        """Whether each conversation's prompt has all of its markers, in order."""
        for each in conversations:
            messages = self._write(each) if isinstance(each, str) else each
            found = _MARKER.findall(self.render(messages) or "")
            if list(dict.fromkeys(found)) != _MARKER.findall(str(messages)):
                return False
        return True

    def find_rules(self) -> ConversationRules:
        shows = self.shows
        allows_later_system = shows("uasu", "us", "usau")
        knows_developer = "developer" in self._source and shows("du")
        rules = ConversationRules(
            allows_system=shows("su"),
            allows_developer=knows_developer and (shows("uadu") or not allows_later_system),
            allows_repeated_systems=shows("ssu"),
            allows_later_system=allows_later_system,
            allows_system_as_reply=shows("usu", "us"),
            keeps_system_after_reply=shows("sua"),
            allows_system_alone=shows("s") and self._starts_reply("s"),
            allows_no_user=shows("a") or not shows("au"),
            # Llama's templates, given tools, print the first message as a user's whatever it is.
            allows_assistant_first=shows("au") and self.render("au") != self.render("uu"),
            allows_repeated_users=shows("uu"),
            allows_repeated_assistants=shows("uaau"),
            allows_empty_assistant=shows(self._edit("uau", 1, content="")),
            requires_tool_description=self._refuses_tool(description=None),
            requires_tool_parameters=self._refuses_tool(parameters=None),
            requires_tool_properties=self._refuses_tool(parameters={}),
        )
        if not shows("uct"):
            return rules
        return replace(
            rules,
            # Mistral's templates describe the tools in a user's message, and so need one.
            allows_call_first=shows("ct") and self._keeps_tools("ct"),
            allows_text_before_call=shows("uact"),
            allows_user_after_result=shows("uctu"),
            allows_lone_result=shows(self._edit("ut", 1, name=None)),
            allows_parallel_calls=shows("uptt"),
            requires_short_ids=not shows(self._write("uct", id_prefix="toolu_0123456789")),
            requires_result_names=self._requires_result_names(),
        )

    def find_thinking(self, can_think: bool) -> ThinkingControls:
        switch = next(filter(self._is_switch, SWITCHES), None)
        controls = ThinkingControls(can_think=can_think or bool(switch), switch=switch)
        for name in (name for name in EFFORT_VARIABLES if name in self._source):
            on = {switch: SWITCHES[switch][True]} if switch else {}
            prompts = {e: self.render("u", **on, **{name: e}) for e in (*EFFORTS, _UNKNOWN_EFFORT)}
            unknown = prompts.pop(_UNKNOWN_EFFORT)
            efforts = [e for e, p in prompts.items() if p and (p != unknown or self._quotes(e))]
            if efforts and len({unknown, *prompts.values()}) > 1:
                # A template that prints any effort prints "none" too, but its model still thinks.
                off_efforts = filter(self._quotes, (NO_EFFORT, "no_think"))
                off = next((e for e in off_efforts if self.render("u", **{name: e})), None)
                controls = replace(controls, can_think=True, effort_variable=name)
                return replace(controls, efforts=tuple(efforts), off_effort=off)
        return controls

    def _is_switch(self, name: str) -> bool:
        if name not in self._source:
            return False
        off, on = (self.render("u", **{name: value}) for value in SWITCHES[name])
        return bool(off and on) and off != on

    def _quotes(self, word: str) -> bool:
        return f'"{word}"' in self._source or f"'{word}'" in self._source

    def _starts_reply(self, conversation: str) -> bool:
        """Whether the template writes its generation prompt, if it has one, after these roles."""
        plain, other = (
            self.render(each) != self.render(each, add_generation_prompt=False)
            for each in ("u", conversation)
        )
        return other or not plain

    def _refuses_tool(self, **fields: object) -> bool:
        prompt = self.render("u", tools=_define_tool(**fields))
        return self.describes_tools and _FUNCTION not in (prompt or "")

    def _keeps_tools(self, conversation: str) -> bool:
        without, prompt = self.render(conversation, tools=None), self.render(conversation)
        return not self.describes_tools or prompt != without

    def _requires_result_names(self) -> bool:
        """Whether a result without a name is refused, or leaves a gap where the name belongs."""
        named = self.render(self._edit("uct", 2, name=_RESULT_NAME)) or ""
        unnamed = self.render(self._edit("uct", 2, name=None))
        has_gap = _RESULT_NAME in named and named.replace(_RESULT_NAME, "") == unnamed
        return unnamed is None or has_gap

    def _edit(self, conversation: str, index: int, **fields: object) -> list[Json]:
        """Write a conversation with other values in one message. None removes a key."""
        messages = self._write(conversation)
        messages[index] = {k: v for k, v in (messages[index] | fields).items() if v is not None}
        return messages

    def _write(self, conversation: str, id_prefix: str = "call0000") -> list[Json]:
        messages: list[Json] = []
        for index, letter in enumerate(conversation):
            marker = f"probe{index}"
            if letter in _ROLES:
                messages.append({"role": _ROLES[letter], "content": marker})
            elif letter == "t":
                call_id = f"{id_prefix}{conversation[:index].count('t')}"
                result = {"role": "tool", "tool_call_id": call_id, "name": _FUNCTION}
                messages.append(result | {"content": marker})
            else:
                numbers = range(2 if letter == "p" else 1)
                calls = [self._write_call(f"{id_prefix}{n}", f"{marker}{n}") for n in numbers]
                messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        return messages

    def _write_call(self, call_id: str, marker: str) -> Json:
        arguments = f'{{"word": "{marker}"}}' if self._arguments_are_text else {"word": marker}
        function = {"name": _FUNCTION, "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}


def _define_tool(**fields: object) -> list[Json]:
    """Return a list of one tool, with these fields in place of its own. None removes a key."""
    function = {key: value for key, value in (_DEFINITION | fields).items() if value is not None}
    return [{"type": "function", "function": function}]

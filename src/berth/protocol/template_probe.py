"""Finds what a chat template can do, by rendering short conversations and reading the prompts."""

from dataclasses import replace

from berth.protocol import format_probe
from berth.protocol.chat_template import ChatTemplateInfo
from berth.protocol.conversation import ConversationRules
from berth.protocol.prober import (
    Prober,
    Render,
    define_tool,
    edit_chat,
    write_chat,
    write_marker,
)
from berth.protocol.thinking import EFFORT_VARIABLES, EFFORTS, NO_EFFORT, SWITCHES, ThinkingControls
from berth.utils.validation import Json

_TOOLS_VARIABLES = ("tools", "xml_tools")  # The second is SmolLM3's.
_IMAGE_PARTS = ({"type": "image"}, {"type": "image_url", "image_url": {"url": "picture"}})
_RESULT_NAME, _UNKNOWN_WORD = "result_name", "unheard"


def probe_template(default: str, tool_use: str, render: Render) -> ChatTemplateInfo | None:
    """Inspect a model's templates. Return None if neither of them renders a plain chat."""
    plain = _find_prober(default, render, None) or _find_prober(default, render, [])
    with_tools = _find_prober(tool_use, render, define_tool())
    requires_tool_list = plain is not None and plain.tools is not None
    if not (plain := plain or with_tools):
        return None
    thinking = _find_thinking(plain)
    # Many templates write reasoning only while thinking is on.
    on, off = (thinking.resolve(is_on, None, {})[0] for is_on in (True, False))
    thinker = format_probe.find_reasoning_style(replace(plain, variables=on))
    reasoning = format_probe.find_reasoning_format(thinker, replace(thinker, variables=off))
    _, plain = format_probe.find_tool_call_format(replace(thinker, variables={}), reasoning)
    rules = _find_rules(plain)
    info = ChatTemplateInfo(
        rules=rules,
        tool_rules=rules,
        style=plain.style,
        tool_style=plain.style,
        thinking=replace(thinking, can_think=thinking.can_think or reasoning is not None),
        reasoning_format=reasoning,
        opens_reasoning=reasoning is not None and reasoning.is_open(plain.render("u") or ""),
        renders_images=_renders_images(plain),
        requires_tool_list=requires_tool_list,
    )
    return _add_tools(info, with_tools, on) if with_tools else info


def _find_prober(source: str, render: Render, tools: list[Json] | None) -> Prober | None:
    """Return a prober whose messages the template renders, if there is one."""
    prober = Prober(source, render, tools)
    styles = (
        prober,
        prober.with_style(content_is_parts=True),
        prober.with_style(requires_reasoning=True),
    )
    return next((styled for styled in styles if styled.shows("uau")), None)


def _add_tools(info: ChatTemplateInfo, prober: Prober, thinking_on: Json) -> ChatTemplateInfo:
    choices = (replace(prober, tools_variable=name) for name in _TOOLS_VARIABLES)
    prober = next((each for each in choices if each.describes_tools), prober)
    call_format, prober = format_probe.find_tool_call_format(prober, info.reasoning_format)
    rules, supports_tools = _find_rules(prober), prober.describes_tools
    # A template that refuses the probe's call may still take one as its engine writes it.
    may_render_calls = supports_tools and not call_format and prober.render("uct") is None
    return replace(
        info,
        supports_tools=supports_tools,
        supports_tool_history=rules.renders_calls or may_render_calls,
        tool_call_format=call_format,
        tools_variable=prober.tools_variable,
        tool_rules=rules,
        tool_style=format_probe.find_reasoning_style(replace(prober, variables=thinking_on)).style,
    )


def _find_rules(prober: Prober) -> ConversationRules:
    shows = prober.shows
    allows_later_system = shows("uasu", "us", "usau")
    rules = ConversationRules(
        allows_system=shows("su"),
        allows_developer=_knows_developer(prober) and (shows("uadu") or not allows_later_system),
        allows_repeated_systems=shows("ssu"),
        allows_later_system=allows_later_system,
        allows_system_as_reply=shows("usu", "us"),
        keeps_system_after_reply=shows("sua"),
        allows_system_alone=shows("s") and _starts_reply(prober, "s"),
        allows_no_user=shows("a") or not shows("au"),
        # Llama's templates, given tools, print the first message as a user's whatever it is.
        allows_assistant_first=shows("au") and prober.render("au") != prober.render("uu"),
        allows_repeated_users=shows("uu"),
        allows_repeated_assistants=shows("uaau"),
        allows_empty_assistant=shows(edit_chat("uau", 1, content="")),
        requires_tool_description=_refuses_tool(prober, description=None),
        requires_tool_parameters=_refuses_tool(prober, parameters=None),
        requires_tool_properties=_refuses_tool(prober, parameters={}),
    )
    if not shows("uct"):
        return replace(rules, renders_calls=False, renders_results=shows("uat", "uattau"))
    return replace(
        rules,
        # Mistral's templates describe the tools in a user's message, and so need one.
        allows_call_first=shows("ct") and _keeps_tools(prober, "ct"),
        allows_text_before_call=shows("uact"),
        allows_user_after_result=shows("uctu"),
        allows_lone_result=shows(edit_chat("ut", 1, name=None)),
        allows_parallel_calls=shows("uptt"),
        requires_short_ids=not shows(write_chat("uct", "toolu_0123456789"), write_chat("uct", "c")),
        requires_result_names=_requires_result_names(prober),
    )


def _knows_developer(prober: Prober) -> bool:
    """Whether the role is rendered, and not just as a role with any other name would be."""
    other = prober.render(edit_chat("du", 0, role=_UNKNOWN_WORD)) or ""
    as_any_role = other.lower().replace(_UNKNOWN_WORD, "developer")
    return prober.shows("du") and (prober.render("du") or "").lower() != as_any_role


def _starts_reply(prober: Prober, letters: str) -> bool:
    """Whether the template writes its generation prompt, if it has one, after these roles."""
    plain, other = (
        prober.render(each) != prober.render(each, add_generation_prompt=False)
        for each in ("u", letters)
    )
    return other or not plain


def _refuses_tool(prober: Prober, **fields: object) -> bool:
    changed = replace(prober, tools=define_tool(**fields))
    return prober.describes_tools and not changed.describes_tools


def _keeps_tools(prober: Prober, letters: str) -> bool:
    without = replace(prober, tools=None).render(letters)
    return not prober.describes_tools or prober.render(letters) != without


def _requires_result_names(prober: Prober) -> bool:
    """Whether a result without a name is refused, or leaves a gap where the name belongs."""
    named = prober.render(edit_chat("uct", 2, name=_RESULT_NAME)) or ""
    unnamed = prober.render(edit_chat("uct", 2, name=None))
    has_gap = _RESULT_NAME in named and named.replace(_RESULT_NAME, "") == unnamed
    return unnamed is None or has_gap


def _renders_images(prober: Prober) -> bool:
    """Whether an image adds something to the prompt, in a template that does not print lists."""
    text = {"type": "text", "text": write_marker(0)}
    without = prober.render(edit_chat("u", 0, content=[text]))
    prompts = (prober.render(edit_chat("u", 0, content=[part, text])) for part in _IMAGE_PARTS)
    if not without or prober.prints_parts:
        return False
    return any(prompt and prompt.split() != without.split() for prompt in prompts)


def _find_thinking(prober: Prober) -> ThinkingControls:
    switch = next((name for name in SWITCHES if _is_switch(prober, name)), None)
    controls = ThinkingControls(can_think=bool(switch), switch=switch)
    on = {switch: SWITCHES[switch][True]} if switch else {}
    for name in (name for name in EFFORT_VARIABLES if name in prober.source):
        prompts = {e: prober.render("u", **on, **{name: e}) for e in (*EFFORTS, _UNKNOWN_WORD)}
        unknown = prompts.pop(_UNKNOWN_WORD)
        efforts = [e for e, p in prompts.items() if p and (p != unknown or _quotes(prober, e))]
        if efforts and len({unknown, *prompts.values()}) > 1:
            # A template that prints any effort prints "none" too, but its model still thinks.
            off_efforts = (e for e in (NO_EFFORT, "no_think") if _quotes(prober, e))
            off = next((e for e in off_efforts if prober.render("u", **{name: e})), None)
            controls = replace(controls, can_think=True, effort_variable=name)
            return replace(controls, efforts=tuple(efforts), off_effort=off)
    return controls


def _is_switch(prober: Prober, name: str) -> bool:
    if name not in prober.source:  # This only saves the time to render.
        return False
    off, on = (prober.render("u", **{name: value}) for value in SWITCHES[name])
    return bool(off and on) and off != on


def _quotes(prober: Prober, effort: str) -> bool:
    """Whether the template names an effort. Its default renders just as an unknown one does."""
    return f'"{effort}"' in prober.source or f"'{effort}'" in prober.source

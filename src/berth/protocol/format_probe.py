"""Finds the formats of a template's tool calls and reasoning, from the prompts that it renders."""

import json
from collections.abc import Iterator

import regex

from berth.protocol.markup import any_of, to_pattern
from berth.protocol.message_style import REASONING_KEYS
from berth.protocol.output_parser import OutputSyntax
from berth.protocol.prober import Prober, edit_chat, write_chat, write_marker
from berth.protocol.reasoning import REASONING_FORMATS, ReasoningFormat
from berth.protocol.tool_calls.base import ToolCallFormat
from berth.protocol.tool_calls.formats import TOOL_CALL_FORMATS
from berth.utils.validation import Json

_THOUGHT = "pondering"
_PRINTED_PART = regex.compile("['\"]thinking['\"]")  # Some templates print content as it is.


def find_reasoning_style(prober: Prober) -> Prober:
    """Return a prober that puts a message's reasoning where the template reads it."""
    for key in REASONING_KEYS:
        styled = prober.with_style(reasoning_key=key)
        text = "\0".join(_render_thoughts(styled))
        if _THOUGHT in text and not _PRINTED_PART.search(text):
            both = edit_chat("uct", 1, content="Wait.", reasoning_content=_THOUGHT)
            is_refused = styled.shows("uct") and styled.render(both) is None
            return styled.with_style(allows_text_with_reasoning=not is_refused)
    return prober


def find_reasoning_format(*probers: Prober) -> ReasoningFormat | None:
    """Return the format that a template writes, asks for, or removes from earlier replies.

    The probers differ in their variables, since a template may show it only with thinking on.
    """
    thoughts = "\0".join(text for prober in probers for text in _render_thoughts(prober))
    prompts = "\0".join(prober.render(chat) or "" for prober in probers for chat in ("u", "uau"))

    def is_written(each: ReasoningFormat) -> bool:
        pattern = rf"{to_pattern(each.start)}\s*{_THOUGHT}\s*{to_pattern(each.end)}"
        return bool(regex.search(pattern, thoughts))

    def is_asked_for(each: ReasoningFormat) -> bool:
        return any(cue in prompts for cue in (each.start.strip(), *each.prompt_cues))

    def is_removed(each: ReasoningFormat) -> bool:
        chat = edit_chat("uau", 1, content=f"{each.start}{_THOUGHT}{each.end}{write_marker(1)}")
        return probers[0].shows(chat) and _THOUGHT not in probers[0].render_reply(chat)

    # Families share some tags, so a format that has headers for answers must have its own here.
    formats = [
        each
        for each in REASONING_FORMATS
        if not each.content_starts or any(header in prompts for header in each.content_starts)
    ]
    tests = (is_written, is_asked_for, is_removed)
    return next((each for test in tests for each in formats if test(each)), None)


def find_tool_call_format(
    prober: Prober, reasoning: ReasoningFormat | None
) -> tuple[ToolCallFormat | None, Prober]:
    """Return the format that reads back the template's calls, and a prober in the style for it."""
    is_rendered = False
    for styled, candidates in _list_styles(prober):
        if not styled.shows("uct"):
            continue
        if not is_rendered:
            is_rendered, prober = True, styled
        letters = "uptt" if styled.shows("uptt") else "uct"
        turn = styled.render_reply(letters).partition(write_marker(2))[0]
        calls = [call["function"] for call in write_chat(letters)[1]["tool_calls"]]
        for each in candidates:
            start = _find_calls(each, turn, calls, prober.tools or [])
            if start is not None and _is_turn_header(turn[:start], styled, reasoning):
                return each, styled.with_style(call_id=each.call_id)
    if is_rendered or not prober.describes_tools:
        return None, prober
    prompt = prober.render("u") or ""
    cued = (each for each in TOOL_CALL_FORMATS if any(cue in prompt for cue in each.prompt_cues))
    return next(cued, None), prober


def _render_thoughts(prober: Prober) -> list[str]:
    """Render reasoning in the places where templates keep it: in a last reply, and with a call."""
    reply, call = (edit_chat(chat, 1, reasoning_content=_THOUGHT) for chat in ("ua", "uct"))
    return [prober.render_reply(reply, add_generation_prompt=False), prober.render_reply(call)]


def _list_styles(prober: Prober) -> Iterator[tuple[Prober, tuple[ToolCallFormat, ...]]]:
    """Yield each way to give a template a call, with the formats for which it makes sense."""
    for arguments_are_text in (False, True):
        styled = prober.with_style(arguments_are_text=arguments_are_text)
        yield styled, TOOL_CALL_FORMATS
        for each in TOOL_CALL_FORMATS:
            if each.call_id:  # The template may print the id, and expect the name to be in it.
                yield styled.with_style(call_id=each.call_id, counts_all_calls=True), (each,)


def _find_calls(
    call_format: ToolCallFormat, turn: str, calls: list[Json], tools: list[Json]
) -> int | None:
    """Return where the calls start in a turn, if the format reads exactly these calls from it."""
    if call_format.start_marker.strip() not in turn and not call_format.allows_bare_calls:
        return None
    opening = regex.search(call_format.opening_pattern, turn)
    if not opening and call_format.allows_bare_calls:
        opening = regex.search(call_format.header_pattern, turn)
    # The parser does without the closing markup, but a grammar would force it on the model.
    closing = any_of(to_pattern(end + call_format.list_end) for end in call_format.call_ends)
    if not opening or not regex.search(closing, turn, pos=opening.end()):
        return None
    syntax = OutputSyntax(
        tool_call_format=call_format, tools=tools, allows_bare_calls=call_format.allows_bare_calls
    )
    message = syntax.make_parser().parse_message(turn[opening.start() :])
    found = [call["function"] for call in message.get("tool_calls", ())]
    try:
        found = [each | {"arguments": json.loads(each["arguments"])} for each in found]
    except ValueError:
        return None
    return opening.start() if found == calls else None


def _is_turn_header(text: str, prober: Prober, reasoning: ReasoningFormat | None) -> bool:
    """Whether the text before a call has only what also comes before an answer.

    Anything more is markup that the format lacks, and would end up in a reply's content.
    """
    markup = [to_pattern(part) for part in reasoning.markup if part] if reasoning else []
    ignored = regex.compile(any_of([*sorted(markup, key=len, reverse=True), r"\s"]))
    answers = (prober.render_reply(chat) for chat in ("u", "ua", "uau"))
    return any(ignored.sub("", answer).startswith(ignored.sub("", text)) for answer in answers)

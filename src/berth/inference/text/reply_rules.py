"""Writes the grammar of a whole reply: optional reasoning, and then either content or calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from berth.inference.text.argument_rules import add_arguments
from berth.inference.text.json_rules import build_json_rule
from berth.inference.text.lark import ANY_TEXT, SPACE, Rules, markup_pattern, markup_terminal
from berth.protocol.markup import ANY_SPACE, any_of, escape, to_pattern
from berth.protocol.reasoning import ReasoningFormat
from berth.protocol.structured_output import TextConstraint
from berth.protocol.tool_calls.base import ToolCallFormat
from berth.protocol.tool_calls.formats import FALLBACK_FORMAT
from berth.protocol.tool_calls.schema_cases import ToolSchema
from berth.utils.validation import Json

TEXT_GRAMMAR = "text"  # The name of the second grammar, which has a `TextConstraint`.


@dataclass(frozen=True)
class OutputConstraint:
    """What an output may be.

    Attributes:
        schema: A JSON Schema for the content, which is enforced in full. None allows any text.
        text: A regular expression, choice or grammar for the content, in place of a schema.
        reasoning_format: None if the model may not reason first.
        starts_in_reasoning: Whether the prompt has already opened the reasoning.
        allows_leading_space: Whether the output may start with a space, which is then dropped.
    """

    schema: Json | None = None
    text: TextConstraint | None = None
    tools: Sequence[Json] = ()
    tool_call_format: ToolCallFormat = FALLBACK_FORMAT
    requires_tool_call: bool = False
    allows_parallel_calls: bool = True
    reasoning_format: ReasoningFormat | None = None
    starts_in_reasoning: bool = False
    allows_leading_space: bool = False

    @property
    def allows_bare_calls(self) -> bool:
        """Whether a call may omit its start marker. Beside a schema, it would look like content."""
        is_unambiguous = self.requires_tool_call or self.schema is None
        return bool(self.tools) and self.tool_call_format.allows_bare_calls and is_unambiguous

    @property
    def allows_free_text(self) -> bool:
        return not (self.requires_tool_call or self.text) and self.schema is None


def write_reply_grammar(
    constraint: OutputConstraint, schemas: Sequence[ToolSchema], start_id: int | None = None
) -> str:
    """Return the Lark grammar of every output that satisfies the constraint.

    `schemas` has what to enforce for each tool. `start_id` is the token that opens the reasoning,
    if one does. Raises `ComplexSchemaError`.
    """
    return _ReplyRules(constraint, schemas).write(start_id)


class _ReplyRules:
    """Writes one grammar. Whatever it treats as a call, `OutputSyntax`'s parser does too."""

    def __init__(self, constraint: OutputConstraint, schemas: Sequence[ToolSchema]) -> None:
        self._constraint, self._format = constraint, constraint.tool_call_format
        self._rules = rules = Rules()
        call_end = markup_terminal(*self._format.call_ends)
        # The rule for what follows each function's header, by the expression for its name.
        self._rests = {
            escape(tool["function"]["name"]): rules.add(
                f"{add_arguments(rules, self._format.arguments, schema)} {call_end}"
            )
            for tool, schema in zip(constraint.tools, schemas, strict=True)
        }

    def write(self, start_id: int | None) -> str:
        constraint, rules = self._constraint, self._rules
        reasoning, body = constraint.reasoning_format, rules.reserve()
        starts = [f'" "? {body}' if constraint.allows_leading_space else body]
        if not reasoning:
            rules.define(body, " | ".join(self._list_answers()))
            return rules.write(starts[0])
        start = rules.add_lazy(SPACE + to_pattern(reasoning.start))
        if constraint.text and start_id is not None:
            # As text, the tag could swallow the start of content that only begins as it does.
            start = f"<[{start_id}]>"
        thought = self._add_thought(reasoning, body)
        if reasoning.content_starts:
            messages = self._list_messages(reasoning, body)
            rules.define(body, " | ".join([f"{start} {thought}", *messages]))
            return rules.write(thought if constraint.starts_in_reasoning else body)
        rules.define(body, " | ".join(self._list_answers()))
        starts.append(f"{start} {thought}")
        return rules.write(thought if constraint.starts_in_reasoning else " | ".join(starts))

    def _add_thought(self, reasoning: ReasoningFormat, body: str) -> str:
        """Return the rule for the reasoning after its start, and for all that follows it."""
        rules, call_format = self._rules, self._format
        gap = "" if reasoning.content_starts else r"/[ \n]{1,2}/?"
        text = rules.add_lazy(ANY_TEXT + to_pattern(reasoning.end))
        options = [f"{text} {gap} {markup_terminal(reasoning.separator)} {body}"]
        if self._rests and call_format.ends_reasoning:
            # A thought may mention the start marker, so only the start of a header ends it.
            opening = call_format.start_marker + call_format.list_start + call_format.headers[0]
            before, after = to_pattern(opening, name="\0").split("\0")
            calls = [f"/{name}{after}/ {rest}" for name, rest in self._rests.items()]
            first = f"{rules.add_lazy(ANY_TEXT + before)} {rules.add_choice(calls)}"
            options.append(self._write_calls(first))
        return rules.add_choice(options)

    def _list_answers(self) -> list[str]:
        """Return the alternatives of a reply whose content has no markup around it."""
        constraint, rules = self._constraint, self._rules
        answers = [] if constraint.requires_tool_call else [self._write_content()]
        if not self._rests:
            return answers
        lead = ANY_TEXT if constraint.allows_free_text else SPACE
        firsts = [self._write_first_call(lead)]
        omits_marker = self._format.may_omit_marker
        if constraint.allows_free_text and (constraint.allows_bare_calls or omits_marker):
            # Until a bare header is complete, it may also be the start of the content.
            lead = ANY_TEXT if omits_marker else ANY_SPACE
            for name, rest in self._rests.items():
                headers = any_of(to_pattern(each, name=name) for each in self._format.headers)
                firsts.append(f"{rules.add_lazy(lead + headers)} {self._gap} {rest}")
        elif constraint.allows_bare_calls:
            firsts.append(self._add_call())
        return [*answers, self._write_calls(rules.add_choice(firsts))]

    def _list_messages(self, reasoning: ReasoningFormat, body: str) -> list[str]:
        """Return the alternatives of a reply that is a series of messages, other than reasoning."""
        messages = [self._write_calls(self._write_first_call(SPACE))] if self._rests else []
        if self._constraint.requires_tool_call:
            return messages
        start = markup_terminal(*reasoning.content_starts)
        if not self._constraint.allows_free_text:
            end = markup_terminal(*reasoning.content_ends)
            return [*messages, f"{start} {self._write_content()} {end}?"]
        text = self._rules.add_lazy(ANY_TEXT + any_of(map(to_pattern, reasoning.content_ends)))
        following = f"({markup_terminal(reasoning.separator)} {body})?"
        return [*messages, f"{start} ({self._write_content()} | {text} {following})"]

    def _write_content(self) -> str:
        if self._constraint.schema is not None:
            return self._rules.add(build_json_rule(self._constraint.schema, True))
        return f"@{TEXT_GRAMMAR}" if self._constraint.text else f"/{ANY_TEXT}/"

    def _write_first_call(self, lead: str) -> str:
        """Return the rule for the first call and its markers, after text that matches `lead`."""
        marker = self._format.start_marker
        opening = self._rules.add_lazy(lead + to_pattern(marker)) if marker else ""
        return f"{opening} {markup_terminal(self._format.list_start)} {self._add_call()}"

    def _write_calls(self, first: str) -> str:
        more = f"({markup_terminal(self._format.separator)} {self._add_call()})*"
        more = more if self._constraint.allows_parallel_calls else ""
        return f"{first} {more} {markup_terminal(self._format.list_end)}"

    def _add_call(self) -> str:
        gap, headers = SPACE if self._gap else "", self._format.headers
        return self._rules.add_choice(
            f"/{markup_pattern(*headers, name=name)}{gap}/ {rest}"
            for name, rest in self._rests.items()
        )

    @property
    def _gap(self) -> str:
        """The white space that may follow a header, if the format's own header ends with some."""
        return r"/[ \n]/?" if self._format.headers[0][-1].isspace() else ""

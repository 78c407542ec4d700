"""What a chat template can do, and how to adapt a request to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Self

from berth.protocol.conversation import ConversationRules, fit_messages, fit_tools
from berth.protocol.messages import ChatMessage
from berth.protocol.reasoning import ReasoningFormat
from berth.protocol.requests import ChatRequest
from berth.protocol.thinking import EFFORTS, ThinkingControls
from berth.protocol.tool_calls import history
from berth.protocol.tool_calls.base import THINK_START, ToolCallFormat
from berth.protocol.tool_calls.formats import FALLBACK_FORMAT, detect_format
from berth.utils.validation import Json

# A template that Berth cannot read gets both variables under their usual names.
_USUAL_THINKING = ThinkingControls(
    can_think=True, switch="enable_thinking", effort_variable="reasoning_effort", efforts=EFFORTS
)


@dataclass(frozen=True, kw_only=True)
class ChatTemplateInfo:
    """The abilities of a chat template, as `template_probe.probe_template` finds them.

    A template that cannot render tools gets the tool fallback: the tools, calls and results are
    written into the messages as plain text, and the model is asked to call in `FALLBACK_FORMAT`.

    Attributes:
        supports_tools: The template describes a request's tools.
        supports_tool_history: It also renders earlier calls and their results.
        tool_call_format: None if it has no tool calls, or has them in a format that Berth cannot
            parse.
        rules: The conversations that it renders for a request without tools.
        tool_rules: The same, for a request with tools.
        requires_tool_list: It fails if `tools` is null, and so needs an empty list.
    """

    supports_tools: bool
    supports_tool_history: bool
    tool_call_format: ToolCallFormat | None
    rules: ConversationRules
    tool_rules: ConversationRules
    thinking: ThinkingControls
    requires_tool_list: bool = False
    reasoning_format: ReasoningFormat | None = None

    @classmethod
    def from_source(cls, default: str, tool_use: str | None = None) -> Self:
        """Guess from a template's source. Some checkpoints have a second one for tools."""
        tool_use = default if tool_use is None else tool_use
        mentions_calls = "tool_call" in tool_use.lower() or "ipython" in tool_use
        supports_tools = "tools" in tool_use and mentions_calls
        rules = ConversationRules(
            allows_system="System role not supported" not in default,
            allows_developer="developer" in default,
        )
        switch = "enable_thinking" if "enable_thinking" in default else None
        has_effort = "reasoning_effort" in default
        return cls(
            supports_tools=supports_tools,
            supports_tool_history=supports_tools,
            tool_call_format=detect_format(tool_use),
            rules=rules,
            tool_rules=rules,
            thinking=ThinkingControls(
                can_think=THINK_START in default or "[THINK]" in default or has_effort,
                switch=switch,
                effort_variable="reasoning_effort" if has_effort else None,
                efforts=EFFORTS if has_effort else (),
            ),
        )

    @property
    def supports_system_role(self) -> bool:
        return self.rules.allows_system

    @property
    def supports_developer_role(self) -> bool:
        return self.rules.allows_developer

    @property
    def supports_thinking(self) -> bool:
        return self.thinking.can_think

    @property
    def output_format(self) -> ToolCallFormat:
        """The format in which the model will write calls, given a prompt from `prepare`."""
        return self.tool_call_format or FALLBACK_FORMAT

    def prepare(
        self, messages: Sequence[Json], tools: Sequence[Json]
    ) -> tuple[list[Json], Sequence[Json]]:
        """Return the messages and tools to render, where Berth itself parses the output."""
        if not self.tool_call_format:
            return self.inline_tools(messages, tools), []
        rules = self.tool_rules if tools else self.rules
        adapted = history.adapt_tool_calls(
            history.complete_messages(messages), self.tool_call_format
        )
        return fit_messages(adapted, rules), fit_tools(tools, rules)

    def needs_tool_fallback(self, request: ChatRequest) -> bool:
        """Whether an engine that renders the template would drop the request's tools or calls."""
        if request.tools and not self.supports_tools:
            return True
        return not self.supports_tool_history and any(
            m.role == "tool" or (m.model_extra or {}).get("tool_calls") for m in request.messages
        )

    def inline_tools(
        self, messages: Sequence[Json], tools: Sequence[Json], *, may_continue: bool = False
    ) -> list[Json]:
        """Apply the tool fallback, and return messages that the template renders."""
        plain = history.write_tools_as_text(
            history.complete_messages(messages), tools, use_system_role=self.supports_system_role
        )
        return fit_messages(plain, self.rules, may_continue=may_continue)


def adapt_to_template(request: ChatRequest, template: ChatTemplateInfo | None) -> ChatRequest:
    """Fit a request to the template, for an engine that renders whatever it is sent."""
    request = adapt_thinking(request, template)
    if _is_plain(request, allows_system=not template or template.supports_system_role):
        return request
    if template and template.needs_tool_fallback(request):
        return request  # The fallback changes the roles, and fits the messages afterwards.
    rules = ConversationRules()
    if template:
        rules = template.tool_rules if request.callable_tools else template.rules
    given = [message.model_dump(exclude_unset=True) for message in request.messages]
    messages = history.encode_arguments(history.complete_messages(given))
    may_continue = request.continue_final_message is not False
    update: Json = {}
    if (messages := fit_messages(messages, rules, may_continue=may_continue)) != given:
        update["messages"] = [ChatMessage.model_validate(message) for message in messages]
    if (tools := fit_tools(request.tools, rules)) != request.tools:
        update["tools"] = tools
    return request.model_copy(update=update) if update else request


def _is_plain(request: ChatRequest, *, allows_system: bool) -> bool:
    """Whether the user and the assistant simply take turns, which every template renders."""
    messages = request.messages
    turns = messages[1:] if allows_system and messages[0].role == "system" else messages
    if request.tools or len(turns) % 2 == 0:
        return False
    pairs = zip(turns, cycle(("user", "assistant")))
    return all(m.role == role and m.content and not m.model_extra for m, role in pairs)


def adapt_thinking(request: ChatRequest, template: ChatTemplateInfo | None) -> ChatRequest:
    """Turn a request's thinking fields into template variables, or mark them as ignored."""
    if request.enable_thinking is None and request.reasoning_effort is None:
        return request
    controls, given = (
        template.thinking if template else _USUAL_THINKING,
        request.chat_template_kwargs,
    )
    variables, unused = controls.resolve(request.enable_thinking, request.reasoning_effort, given)
    update: Json = {"enable_thinking": None, "reasoning_effort": None}
    if variables:
        update["chat_template_kwargs"] = variables | given
    adapted = request.model_copy(update=update)
    # An engine that saw the fields would apply its own rules to them.
    adapted.model_fields_set.difference_update(("enable_thinking", "reasoning_effort"))
    return adapted.ignoring(*unused)

"""What a chat template can do, and how to adapt a request to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle

from berth.protocol.conversation import ConversationRules, fit_messages, fit_tools
from berth.protocol.message_style import MessageStyle
from berth.protocol.messages import ChatMessage
from berth.protocol.reasoning import ReasoningFormat
from berth.protocol.requests import ChatRequest
from berth.protocol.thinking import EFFORTS, ThinkingControls
from berth.protocol.tool_calls import history
from berth.protocol.tool_calls.base import ToolCallFormat
from berth.protocol.tool_calls.formats import FALLBACK_FORMAT
from berth.utils.validation import Json

# A template that Berth cannot read gets both variables under their usual names.
_USUAL_THINKING = ThinkingControls(
    can_think=True, switch="enable_thinking", effort_variable="reasoning_effort", efforts=EFFORTS
)
_USUAL_RULES = ConversationRules(allows_developer=False)


@dataclass(frozen=True, kw_only=True)
class ChatTemplateInfo:
    """The abilities of a chat template, as `template_probe.probe_template` finds them.

    If the format of its calls is known, Berth fills in what the template leaves out: it describes
    the tools, or writes earlier calls as text. Otherwise the template may get the tool fallback:
    tools, calls and results are all written as text, and the model calls in `FALLBACK_FORMAT`.

    Attributes:
        supports_tools: The template describes a request's tools.
        supports_tool_history: It renders earlier calls and their results.
        tool_call_format: None if it has no tool calls, or has them in a format that Berth cannot
            parse.
        tools_variable: The variable from which it reads the tools.
        requires_tool_list: It fails if `tools` is null, and so needs an empty list.
        reasoning_format: None if the model does not think, or does so in an unknown format.
        opens_reasoning: By default, its prompt ends inside the reasoning.
        renders_images: It writes a placeholder for an image in a message.
        rules: The conversations that it renders for a request without tools.
        tool_rules: The same, for a request with tools.
        style: The form in which it takes the messages of a request without tools.
        tool_style: The same, for a request with tools.
    """

    supports_tools: bool = False
    supports_tool_history: bool = False
    tool_call_format: ToolCallFormat | None = None
    tools_variable: str = "tools"
    requires_tool_list: bool = False
    thinking: ThinkingControls = field(default_factory=ThinkingControls)
    reasoning_format: ReasoningFormat | None = None
    opens_reasoning: bool = False
    renders_images: bool = False
    rules: ConversationRules = _USUAL_RULES
    tool_rules: ConversationRules = _USUAL_RULES
    style: MessageStyle = field(default_factory=MessageStyle)
    tool_style: MessageStyle = field(default_factory=MessageStyle)

    @property
    def supports_system_role(self) -> bool:
        return self.rules.allows_system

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
            return self.style.apply(self.inline_tools(messages, tools)), []
        rules, style = (self.tool_rules, self.tool_style) if tools else (self.rules, self.style)
        filled = self.fill_tool_gaps(history.complete_messages(messages), tools)
        return style.apply(fit_messages(filled, rules)), fit_tools(tools, rules)

    def write_tool_variables(self, tools: Sequence[Json]) -> Json:
        """Return the variables that give the template the tools from `prepare`."""
        if not tools:
            return {"tools": [] if self.requires_tool_list else None}
        return {"tools": tools, self.tools_variable: tools}

    def fill_tool_gaps(self, messages: list[Json], tools: Sequence[Json]) -> list[Json]:
        """Write what the template would leave out into the messages, in the model's own format."""
        if not (call_format := self.tool_call_format):
            return messages
        rules = self.tool_rules if tools else self.rules
        if not rules.renders_calls:
            messages = history.write_calls_as_text(messages, call_format)
        if not rules.renders_results:
            messages = history.write_results_as_text(messages)
        if tools and not self.supports_tools:
            messages = history.describe_tools(
                messages, tools, call_format, use_system_role=rules.allows_system
            )
        return messages

    def needs_tool_fallback(self, request: ChatRequest) -> bool:
        """Whether the request's tools or calls would be lost, with no known format for them."""
        if self.tool_call_format:
            return False
        if request.tools and not self.supports_tools:
            return True
        return not self.supports_tool_history and any(
            m.role == "tool" or (m.model_extra or {}).get("tool_calls") for m in request.messages
        )

    def inline_tools(
        self, messages: Sequence[Json], tools: Sequence[Json], *, may_continue: bool = False
    ) -> list[Json]:
        """Apply the tool fallback, and return messages that the template renders."""
        plain = history.write_calls_as_text(history.complete_messages(messages), FALLBACK_FORMAT)
        plain = history.write_results_as_text(plain)
        if tools:
            plain = history.describe_tools(
                plain, tools, FALLBACK_FORMAT, use_system_role=self.supports_system_role
            )
        return fit_messages(plain, self.rules, may_continue=may_continue)


def adapt_to_template(request: ChatRequest, template: ChatTemplateInfo | None) -> ChatRequest:
    """Fit a request to the template, for an engine that renders whatever it is sent."""
    request = adapt_thinking(request, template)
    if _is_plain(request, allows_system=not template or template.supports_system_role):
        return request
    if template and template.needs_tool_fallback(request):
        return request  # The fallback changes the roles, and fits the messages afterwards.
    given = [message.model_dump(exclude_unset=True) for message in request.messages]
    messages = history.encode_arguments(history.complete_messages(given))
    rules, described = ConversationRules(), request.tools if request.callable_tools else []
    update: Json = {}
    if template:
        rules = template.tool_rules if described else template.rules
        messages = template.tool_style.fit_ids(template.fill_tool_gaps(messages, described))
        if described and template.tools_variable != "tools":
            variables = {template.tools_variable: fit_tools(described, rules)}
            update["chat_template_kwargs"] = variables | request.chat_template_kwargs
    may_continue = request.continue_final_message is not False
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

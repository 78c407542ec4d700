"""Decides who enforces and parses a chat's tool calls: llama-server wherever it can, or Berth."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from berth.engines.base.rewrites import ReplyParser, ResponseRewriter
from berth.engines.base.tool_fallback import build_call_syntax, force_call_by_schema
from berth.engines.llamacpp.schemas import fit_schema
from berth.engines.llamacpp.second_attempt import SecondAttempt
from berth.protocol.chat_template import ChatTemplateInfo
from berth.protocol.output_parser import OutputSyntax
from berth.protocol.requests import ChatRequest
from berth.protocol.structured_output import get_response_schema
from berth.protocol.tool_calls.base import ToolCallFormat
from berth.utils.validation import Json

AdaptedChat = tuple[ChatRequest, ResponseRewriter | None]
# llama-server's parser for these formats fails on reasoning that it must leave in the content.
_NO_INLINE_REASONING = ("deepseek_v32", "deepseek_v4", "deepseek_v41")


@dataclass(frozen=True)
class ToolCallPolicy:
    """The handling of tools for one model.

    Attributes:
        can_continue: The build can be asked to continue a reply, as a second attempt must.
    """

    template: ChatTemplateInfo | None
    can_continue: bool

    def adapt(self, request: ChatRequest, fit: Callable[[ChatRequest], AdaptedChat]) -> AdaptedChat:
        """Return the chat to send, and any parser. `fit` is what every external engine needs."""
        template = self.template
        if not request.callable_tools or (template and template.needs_tool_fallback(request)):
            chat, parser = fit(request)
            return _fit_forced_call(request, chat), parser
        chat, _ = fit(request.model_copy(update={"tool_choice": "auto"}))
        chat = chat.model_copy(update={"tool_choice": request.tool_choice})
        unparsed, parser = self._unparsed_format, None
        if not self.makes_second_attempt(chat):
            if chat.requires_tool_call and (unparsed or not chat.allows_parallel_calls):
                return _force_call(chat)
            parser = ReplyParser(_build_syntax(chat, unparsed)) if unparsed else None
        if chat.allows_parallel_calls:
            return chat, parser
        return chat, lambda response: _keep_first_call(parser(response) if parser else response)

    def makes_second_attempt(self, chat: ChatRequest) -> bool:
        """Whether a chat from `adapt` gets a `SecondAttempt`."""
        if not (chat.callable_tools and self.can_continue):
            return False
        if chat.n > 1 or chat.logprobs or chat.ends_with_assistant_text:
            return False
        if chat.requires_tool_call:
            # llama-server's grammars for some formats enforce only a part of a strict schema.
            is_enforced = chat.allows_parallel_calls and not self._unparsed_format
            return not (is_enforced or _has_strict_tool(chat))
        # Without a start marker, llama-server takes any `{` for a call, and fails if it is none.
        call_format = self.template and self.template.tool_call_format
        return _has_schema(chat) or bool(call_format and call_format.allows_bare_calls)

    def needs_separate_reasoning(self, chat: ChatRequest) -> bool:
        """Whether the calls of a chat from `adapt` depend on llama-server's separating it."""
        call_format = self.template and self.template.tool_call_format
        if chat.callable_tools and call_format and call_format.name in _NO_INLINE_REASONING:
            return True
        return chat.requires_tool_call and self.makes_second_attempt(chat)

    def build_second_attempt(
        self, chat: ChatRequest, write_body: Callable[[ChatRequest], Json]
    ) -> SecondAttempt:
        """Ask for a call under a schema, or for the client's format, or for unparsed text."""
        allows_text = not (chat.requires_tool_call or _has_schema(chat))
        second, syntax = chat, None
        if chat.requires_tool_call:
            second, syntax = _force_call(chat)[0], build_call_syntax(chat)
        elif allows_text and self.template:
            syntax = _build_syntax(chat, self.template.output_format)
        body = write_body(second.model_copy(update={"tool_choice": "none"}))
        names = {tool["function"]["name"] for tool in chat.callable_tools}
        first_syntax = _build_syntax(chat, self._unparsed_format) if self._unparsed_format else None
        return SecondAttempt(body, first_syntax, syntax, names, allows_text)

    @property
    def _unparsed_format(self) -> ToolCallFormat | None:
        """The model's format, if its template renders no call for llama-server to learn it from."""
        template = self.template
        return (
            template.tool_call_format if template and not template.supports_tool_history else None
        )


def _build_syntax(chat: ChatRequest, call_format: ToolCallFormat) -> OutputSyntax:
    """llama-server hides a start marker that is a control token, unless it parses the format."""
    headers = [call_format.list_start + header for header in call_format.headers]
    shown = replace(call_format, headers=(*call_format.headers, *headers))
    if call_format.allows_bare_calls:  # As in llama-server, such a call may follow text.
        shown = replace(shown, may_omit_marker=True)
    return build_call_syntax(chat, shown)


def _keep_first_call(response: Json) -> Json:
    """llama-server's grammars for some formats ignore `parallel_tool_calls`."""
    for choice in response.get("choices") or ():
        message = choice.get("message") or choice.get("delta") or {}
        calls = enumerate(message.pop("tool_calls", None) or ())
        if first := [call for position, call in calls if call.get("index", position) == 0]:
            message["tool_calls"] = first
    return response


def _has_schema(chat: ChatRequest) -> bool:
    return get_response_schema(chat.response_format) is not None


def _has_strict_tool(chat: ChatRequest) -> bool:
    return any(tool["function"].get("strict") for tool in chat.callable_tools)


def _force_call(request: ChatRequest) -> AdaptedChat:
    chat, parser = force_call_by_schema(request)
    return _fit_forced_call(request, chat), parser


def _fit_forced_call(request: ChatRequest, chat: ChatRequest) -> ChatRequest:
    """Fit any schema with which `chat` forces a call to what llama-server can compile."""
    if chat.response_format == request.response_format:
        return chat
    is_strict = any(tool["function"].get("strict") for tool in request.callable_tools)
    schema = get_response_schema(chat.response_format) or {}
    schema, _ = fit_schema(schema, must_compile=not is_strict)
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    return chat.model_copy(update={"response_format": response_format})

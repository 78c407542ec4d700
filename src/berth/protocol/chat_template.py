"""What a chat template can do, and how to adapt a conversation to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from berth.protocol.requests import ChatRequest
from berth.protocol.tool_calls.base import THINK_START, ToolCallFormat
from berth.protocol.tool_calls.formats import FALLBACK_FORMAT, detect_format
from berth.protocol.tool_calls.history import adapt_tool_calls, write_tools_as_text
from berth.utils.validation import Json


@dataclass(frozen=True)
class ChatTemplateInfo:
    """The abilities of a chat template, judged from its Jinja source without running it.

    A template that cannot render tools gets the tool fallback: the tools, calls and results are
    written into the messages as plain text, and the model is asked to call in `FALLBACK_FORMAT`.
    """

    supports_tools: bool
    # None if the template has no tool calls, or has them in a format that Berth cannot parse.
    tool_call_format: ToolCallFormat | None
    supports_system_role: bool
    supports_developer_role: bool
    supports_thinking: bool

    @classmethod
    def from_source(cls, default: str, tool_use: str | None = None) -> Self:
        """Inspect a template. Some checkpoints have a second one for requests with tools."""
        tool_use = default if tool_use is None else tool_use
        mentions_calls = "tool_call" in tool_use.lower() or "ipython" in tool_use
        return cls(
            supports_tools="tools" in tool_use and mentions_calls,
            tool_call_format=detect_format(tool_use),
            # Some templates drop a system message, and some raise this error for one.
            supports_system_role="system" in default and "System role not supported" not in default,
            supports_developer_role="developer" in default,
            supports_thinking=THINK_START in default,
        )

    @property
    def output_format(self) -> ToolCallFormat:
        """The format in which the model will write calls, given a prompt from `prepare`."""
        return self.tool_call_format or FALLBACK_FORMAT

    def prepare(
        self, messages: Sequence[Json], tools: Sequence[Json]
    ) -> tuple[list[Json], Sequence[Json]]:
        """Return the messages and tools to render, where Berth itself parses the output."""
        if self.tool_call_format:
            prepared = adapt_tool_calls(messages, self.tool_call_format)
        else:
            prepared, tools = self.inline_tools(messages, tools), []
        if not self.supports_developer_role:  # it is OpenAI's newer name for the system role
            prepared = [m | {"role": "system"} if m["role"] == "developer" else m for m in prepared]
        return prepared, tools

    def needs_tool_fallback(self, request: ChatRequest) -> bool:
        """Whether an engine that renders the template would drop the request's tools or calls."""
        return not self.supports_tools and (
            bool(request.tools)
            or any(m.role == "tool" or getattr(m, "tool_calls", None) for m in request.messages)
        )

    def inline_tools(self, messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
        """Apply the tool fallback, and return messages that any template can render."""
        return write_tools_as_text(messages, tools, use_system_role=self.supports_system_role)


def adapt_to_template(request: ChatRequest, template: ChatTemplateInfo | None) -> ChatRequest:
    """Turn a request's thinking fields into template variables, or mark them as ignored."""
    fields = request.model_dump(include={"reasoning_effort", "enable_thinking"}, exclude_none=True)
    if template and not template.supports_thinking:
        return request.ignoring(*fields)
    if not fields:
        return request
    return request.model_copy(
        update={"chat_template_kwargs": fields | request.chat_template_kwargs}
    )

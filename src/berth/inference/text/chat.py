"""Turns a conversation into a prompt, and works out what form the model's reply may take."""

from collections.abc import Sequence
from dataclasses import dataclass

from berth.inference.text.chat_template import ChatTemplate
from berth.inference.text.grammar import OutputConstraint
from berth.protocol.tool_calls import THINK_START, ParserFactory
from berth.utils.validation import Json


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation. Its messages and tools are dictionaries in OpenAI's format.

    Attributes:
        tools: The tools that the prompt describes.
        callable_tools: Those that the model may call in this turn. None means all of them.
        template_kwargs: Extra variables for the chat template.
    """

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    callable_tools: Sequence[Json] | None = None
    requires_tool_call: bool = False
    allows_parallel_calls: bool = True
    template_kwargs: Json | None = None


def render_chat(
    chat: ChatPrompt,
    template: ChatTemplate,
    schema: Json | None,
    *,
    split_reasoning: bool,
    allows_leading_space: bool,
) -> tuple[str, OutputConstraint | None, ParserFactory | None]:
    """Render a conversation whose reply must satisfy `schema`, if one is given.

    Returns the prompt, the reply's constraint (None for free text), and a factory of parsers for
    the reply (None if all of it is content).
    """
    tools = chat.tools if chat.callable_tools is None else chat.callable_tools
    text = template.render(chat.messages, chat.template_kwargs, chat.tools if tools else ())
    # Content that must be JSON cannot hold reasoning, unless the reasoning is split from it.
    may_reason = split_reasoning or schema is None
    constraint = OutputConstraint(
        schema,
        tools,
        template.info.output_format,
        chat.requires_tool_call,
        chat.allows_parallel_calls,
        allows_reasoning=may_reason and (split_reasoning or template.info.supports_thinking),
        starts_in_reasoning=may_reason and text.rstrip().endswith(THINK_START),
        allows_leading_space=allows_leading_space,
    )
    make_parser = None
    if tools or split_reasoning:
        make_parser = constraint.tool_call_format.parser_factory(
            [tool["function"]["name"] for tool in tools],
            split_reasoning=split_reasoning,
            starts_in_reasoning=constraint.starts_in_reasoning,
            allow_bare=constraint.allows_bare_calls,
        )
    return text, constraint if tools or schema is not None else None, make_parser

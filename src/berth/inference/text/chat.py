"""A chat request as one model must see it: its prompt, and the shape of its answer."""

from dataclasses import dataclass

from berth.inference.text.chat_template import ChatTemplate
from berth.inference.text.grammar import OutputConstraint
from berth.protocol.requests import ChatRequest
from berth.protocol.structured_output import get_response_schema
from berth.protocol.tool_calls import history
from berth.protocol.tool_calls.formats import HERMES, THINK_START
from berth.protocol.tool_calls.parser import Notation


@dataclass(frozen=True)
class Conversation:
    prompt: str
    shape: OutputConstraint | None  # if the answer is held to one
    notation: Notation | None  # if it is more than content


def converse(
    request: ChatRequest, template: ChatTemplate, *, splits_reasoning: bool, leading_space: bool
) -> Conversation:
    messages = [message.model_dump() for message in request.messages]
    variables, form = request.chat_template_kwargs, template.call_format
    offered = request.tools if request.callable_tools else []
    if form:
        prompt = template.render(history.for_template(messages, form), variables, offered)
    else:
        prompt = template.render(
            history.as_plain_text(messages, offered, template.has_system), variables
        )

    schema = get_response_schema(request.response_format)
    # Content that must be JSON has no place for reasoning, unless that is split from it.
    may_think = splits_reasoning or schema is None
    shape = OutputConstraint(
        schema,
        request.callable_tools,
        form or HERMES,
        request.requires_tool_call,
        request.allows_parallel_calls,
        may_think and (splits_reasoning or template.mentions_thinking),
        may_think and prompt.rstrip().endswith(THINK_START),
        leading_space,
    )
    notation = None
    if offered or splits_reasoning:
        notation = Notation(
            shape.form,
            [tool["function"]["name"] for tool in shape.tools],
            splits_reasoning=splits_reasoning,
            begins_thinking=shape.begins_thinking,
            may_be_bare=shape.may_be_bare,
        )
    return Conversation(prompt, shape if offered or schema is not None else None, notation)

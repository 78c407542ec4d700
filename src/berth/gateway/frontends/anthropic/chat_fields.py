"""Converts a request of the Messages API into the fields of a chat request."""

from typing import NamedTuple

from berth.gateway.frontends.anthropic import blocks
from berth.gateway.frontends.anthropic.conversation import Conversation
from berth.gateway.frontends.anthropic.schemas import MessagesRequest
from berth.protocol.errors import FieldError, shorten
from berth.utils.validation import Json

_SAME_FIELDS = {
    *("model", "stream", "max_tokens", "temperature", "top_p", "top_k", "num_beams"),
    "escape_special_tokens",
}
_CLIENT_NAMES = {
    "stop": "stop_sequences",
    "enable_thinking": "thinking",
    "thinking_budget_tokens": "thinking.budget_tokens",
    "reasoning_effort": "output_config.effort",
    "response_format": "output_config.format",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
    "continue_final_message": "messages",
}
# Chat's fields that contradict this API, or whose results a message has no place for.
_CHAT_ONLY_FIELDS = {
    *("n", "n_cmpl", "logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids"),
    *("functions", "function_call", "add_generation_prompt", "continue_final_message"),
    "stream_options",
}


class ChatFields(NamedTuple):
    """The arguments of `GatewayFrontend.convert`. `original` keeps only its unused extra fields."""

    original: MessagesRequest
    fields: Json
    client_names: dict[str, str]


def build_chat_fields(request: MessagesRequest) -> ChatFields:
    """Convert a request. Its extra fields are read as they would be on the chat route."""
    if not (messages := Conversation(request).messages):
        raise FieldError("messages", "should have at least one message with content.")
    last = messages[-1]
    fields = request.model_dump(include=_SAME_FIELDS) | {
        "messages": messages,
        "continue_final_message": last["role"] == "assistant" and "tool_calls" not in last,
        "stop": request.stop_sequences,
        # The first event of a stream reports the length of the prompt.
        "stream_options": {"continuous_usage_stats": True} if request.stream else None,
        **_build_thinking_fields(request),
        **_build_tool_fields(request),
    }
    if output_format := request.output_config.format or request.output_format:
        json_schema = {"schema": output_format.json_schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    fields = {name: value for name, value in fields.items() if value is not None}
    client_names = {name: _CLIENT_NAMES[name] for name in fields.keys() & _CLIENT_NAMES.keys()}

    taken = fields.keys() | _CHAT_ONLY_FIELDS
    unused = {name: value for name, value in request.unknown_fields.items() if name in taken}
    extra = {name: value for name, value in request.unknown_fields.items() if name not in taken}
    original = request.model_copy(update={"unknown_fields": unused})
    return ChatFields(original, fields | extra, client_names)


def _build_thinking_fields(request: MessagesRequest) -> Json:
    """A request that says nothing about thinking leaves it to the recipe and the template."""
    configs = [request.output_config, *(message.output_config for message in request.messages)]
    efforts = [config.effort for config in configs if config and config.effort]
    fields: Json = {"reasoning_effort": efforts[-1] if efforts else None}
    if thinking := request.thinking:
        fields["enable_thinking"] = thinking.type != "disabled"
        fields["thinking_budget_tokens"] = thinking.budget_tokens
    return fields


def _build_tool_fields(request: MessagesRequest) -> Json:
    tools, choice = _select_tools(request), request.tool_choice
    if choice.type == "tool" and all(tool.name != choice.name for tool in tools):
        problem = f"asks for {shorten(str(choice.name))!r}, which is not among the custom tools."
    elif choice.type == "any" and not tools:
        problem = "asks for a tool call, but the request has no custom tools."
    elif not tools:
        return {}
    else:
        modes = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
        return {
            "tools": list(map(_convert_tool, tools)),
            "tool_choice": modes.get(choice.type, choice.type),
            "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
        }
    fix = "This server runs no tools itself, so give each tool an input_schema."
    raise FieldError("tool_choice", f"{problem} {fix}")


def _select_tools(request: MessagesRequest) -> list[blocks.ToolDefinition]:
    """Return the custom tools that are on offer at the end of the conversation.

    They are in the order in which they were first offered, which keeps most of a cached prefix.
    """
    tools = {tool.name: tool for tool in request.tools if tool.is_custom}
    if len(tools) < sum(tool.is_custom for tool in request.tools):
        raise FieldError("tools", "has two tools with the same name.")
    is_offered = {name: True for name, tool in tools.items() if not tool.defer_loading}
    # Only a search that the client runs can load a deferred tool later.
    if not is_offered or any(tool.type.startswith("tool_search_tool") for tool in request.tools):
        is_offered = dict.fromkeys(tools, True)
    for block in (block for message in request.messages for block in message.content):
        for part in block.content if isinstance(block, blocks.ToolResultBlock) else [block]:
            match part:
                case blocks.ToolReferenceBlock(tool_name=name) | blocks.ToolUseBlock(name=name):
                    is_offered[name] = True
                case blocks.ToolChangeBlock(tool=changed):
                    if (definition := changed.definition) and definition.is_custom:
                        tools[definition.name] = definition
                    is_offered[(definition or changed).name] = part.type == "tool_addition"
    if request.tool_choice.name:
        is_offered[request.tool_choice.name] = True
    return [tools[name] for name in is_offered if is_offered[name] and name in tools]


def _convert_tool(tool: blocks.ToolDefinition) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function | {"strict": tool.strict or None}}

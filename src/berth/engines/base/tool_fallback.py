"""Makes tool calls work on an external engine, where the engine or the chat template would not."""

from berth.engines.base.rewrites import ReplyParser, ResponseRewriter
from berth.protocol.chat_template import ChatTemplateInfo
from berth.protocol.errors import FieldError
from berth.protocol.messages import ChatMessage
from berth.protocol.output_parser import OutputSyntax
from berth.protocol.reasoning import THINK
from berth.protocol.requests import ChatRequest
from berth.protocol.structured_output import build_arguments_schema
from berth.protocol.tool_calls.base import ToolCallFormat
from berth.protocol.tool_calls.formats import FALLBACK_FORMAT
from berth.utils.validation import Json

TOOL_FIELDS = {"tools", "tool_choice", "parallel_tool_calls"}


def apply_tool_fallback(
    request: ChatRequest, template: ChatTemplateInfo | None
) -> tuple[ChatRequest, ResponseRewriter | None]:
    """Return the request to send, and a parser if the engine will return calls as text."""
    if template and template.needs_tool_fallback(request):
        parser = ReplyParser(build_call_syntax(request)) if request.callable_tools else None
        return _inline_tools(request, template), parser
    if request.tools and not request.callable_tools:
        return request.model_copy(update={"tools": []}), None
    if request.requires_tool_call and not request.allows_parallel_calls:
        # Unconstrained, the engines let the model write any amount of text and never call.
        return force_call_by_schema(request)
    return request, None


def force_call_by_schema(request: ChatRequest) -> tuple[ChatRequest, ResponseRewriter]:
    """Ask for exactly one call as a JSON answer, and return the parser for that answer."""
    update = {"tool_choice": "none", "response_format": _single_call_format(request)}
    return request.model_copy(update=update), ReplyParser(build_call_syntax(request))


def build_call_syntax(
    request: ChatRequest, call_format: ToolCallFormat = FALLBACK_FORMAT
) -> OutputSyntax:
    """Describe the calls that an engine will return as text. Any reasoning stays where it is."""
    return OutputSyntax(
        tool_call_format=call_format,
        tools=request.callable_tools,
        allows_bare_calls=True,
        reasoning_format=THINK,
    )


def _inline_tools(request: ChatRequest, template: ChatTemplateInfo) -> ChatRequest:
    """Write the tools, calls and results into the messages, since the template ignores them."""
    tools = request.tools if request.callable_tools else []
    messages = [message.model_dump() for message in request.messages]
    may_continue = request.continue_final_message is not False
    messages = template.inline_tools(messages, tools, may_continue=may_continue)
    fields: Json = {"tools": [], "tool_choice": "auto"}
    fields["messages"] = [ChatMessage.model_validate(message) for message in messages]
    if request.requires_tool_call:
        fields["response_format"] = _single_call_format(request)
    elif tools and request.response_format["type"] != "text":
        problem = "This model and engine cannot combine it with tools. Leave out one of the two."
        raise FieldError("response_format", problem)
    return request.model_copy(update=fields)


def _single_call_format(request: ChatRequest) -> Json:
    """Return a `response_format` that allows exactly one call to one of the request's tools.

    Each tool's schema moves under `$defs`, and its own definitions get a prefix.
    """
    calls = []
    definitions: Json = {}
    for index, tool in enumerate(request.callable_tools):
        schema, prefix = build_arguments_schema(tool), f"tool{index}"
        for keyword in ("$defs", "definitions"):
            if isinstance(nested := schema.pop(keyword, None), dict):
                for name, definition in nested.items():
                    definitions[f"{prefix}-{name}"] = _relocate_refs(definition, prefix)
        definitions[prefix] = _relocate_refs(schema, prefix)
        properties = {
            "name": {"const": tool["function"]["name"]},
            "arguments": {"$ref": f"#/$defs/{prefix}"},
        }
        closed = {"required": list(properties), "additionalProperties": False}
        calls.append({"type": "object", "properties": properties, **closed})
    schema = {"anyOf": calls, "$defs": definitions}
    return {"type": "json_schema", "json_schema": {"name": "call", "schema": schema}}


def _relocate_refs(schema: object, prefix: str) -> object:
    """Point every `$ref` at the place to which `_single_call_format` moves its target."""
    if isinstance(schema, list):
        return [_relocate_refs(item, prefix) for item in schema]
    if not isinstance(schema, dict):
        return schema
    relocated = {key: _relocate_refs(item, prefix) for key, item in schema.items()}
    if isinstance(target := schema.get("$ref"), str):
        suffix = target[1:].replace("/$defs/", "-", 1).replace("/definitions/", "-", 1)
        relocated["$ref"] = f"#/$defs/{prefix}{suffix}"
    return relocated

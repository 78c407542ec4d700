"""Turns a request and the items of its conversation into the fields of a chat request."""

import json
from collections.abc import Sequence

from pydantic_core import from_json

from berth.gateway.frontends.responses.items import (
    CallOutputItem,
    CompactionItem,
    ContentPart,
    CustomCallItem,
    FunctionCallItem,
    ImageContent,
    InputItem,
    MessageItem,
    ReasoningItem,
    SearchCallItem,
    ToolsItem,
    decode_opaque,
)
from berth.gateway.frontends.responses.request import ResponsesRequest
from berth.gateway.frontends.responses.tools import (
    CUSTOM_ARGUMENT,
    SEARCH_TOOL_NAME,
    ToolSet,
    flatten_name,
)
from berth.protocol.errors import FieldError
from berth.utils.validation import Json

_SHARED_FIELDS = {
    *("model", "stream", "temperature", "top_p", "presence_penalty", "frequency_penalty"),
    *("num_beams", "parallel_tool_calls"),
}
_CLIENT_NAMES = {
    "messages": "input",
    "max_completion_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "logprobs": "include",
}
# A response has no place for what these fields of a chat request ask for.
_CHAT_ONLY_FIELDS = (
    *("n", "n_cmpl", "functions", "function_call", "logprobs", "prompt_logprobs"),
    "return_token_ids",
)
_SUMMARY_PREFACE = "The earlier part of this conversation was replaced by this summary:\n\n"


class Conversation:
    """What the model is shown for a request.

    `items` ends with the request's own, with any references resolved.

    Attributes:
        fields: The fields of the chat request.
        client_names: This API's names for those fields.
        request: The request, whose unknown fields are now only those that `fields` lacks.
    """

    def __init__(self, request: ResponsesRequest, items: Sequence[InputItem]) -> None:
        added_tools = (tool for item in items if isinstance(item, ToolsItem) for tool in item.tools)
        self.tools = ToolSet([*request.tools, *added_tools])  # This order keeps a cached prefix.
        self._messages: list[Json] = []
        self._function_names: dict[str, str] = {}  # by call id
        if request.instructions:
            self._messages.append({"role": "system", "content": request.instructions})
        for item in items:
            self._add_item(item)
        if not self._messages:
            raise FieldError("input", "is required. Send a string, or a list that has a message.")

        own = self._build_fields(request)
        self.client_names = {key: name for key, name in _CLIENT_NAMES.items() if key in own}
        for index, message in enumerate(self._messages):
            if not isinstance(message["content"], str):  # A text model refuses its image.
                self.client_names[f"messages[{index}].content"] = "input"
        extra = dict(request.unknown_fields)
        unused = {key: extra.pop(key) for key in (*own, *_CHAT_ONLY_FIELDS) if key in extra}
        self.fields = extra | own
        if self._messages[-1]["role"] == "assistant" and "add_generation_prompt" not in extra:
            # An answer that was cut short is continued. After a whole one, a new turn begins.
            is_cut = isinstance(items[-1], MessageItem) and items[-1].status != "completed"
            self.fields.setdefault("continue_final_message", is_cut)
        self.request = request.model_copy(update={"unknown_fields": unused})
        if any(isinstance(i, ReasoningItem) and i.encrypted_content and not i.text for i in items):
            self.request = self.request.ignoring("input[].encrypted_content")

    def _build_fields(self, request: ResponsesRequest) -> Json:
        fields = request.model_dump(include=_SHARED_FIELDS, exclude_unset=True) | {
            "messages": self._messages,
            "escape_special_tokens": request.escape_special_tokens,
            "max_completion_tokens": request.max_output_tokens,
            "reasoning_effort": request.reasoning.effort,
            "response_format": request.text.format.to_response_format(),
            **self.tools.build_chat_fields(request.tool_choice),
        }
        if request.includes_logprobs:
            fields |= {"logprobs": True, "top_logprobs": request.top_logprobs}
        return {key: value for key, value in fields.items() if value is not None}

    def _add_item(self, item: InputItem) -> None:
        match item:
            case MessageItem():
                content = _convert_content(item.content)
                if item.role == "assistant" and isinstance(content, str):
                    self._extend_answer("content", content)
                else:
                    self._messages.append({"role": item.role, "content": content})
            case ReasoningItem() if text := item.text:
                self._extend_answer("reasoning_content", text)
            case FunctionCallItem():
                name = flatten_name(item.name, item.namespace)
                self._add_call(item.call_id, name, _repair_arguments(item.arguments))
            case CustomCallItem():
                name = flatten_name(item.name, item.namespace)
                self._add_call(item.call_id, name, _dump({CUSTOM_ARGUMENT: item.input}))
            case SearchCallItem():
                self._add_call(item.call_id, SEARCH_TOOL_NAME, _dump(item.arguments))
            case CallOutputItem():
                self._add_result(item.call_id, _convert_content(item.output))
            case ToolsItem(type="tool_search_output"):
                names = ", ".join(ToolSet(item.tools).function_names) or "none"
                self._add_result(item.call_id, f"Tools found, which you can now call: {names}.")
            case CompactionItem():
                summary = f"{_SUMMARY_PREFACE}{decode_opaque(item.encrypted_content)}"
                self._messages.append({"role": "user", "content": summary})

    def _open_answer(self) -> Json:
        """Return the assistant's current message. A turn's reasoning, text and calls share one."""
        last = self._messages[-1] if self._messages else None
        if not (last and last["role"] == "assistant" and isinstance(last["content"], str)):
            self._messages.append({"role": "assistant", "content": ""})
        return self._messages[-1]

    def _extend_answer(self, key: str, text: str) -> None:
        message = self._open_answer()
        message[key] = "\n\n".join(filter(None, (message.get(key), text)))

    def _add_call(self, call_id: str, name: str, arguments: str) -> None:
        self._function_names[call_id] = name
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._open_answer().setdefault("tool_calls", []).append(call)

    def _add_result(self, call_id: str, content: str | list[Json]) -> None:
        message = {"role": "tool", "tool_call_id": call_id, "content": content}
        if name := self._function_names.get(call_id):  # Some templates print it.
            message["name"] = name
        self._messages.append(message)


def _convert_content(parts: str | Sequence[ContentPart]) -> str | list[Json]:
    """Return a chat message's content, which is a list only if it has an image."""
    if isinstance(parts, str):
        return parts
    texts = [part.text for part in parts if not isinstance(part, ImageContent)]
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [
        {"type": "image_url", "image_url": {"url": part.image_url}}
        if isinstance(part, ImageContent)
        else {"type": "text", "text": part.text}
        for part in parts
    ]


def _repair_arguments(arguments: str) -> str:
    """Wrap arguments that are not a JSON object, such as those of a call that was cut short.

    Agents keep such a call in their history, and an engine would refuse every later turn.
    """
    try:
        if isinstance(from_json(arguments), dict):
            return arguments
    except ValueError:
        pass
    return _dump({"invalid_arguments": arguments} if arguments.strip() else {})


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

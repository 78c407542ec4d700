"""Converts Anthropic's messages of content blocks into the messages of a chat request."""

import json
import re
from collections.abc import Iterable, Iterator

from berth.gateway.frontends.anthropic import blocks
from berth.gateway.frontends.anthropic.schemas import MessagesRequest
from berth.gateway.frontends.anthropic.signatures import read_omitted_thinking
from berth.protocol.errors import FieldError
from berth.utils.validation import Json

# Claude Code begins its system prompt with this line. It varies, which defeats prefix caching.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header.*\n*")
_NAMES_ERROR = re.compile(r"\W*(tool_use_)?error", re.IGNORECASE)


class Conversation:
    """A request's system prompt and messages, in the form that chat templates take.

    As in Anthropic's API, consecutive messages of one role make one turn.

    Attributes:
        messages: The chat messages. An assistant's content is a string, and any other is a list.
    """

    def __init__(self, request: MessagesRequest) -> None:
        self.messages: list[Json] = []
        self._field = "system"  # the part of the request that is being converted
        texts = (_BILLING_HEADER.sub("", block.text) for block in request.system)
        self._add_parts("system", _make_text_parts(*texts))
        self._num_system_messages = len(self.messages)

        last_user = max((i for i, m in enumerate(request.messages) if m.role == "user"), default=-1)
        for index, message in enumerate(request.messages):
            if message.clear_at == "next_user_message" and index < last_user:
                continue
            self._field = f"messages[{index}].content"
            self._add_message(message.role, message.content)

    def _add_message(self, role: str, content: list[blocks.Block]) -> None:
        if role == "user":
            self._add_user_message(content)
            return
        for block in content:
            if isinstance(block, blocks.OpaqueBlock | blocks.ToolChangeBlock):
                continue
            if role == "assistant":
                self._add_assistant_block(block)
            elif isinstance(block, blocks.TextBlock):
                self._add_parts(role, _make_text_parts(block.text))
            else:
                raise self._misplaced_error(block, "a system")

    def _add_user_message(self, content: list[blocks.Block]) -> None:
        """Add the tool results first, because templates expect them right after their calls."""
        parts: list[Json] = []
        for block in content:
            if isinstance(block, blocks.ToolResultBlock):
                parts += self._add_tool_result(block)
            elif isinstance(block, blocks.CompactionBlock):
                self._add_summary(block.content)
            elif isinstance(block, blocks.ReadableBlock | blocks.OpaqueBlock):
                parts += _render_blocks([block])
            else:
                raise self._misplaced_error(block, "a user")
        if not parts and (not self.messages or self.messages[-1]["role"] not in ("user", "tool")):
            parts = [{"type": "text", "text": ""}]  # Even an empty message ends the last turn.
        self._add_parts("user", parts)

    def _add_assistant_block(self, block: blocks.Block) -> None:
        match block:
            case blocks.TextBlock():
                self._append_to_assistant("content", block.text)
            case blocks.ThinkingBlock():
                reasoning = block.thinking or read_omitted_thinking(block.signature)
                self._append_to_assistant("reasoning_content", reasoning)
            case blocks.ToolUseBlock():
                arguments = json.dumps(block.input, ensure_ascii=False)
                function = {"name": block.name, "arguments": arguments}
                call = {"id": block.id, "type": "function", "function": function}
                self._open_assistant_message().setdefault("tool_calls", []).append(call)
            case blocks.ToolResultBlock(type="mcp_tool_result"):
                self._add_parts("user", self._add_tool_result(block))
            case blocks.ServerToolResultBlock():
                text = json.dumps(_drop_opaque_values(block.content), ensure_ascii=False)
                self._add_tool_message(block.tool_use_id, text)
            case blocks.CompactionBlock():
                self._add_summary(block.content)
            case _:
                raise self._misplaced_error(block, "an assistant")

    def _open_assistant_message(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]

    def _append_to_assistant(self, field: str, text: str) -> None:
        """Add no separator, because Anthropic splits text in mid-sentence around a citation."""
        if text:
            message = self._open_assistant_message()
            message[field] = message.get(field, "") + text

    def _add_tool_result(self, block: blocks.ToolResultBlock) -> list[Json]:
        """Add the result's text, and return its images, which templates take only from a user."""
        parts = list(_render_blocks(block.content))
        text = "\n".join(part["text"] for part in parts if part["type"] == "text")
        if (block.is_error or block.status == "failed") and not _NAMES_ERROR.match(text):
            text = f"Error: {text}"  # A chat message has no field for this.
        self._add_tool_message(block.tool_use_id, text)
        return [part for part in parts if part["type"] != "text"]

    def _add_tool_message(self, call_id: str, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _add_summary(self, summary: str) -> None:
        if summary:
            del self.messages[self._num_system_messages :]
            self._add_parts("user", _make_text_parts(summary))

    def _add_parts(self, role: str, parts: list[Json]) -> None:
        if not parts:
            return
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        self.messages[-1]["content"] += parts

    def _misplaced_error(self, block: blocks.Block, kind: str) -> FieldError:
        problem = f"has a block of type {block.type!r}, which cannot be in {kind} message."
        return FieldError(self._field, problem)


def _make_text_parts(*texts: str) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts if text]


def _render_blocks(content: Iterable[blocks.ReadableBlock | blocks.OpaqueBlock]) -> Iterator[Json]:
    """Yield the text parts and the image parts that show these blocks to the model."""
    for block in content:
        match block:
            case blocks.TextBlock():
                yield from _make_text_parts(block.text)
            case blocks.ImageBlock(source=image):
                url = f"data:{image.media_type};base64,{image.data}"
                yield {"type": "image_url", "image_url": {"url": url}}
            case blocks.DocumentBlock(source=source):
                yield from _make_text_parts(block.title, block.context, source.data)
                yield from _render_blocks(source.content)
            case blocks.SearchResultBlock():
                yield from _make_text_parts(block.title, block.source)
                yield from _render_blocks(block.content)
            case blocks.ToolReferenceBlock():
                yield from _make_text_parts(f"The tool {block.tool_name} is now available.")


def _drop_opaque_values(value: object) -> object:
    """Remove the encrypted and the base64 data, which would fill the context to no purpose."""
    if isinstance(value, list):
        return list(map(_drop_opaque_values, value))
    if not isinstance(value, dict):
        return value
    is_base64 = value.get("type") == "base64"
    return {
        key: _drop_opaque_values(item)
        for key, item in value.items()
        if not key.startswith("encrypted_") and not (is_base64 and key == "data")
    }

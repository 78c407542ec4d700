"""Writes a generation as an Anthropic message, or as the named events of its stream."""

import re
import uuid

from pydantic_core import to_json

from berth.gateway.frontends.anthropic.errors import format_error
from berth.gateway.frontends.anthropic.signatures import sign_thinking
from berth.gateway.frontends.anthropic.tool_input import ToolInput
from berth.gateway.frontends.writer import ResponseWriter
from berth.protocol.errors import ApiError
from berth.protocol.events import (
    Finish,
    GenerationEvent,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    Usage,
)
from berth.protocol.sse import encode_event
from berth.utils.validation import Json

_ContentEvent = TextDelta | ReasoningDelta | ToolCallDelta
_TOOL_USE_ID = re.compile(r"[a-zA-Z0-9_-]+")  # Anthropic refuses a history that has any other id.


def frame_named_event(name: str, data: bytes) -> bytes:
    """Frame an event with its name, without which Anthropic's clients skip it."""
    return f"event: {name}\n".encode() + encode_event(data)


def _encode(name: str, **fields: object) -> bytes:
    return frame_named_event(name, to_json({"type": name, **fields}))


class MessageWriter(ResponseWriter):
    """Builds one message. Its blocks are written one at a time, and each ends before the next."""

    def __init__(self, model: str, max_tokens: int | None, *, omits_thinking: bool) -> None:
        self._id = f"msg_{uuid.uuid4().hex}"
        self._model = model
        self._max_tokens = max_tokens
        self._omits_thinking = omits_thinking
        self._has_started = False
        self._finish: Finish | None = None
        self._usage = Usage(0, 0)

        self._content: list[Json] = []  # the blocks that have ended
        self._block: Json = {}  # the open block, as it was announced
        self._pieces: list[str] = []  # the open block's text or reasoning
        self._input = ToolInput()  # the open block's arguments
        self._call_index = -1  # of the latest call to be announced
        self._space = ""  # whitespace that would be a block of its own, unless text follows
        self._postponed: list[_ContentEvent] = []  # what arrived in the middle of a call

    def add(self, event: GenerationEvent) -> bytes:
        if isinstance(event, Usage):
            self._usage = event
            return self._start_message()
        if isinstance(event, Finish):
            self._finish = event
            return b""
        return self._start_message() + self._add_content(event)

    def finish(self) -> bytes:
        data = self._start_message()
        while self._postponed:
            postponed, self._postponed = self._postponed, []
            data += self._end_block() + b"".join(map(self._add_content, postponed))
        if self._space and self._call_index < 0:
            data += self._add_text("")
        data += self._end_block()
        data += _encode("message_delta", delta=self._describe_stop(), usage=self._count_tokens())
        return data + _encode("message_stop")

    def fail(self, error: ApiError) -> bytes:
        """Leave the open block unfinished, since a client may run a call as soon as it ends."""
        return frame_named_event("error", format_error(error))

    def keep_alive(self) -> bytes:
        return self._start_message() or _encode("ping")

    def build_body(self) -> Json:
        message = {"id": self._id, "type": "message", "role": "assistant", "model": self._model}
        stop = self._describe_stop()
        return message | {"content": self._content, **stop, "usage": self._count_tokens()}

    def _start_message(self) -> bytes:
        """Begin with the first event rather than in `start`, since it has the prompt's length."""
        if self._has_started:
            return b""
        self._has_started = True
        message = self.build_body() | {"stop_reason": None, "stop_sequence": None}
        return _encode("message_start", message=message) + _encode("ping")

    def _add_content(self, event: _ContentEvent) -> bytes:
        in_call = self._block.get("type") == "tool_use"
        if isinstance(event, ToolCallDelta) and event.call_index <= self._call_index:
            is_open = in_call and event.call_index == self._call_index
            return self._add_arguments(event.arguments) if is_open else b""
        if self._postponed or (in_call and not self._input.has_ended):
            self._postponed.append(event)
            return b""
        if isinstance(event, ToolCallDelta):
            return self._start_call(event) + self._add_arguments(event.arguments)
        if isinstance(event, ReasoningDelta):
            return self._add_reasoning(event.text)
        if self._block.get("type") != "text" and not event.text.strip():
            self._space += event.text
            return b""
        return self._add_text(event.text)

    def _add_text(self, text: str) -> bytes:
        text, self._space = self._space + text, ""
        data = b"" if self._block.get("type") == "text" else self._start_block(type="text", text="")
        self._pieces.append(text)
        return data + self._encode_delta(type="text_delta", text=text)

    def _add_reasoning(self, text: str) -> bytes:
        data = b""
        if self._block.get("type") != "thinking":
            data = self._start_block(type="thinking", thinking="", signature="")
        self._pieces.append(text)
        shown = "" if self._omits_thinking else text
        return data + self._encode_delta(type="thinking_delta", thinking=shown)

    def _start_call(self, event: ToolCallDelta) -> bytes:
        call_id = event.call_id or ""
        if not _TOOL_USE_ID.fullmatch(call_id):
            call_id = f"toolu_{uuid.uuid4().hex}"
        self._call_index = event.call_index
        return self._start_block(type="tool_use", id=call_id, name=event.name or "", input={})

    def _add_arguments(self, text: str) -> bytes:
        """Send a delta even if it is empty, so that a long value does not look like a stall."""
        return self._encode_delta(type="input_json_delta", partial_json=self._input.add(text))

    def _start_block(self, **block: object) -> bytes:
        data = self._end_block()
        self._block, self._pieces, self._input, self._space = block, [], ToolInput(), ""
        return data + _encode("content_block_start", index=len(self._content), content_block=block)

    def _end_block(self) -> bytes:
        if not (block := self._block):
            return b""
        text, data = "".join(self._pieces), b""
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "thinking":
            block["thinking"] = "" if self._omits_thinking else text
            block["signature"] = sign_thinking(text, is_omitted=self._omits_thinking)
            data = self._encode_delta(type="signature_delta", signature=block["signature"])
        else:
            rest = self._input.close(is_cut_off=self._is_cut_off)
            block["input"] = self._input.value
            data = self._encode_delta(type="input_json_delta", partial_json=rest)
        data += _encode("content_block_stop", index=len(self._content))
        self._content.append(block)
        self._block = {}
        return data

    def _encode_delta(self, **delta: str) -> bytes:
        return _encode("content_block_delta", index=len(self._content), delta=delta)

    @property
    def _is_cut_off(self) -> bool:
        finish = self._finish
        return finish is not None and (finish.reason == "length" or bool(finish.stop_string))

    def _describe_stop(self) -> Json:
        finish, reason, stop_string = self._finish or Finish(0, "stop"), "end_turn", None
        if finish.reason == "length":
            is_full = self._usage.completion_tokens < (self._max_tokens or 0)
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif finish.stop_string:
            reason, stop_string = "stop_sequence", finish.stop_string
        elif self._call_index >= 0:  # vLLM finishes a forced call with `stop`.
            reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def _count_tokens(self) -> Json:
        """Count as Anthropic does: unlike OpenAI's, its input leaves out the cached tokens."""
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
        }

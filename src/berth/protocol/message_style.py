"""Puts each part of a message where a chat template reads it, and in the type that it expects.

An external engine does this itself, apart from the ids of calls.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from berth.protocol.tool_calls import history
from berth.utils.validation import Json

THINKING_PART = "content"  # Mistral's templates read reasoning from a part of the content.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", THINKING_PART)


@dataclass(frozen=True, kw_only=True)
class MessageStyle:
    """The form in which a template takes messages.

    Attributes:
        content_is_parts: A message's content must be a list of parts, even if it is only text.
        arguments_are_text: A call's arguments are a string of JSON, and not an object.
        call_id: The form of a call's id, as `ToolCallFormat.call_id` has it. Empty means any.
        counts_all_calls: The number in such an id runs through the conversation, and does not
            start again in each message.
        reasoning_key: The member of `REASONING_KEYS` from which it reads reasoning, if any.
        requires_reasoning: Each message of the assistant must have reasoning, even if it is empty.
        allows_text_with_reasoning: A message with calls may have both content and reasoning.
    """

    content_is_parts: bool = False
    arguments_are_text: bool = False
    call_id: str = ""
    counts_all_calls: bool = False
    reasoning_key: str | None = None
    requires_reasoning: bool = False
    allows_text_with_reasoning: bool = True

    def apply(self, messages: Sequence[Json]) -> list[Json]:
        """Restyle the messages that `history.complete_messages` returns."""
        return list(map(self._restyle, self.fit_ids(history.encode_arguments(messages))))

    def fit_ids(self, messages: list[Json]) -> list[Json]:
        """Give calls and their results ids of the form that the model knows."""
        if not self.call_id:
            return messages
        return history.number_ids(messages, self.call_id, self.counts_all_calls)

    def _restyle(self, message: Json) -> Json:
        if "tool_calls" in message and not self.arguments_are_text:
            message = message | {"tool_calls": list(map(_decode_call, message["tool_calls"]))}
        reasoning = message.get("reasoning_content")
        if self.reasoning_key and reasoning and isinstance(reasoning, str):
            message = self._place_reasoning(message, reasoning, self.reasoning_key)
        elif self.requires_reasoning and message["role"] == "assistant":
            message = message | {self.reasoning_key or REASONING_KEYS[0]: ""}
        if self.content_is_parts and isinstance(text := message.get("content"), str):
            message = message | {"content": [{"type": "text", "text": text}]}
        return message

    def _place_reasoning(self, message: Json, reasoning: str, key: str) -> Json:
        text = message.get("content") or ""
        if key == THINKING_PART:
            parts = [{"type": "text", "text": text}] if isinstance(text, str) else text
            return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}
        if text and "tool_calls" in message and not self.allows_text_with_reasoning:
            return message | {"content": "", key: f"{reasoning}\n\n{text}"}
        return message | {key: reasoning}


def _decode_call(call: Json) -> Json:
    function = call["function"]
    return call | {"function": function | {"arguments": json.loads(function["arguments"])}}

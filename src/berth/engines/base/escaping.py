"""Escapes control tokens for an engine that renders and tokenizes a chat itself.

Such an engine reads the name of a control token as that token wherever it stands. The name is
therefore broken with an invisible character, which is taken out again if the model copies it.
"""

import re
from collections.abc import Collection
from typing import Any

from berth.protocol.escaping import TokenEscaper
from berth.protocol.requests import ChatRequest
from berth.utils.validation import Json

# Unlike a zero-width space, it is rare in real text and no usual normalizer removes it.
WORD_JOINER = "\u2060"
_ESCAPED_FIELDS = ("tools", "tool_choice", "chat_template_kwargs")
_TEXT_KEYS = ("content", "reasoning_content", "reasoning", "name", "arguments")


def escape_chat(request: ChatRequest, escaper: TokenEscaper) -> ChatRequest:
    """Escape all that a template reads. If nothing needs it, return the request itself."""
    update: Json = {}
    given = [message.model_dump(exclude_unset=True) for message in request.messages]
    if (escaped := escaper.escape_messages(given)) != given:
        update["messages"] = [
            message if new == old else message.model_validate(new)
            for message, old, new in zip(request.messages, given, escaped, strict=True)
        ]
    for name in _ESCAPED_FIELDS:
        if (value := escaper.escape_value(getattr(request, name))) != getattr(request, name):
            update[name] = value
    documents = request.unknown_fields.get("documents")  # vLLM gives them to the template.
    if (value := escaper.escape_value(documents)) != documents:
        update["unknown_fields"] = request.unknown_fields | {"documents": value}
    return request.model_copy(update=update) if update else request


class JoinerRemover:
    """Removes the word joiner from the escaped tokens that a response copies.

    An agent that reads a file and writes it back would otherwise change it.
    """

    def __init__(self, tokens: Collection[str]) -> None:
        first_chars = re.escape("".join({token.strip()[0] for token in tokens}))
        self._pattern = re.compile(f"(?<=[{first_chars}]){WORD_JOINER}")
        self._last_chars: dict[tuple[object, ...], str] = {}  # A stream may be cut at the joiner.

    def __call__(self, response: Json) -> Json:
        for choice in response.get("choices") or ():
            message = choice.get("message") or choice.get("delta") or {}
            self._restore(message, choice.get("index"))
            for call in message.get("tool_calls") or ():
                self._restore(call.get("function") or {}, choice.get("index"), call.get("index"))
        return response

    def _restore(self, fields: Json, *place: Any) -> None:
        for key in _TEXT_KEYS:
            if (text := fields.get(key)) and isinstance(text, str):
                before = self._last_chars.get((*place, key), " ")
                self._last_chars[*place, key] = text[-1]
                fields[key] = self._pattern.sub("", before + text)[1:]

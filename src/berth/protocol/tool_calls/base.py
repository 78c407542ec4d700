"""The interface of a tool-call format and of its streaming parser."""

import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from berth.utils.validation import Json

THINK_START = "<think>"
THINK_END = "</think>"
CALL_ID_LENGTH = 9  # Mistral's templates refuse ids of any other length
_CALL_ID_ALPHABET = string.ascii_letters + string.digits


def generate_call_id() -> str:
    return "".join(secrets.choice(_CALL_ID_ALPHABET) for _ in range(CALL_ID_LENGTH))


class ToolCallParser(ABC):
    """Splits one choice's text, as it is generated, into reasoning, content and tool calls.

    However the text is cut into pieces, the deltas must add up to the same message.
    """

    @abstractmethod
    def parse_delta(self, text: str, *, last: bool) -> Json:
        """Consume more text, and return the `delta` of an OpenAI chat chunk. It may be empty."""

    @abstractmethod
    def finish_reason(self, reason: str | None) -> str | None:
        """Return `tool_calls` in place of `stop` if the message ended with complete calls."""

    def parse_message(self, text: str) -> Json:
        """Consume the whole text at once, and return an OpenAI chat `message`."""
        message = self.parse_delta(text, last=True)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {"role": "assistant", "content": None if "tool_calls" in message else "", **message}


ParserFactory = Callable[[], ToolCallParser]


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat(ABC):
    """How one family of models writes tool calls. Instances are listed in `formats.FORMATS`."""

    name: str  # the name of vLLM's parser for the same format
    template_markers: tuple[str, ...]  # a chat template that has all of these uses the format
    special_tokens: tuple[str, ...]  # parts of the syntax that a vocabulary may have as one token
    allows_bare_calls: bool = False  # a call at the start of a message needs no start marker
    one_call_per_message: bool = False  # the template refuses a message with several calls
    requires_short_ids: bool = False  # the template wants ids of CALL_ID_LENGTH letters or digits

    @abstractmethod
    def parser_factory(
        self,
        tool_names: Sequence[str],
        *,
        split_reasoning: bool = False,
        starts_in_reasoning: bool = False,
        allow_bare: bool = False,
    ) -> ParserFactory:
        """Prepare to parse one request's output. The result makes a parser for each choice.

        With `split_reasoning`, thinking goes to `reasoning_content`; otherwise it stays in the
        content, with its tags. `starts_in_reasoning` means that the prompt ends with THINK_START.
        """

    @abstractmethod
    def grammar_rules(
        self,
        tools: Sequence[Json],
        json_rule: Callable[[Json, bool], str],
        *,
        after_text: bool,
        allow_bare: bool,
        allow_parallel: bool,
    ) -> dict[str, str]:
        """Return llguidance Lark rules by name. The rule `calls` matches calls of `tools`.

        `json_rule(schema, strict)` gives the rule for JSON that matches a schema. `after_text`
        allows free text before the first call.
        """

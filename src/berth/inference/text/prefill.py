"""Assistant prefill: where in its turn the model stands when the client has begun that turn."""

from dataclasses import dataclass
from typing import Self

from berth.inference.text.tokenizer import remove_marks
from berth.protocol.output_parser import OutputParser, ParserFactory
from berth.protocol.reasoning import ReasoningFormat
from berth.utils.validation import Json

_TEXT_FIELDS = ("reasoning_content", "content")


@dataclass(frozen=True)
class Prefill:
    """The part of the assistant's turn that the prompt already holds.

    Attributes:
        in_reasoning: Whether the prompt ends inside a reasoning block.
        text: The open block's text so far, or else the answer's.
        header: The markup before that answer, in a format whose replies are a series of messages.
    """

    in_reasoning: bool = False
    text: str = ""
    header: str = ""

    @classmethod
    def find(cls, prompt: str, content: str, reasoning: ReasoningFormat) -> Self:
        """Inspect a prompt that ends with `content`, which is empty for a new turn.

        Both may be escaped, and a marker that is escaped counts as text.
        """
        start = reasoning.start.strip()
        header = max(reasoning.content_starts, key=content.rfind, default="")
        if header and content.rfind(header) > content.rfind(start):
            in_reasoning, text = False, content.rpartition(header)[2]
        elif reasoning.end in content and not reasoning.content_starts:
            in_reasoning, text = False, content.rpartition(reasoning.end)[2].lstrip()
        elif content.lstrip().startswith(start):
            in_reasoning, text, header = True, content.partition(start)[2], ""
        else:
            before = prompt.rstrip().removesuffix(content.strip()).rstrip()
            header = next(filter(before.endswith, reasoning.content_starts), "")
            in_reasoning, text = reasoning.is_open(before), content
        return cls(in_reasoning, remove_marks(text), header)


class ContinuationParser(OutputParser):
    """Parses an output that continues `prefill`, and reports only the new text.

    A tool call that the prefill has begun is reported whole, since a part of one is of no use.
    """

    def __init__(self, make_parser: ParserFactory, prefill: str) -> None:
        self._parser = make_parser()
        released = self._parser.parse_delta(prefill, last=False)
        self._calls: list[Json] = released.get("tool_calls", [])
        # The parser holds back text that may begin a marker. The client has that text already.
        whole = make_parser().parse_delta(prefill, last=True)
        self._held = {f: whole.get(f, "")[len(released.get(f, "")) :] for f in _TEXT_FIELDS}

    def parse_delta(self, text: str, *, last: bool) -> Json:
        delta = self._parser.parse_delta(text, last=last)
        for field in filter(delta.get, _TEXT_FIELDS):
            text, held = delta.pop(field), self._held[field]
            self._held[field] = held[len(text) :] if held.startswith(text) else ""
            if new_text := "" if held.startswith(text) else text.removeprefix(held):
                delta[field] = new_text
        if calls := self._calls:
            for call in delta.get("tool_calls", ()):
                if call["index"] == calls[-1]["index"]:
                    calls[-1]["function"]["arguments"] += call["function"]["arguments"]
                else:
                    calls.append(call)
            delta["tool_calls"], self._calls = calls, []
        return delta

    @property
    def has_finished_reasoning(self) -> bool:
        return self._parser.has_finished_reasoning

    def finish_reason(self, reason: str | None) -> str | None:
        return self._parser.finish_reason(reason)

"""Writes a generation as the lines of Ollama's streams, or as one whole response."""

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from pydantic_core import from_json, to_json

from berth.gateway.frontends.ollama.schemas import OllamaChatRequest, OllamaGenerationRequest
from berth.gateway.frontends.writer import ResponseWriter
from berth.protocol.errors import ApiError, ContextLengthError, shorten
from berth.protocol.events import (
    Finish,
    GenerationEvent,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    Usage,
)
from berth.protocol.output_parser import OutputParser
from berth.protocol.tool_calls.base import generate_call_id
from berth.utils.validation import Json

INPUT_TOO_LONG = "the input length exceeds the context length"
# Ollama has two wordings for an overflow, and a client may look for either.
_PROMPT_TOO_LONG = f"{INPUT_TOO_LONG}: the prompt is longer than the context length"


def format_error(error: ApiError) -> bytes:
    """Serialize an error in Ollama's shape. A context overflow begins with Ollama's own words."""
    is_overflow = error.code == ContextLengthError.CODE and error.param != "input"
    return to_json({"error": f"{_PROMPT_TOO_LONG}. {error}" if is_overflow else str(error)})


def format_time(timestamp: float) -> str:
    """Write a Unix time in RFC 3339's form."""
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def to_nanoseconds(seconds: float) -> int:
    """Convert a duration. The result is never zero, because clients divide by it."""
    return max(1, int(seconds * 1e9))


@dataclass
class _Call:
    call_id: str
    name: str
    argument_parts: list[str] = field(default_factory=list)


class OllamaWriter(ResponseWriter):
    """Writes the response of `/api/chat` or of `/api/generate`.

    `finish` does not write the last line. The caller takes that from `build_end`, since it may have
    to add `context`, which needs the engine again. `parser` separates the reasoning of a turn that
    the engine runs as a completion.

    Attributes:
        error: Why the generation failed after it had begun, if it did.
        load_seconds: How long the request waited for its model to load.
        queued_seconds: How long it then waited for a replica.
    """

    def __init__(
        self, body: OllamaGenerationRequest, start_time: float, parser: OutputParser | None = None
    ) -> None:
        self.error: ApiError | None = None
        self.load_seconds = self.queued_seconds = 0.0
        self._body = body
        self._parser = parser
        self._start_time = start_time
        self._sent_time = self._end_time = time.monotonic()
        self._first_output_time: float | None = None
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._logprobs: list[Json] = []
        self._partial_calls: dict[int, _Call] = {}
        self._calls: list[Json] = []
        self._done_reason = "stop"
        self._usage = Usage(0, 0)

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def add(self, event: GenerationEvent) -> bytes:
        if not (self._first_output_time or isinstance(event, Usage)):
            self._first_output_time = time.monotonic()
        match event:
            case TextDelta():
                logprobs = [
                    _convert_logprob(e, self._body.top_logprobs) for e in event.logprobs or ()
                ]
                self._logprobs += logprobs
                return self._add_text(event.text, logprobs)
            case ReasoningDelta():
                self._thoughts.append(event.text)
                return self._write_line("", thinking=event.text)
            case ToolCallDelta():
                if event.call_index not in self._partial_calls:
                    call = _Call(event.call_id or generate_call_id(), event.name or "")
                    self._partial_calls[event.call_index] = call
                self._partial_calls[event.call_index].argument_parts.append(event.arguments)
            case Finish():
                self._done_reason = "length" if event.reason == "length" else "stop"
                return self._add_text("", [], last=True) if self._parser else b""
            case Usage():
                self._usage = event
        return b""

    def finish(self) -> bytes:
        """Send the tool calls, which Ollama gives only whole."""
        self._end_time = time.monotonic()
        for call in self._partial_calls.values():
            text = "".join(call.argument_parts)
            has_ended = self._done_reason == "stop"
            if (arguments := _parse_arguments(text or ("{}" if has_ended else ""))) is not None:
                function = {"index": len(self._calls), "name": call.name, "arguments": arguments}
                self._calls.append({"id": call.call_id, "function": function})
            elif has_ended:  # Otherwise the token limit has cut the call short.
                message = f"error parsing tool call: {shorten(text)!r} is not a JSON object."
                raise ApiError(message, status=500, code="invalid_tool_call")
        return self._write_line("", calls=self._calls) if self._calls else b""

    def fail(self, error: ApiError) -> bytes:
        self.error = error
        return format_error(error) + b"\n"

    def keep_alive(self) -> bytes:
        return self._write_line("")

    def build_body(self) -> Json:
        content = self._build_part(self.text, "".join(self._thoughts), self._calls, self._logprobs)
        return content | self._build_totals()

    def build_end(self) -> Json:
        """Return the last object of the response, which is its only one if it is not streamed."""
        return (
            self._build_part("") | self._build_totals() if self._body.stream else self.build_body()
        )

    def build_empty_response(self, done_reason: str) -> Json:
        """Return the response to a request that only loads or unloads its model."""
        return self._build_part("") | {"done": True, "done_reason": done_reason}

    def _add_text(self, text: str, logprobs: list[Json], *, last: bool = False) -> bytes:
        delta = self._parser.parse_delta(text, last=last) if self._parser else {"content": text}
        text, thinking = delta.get("content", ""), delta.get("reasoning_content", "")
        self._texts.append(text)
        self._thoughts.append(thinking)
        return self._write_line(text, thinking, logprobs=logprobs) if delta or logprobs else b""

    def _write_line(
        self,
        text: str,
        thinking: str = "",
        calls: list[Json] | None = None,
        logprobs: list[Json] | None = None,
    ) -> bytes:
        if not self._body.stream:
            return b""
        return to_json(self._build_part(text, thinking, calls, logprobs)) + b"\n"

    def _build_part(
        self,
        text: str,
        thinking: str = "",
        calls: list[Json] | None = None,
        logprobs: list[Json] | None = None,
    ) -> Json:
        part: Json = {"model": self._body.model_name, "created_at": format_time(time.time())}
        optional = {k: v for k, v in (("thinking", thinking), ("tool_calls", calls)) if v}
        if isinstance(self._body, OllamaChatRequest):
            part["message"] = {"role": "assistant", "content": text, **optional}
        else:
            part |= {"response": text, **optional}
        return part | {"done": False} | ({"logprobs": logprobs} if logprobs else {})

    def _build_totals(self) -> Json:
        """Use the engine's own timings if it has any. Otherwise prefill ends at the first token."""
        first_output_time = self._first_output_time or self._end_time
        waited_seconds = self.load_seconds + self.queued_seconds
        prompt_seconds = first_output_time - self._sent_time - waited_seconds
        eval_seconds = self._end_time - first_output_time
        if (timings := self._usage.timings) and {"prompt_ms", "predicted_ms"} <= timings.keys():
            prompt_seconds, eval_seconds = timings["prompt_ms"] / 1e3, timings["predicted_ms"] / 1e3
        return {
            "done": True,
            "done_reason": self._done_reason,
            "total_duration": to_nanoseconds(time.monotonic() - self._start_time),
            "load_duration": to_nanoseconds(self.load_seconds),
            "prompt_eval_count": self._usage.prompt_tokens,
            "prompt_eval_duration": to_nanoseconds(prompt_seconds),
            "eval_count": self._usage.completion_tokens,
            "eval_duration": to_nanoseconds(eval_seconds),
        }


def _parse_arguments(text: str) -> Json | None:
    try:
        arguments = from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def _convert_logprob(entry: Json, num_alternatives: int = 0) -> Json:
    """Convert one token's entry. A completion lists the chosen token among its alternatives."""
    converted = {"token": entry["token"], "logprob": entry["logprob"]}
    ranked = sorted(entry.get("top_logprobs") or (), key=lambda other: -other["logprob"])
    alternatives = [_convert_logprob(other) for other in ranked[:num_alternatives]]
    optional = {"bytes": entry.get("bytes"), "top_logprobs": alternatives}
    return converted | {key: value for key, value in optional.items() if value}

"""Writes a generation as a response, and as the events of its stream."""

import itertools
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydantic_core import from_json, to_json

from berth.gateway.frontends.responses.items import generate_id
from berth.gateway.frontends.responses.output import (
    CALL_OUTPUTS,
    CallOutput,
    MessageOutput,
    OutputItem,
    ReasoningOutput,
)
from berth.gateway.frontends.responses.request import ResponsesRequest
from berth.gateway.frontends.responses.tools import ToolSet, echo_tools
from berth.gateway.frontends.writer import ResponseWriter
from berth.protocol.errors import ApiError, ContextLengthError
from berth.protocol.events import (
    Finish,
    GenerationEvent,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    Usage,
)
from berth.protocol.sse import DONE_EVENT, encode_event
from berth.utils.validation import Json

_SAMPLING_DEFAULTS = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
_ECHOED_FIELDS = {
    *("instructions", "previous_response_id", "store", "parallel_tool_calls", "top_logprobs"),
    *("max_output_tokens", "metadata", "user", "safety_identifier", "prompt_cache_key"),
}


def describe_request(request: ResponsesRequest, model: str, defaults: Mapping[str, Any]) -> Json:
    """Return the fields in which a response repeats its request. `defaults` are the recipe's."""
    choice: str | Json
    if isinstance(request.tool_choice, str):
        choice = request.tool_choice
    else:
        choice = request.tool_choice.model_dump(exclude_none=True)
        if choice["type"] == "allowed_tools":
            choice = {"mode": "auto", "tools": []} | choice
    given = {**defaults, **request.model_dump(include=set(_SAMPLING_DEFAULTS), exclude_none=True)}
    return {
        "model": model,
        **request.model_dump(include=_ECHOED_FIELDS),
        **{name: given.get(name, default) for name, default in _SAMPLING_DEFAULTS.items()},
        "tools": echo_tools(request.tools),
        "tool_choice": choice,
        "reasoning": {"effort": request.reasoning.effort, "summary": None},
        "text": {"format": request.text.format.echo()},
        "truncation": "disabled",
        "max_tool_calls": None,
        "background": False,
        "service_tier": "default",
    }


def reword_error(error: ApiError) -> ApiError:
    """Give a context overflow this API's wording, by which some agents recognize it."""
    if not isinstance(error, ContextLengthError):
        return error
    message = (
        "Your input exceeds the context window of this model. Please adjust your input and try "
        f"again. This model's maximum context length is {error.context_tokens} tokens, and the "
        f"input has {error.prompt_tokens}. Shorten it, or serve the model with a larger --context."
    )
    reworded = ApiError(message, param="input", code=error.code)
    reworded.details = error.details
    return reworded


def describe_usage(usage: Usage) -> Json:
    """Return a response's `usage`."""
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


class ResponsesWriter(ResponseWriter):
    """Writes one item at a time, and closes it when the next begins.

    `settings` comes from `describe_request`. `on_finish` gets the response before its last event
    is sent, so a client can refer to the response as soon as it has seen the end.
    """

    def __init__(
        self,
        request: ResponsesRequest,
        settings: Json,
        tools: ToolSet,
        on_finish: Callable[[Json], None],
    ) -> None:
        self._request = request
        self._tools = tools
        self._on_finish = on_finish
        self._response: Json = {
            **{"id": generate_id("resp"), "object": "response", "created_at": int(time.time())},
            **{"status": "in_progress", "output": []},
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **settings,
        }
        self._items: list[OutputItem] = []
        self._calls: dict[int, CallOutput] = {}
        self._held_text: list[TextDelta] = []
        self._usage = Usage(0, 0)
        self._is_cut_short = False
        self._sequence_numbers = itertools.count()

    def start(self) -> bytes:
        return self._frame([self._snapshot("created"), self._snapshot("in_progress")])

    def keep_alive(self) -> bytes:
        """Repeat an event that changes nothing. Codex's idle timer does not see SSE comments."""
        return self._frame([self._snapshot("in_progress")])

    def add(self, event: GenerationEvent) -> bytes:
        match event:
            case TextDelta():
                return self._frame(self._add_text(event))
            case ReasoningDelta():
                return self._frame(self._add_reasoning(event.text))
            case ToolCallDelta():
                return self._frame(self._add_call(event))
            case Finish():
                self._is_cut_short = event.reason == "length"
            case Usage():
                self._usage = event
        return b""

    def finish(self) -> bytes:
        status = "incomplete" if self._is_cut_short else "completed"
        has_text = any(delta.text.strip() for delta in self._held_text)
        has_answer = any(not isinstance(item, ReasoningOutput) for item in self._items)
        events = []
        # An agent takes a response with neither a message nor a call for an unfinished turn.
        if has_text or not (has_answer or (self._is_cut_short and self._items)):
            events = self._release_text()
        events += self._close_item(status)
        self._response |= {"status": status, "usage": describe_usage(self._usage)}
        self._response["output"] = [item.to_json() for item in self._items]
        if self._is_cut_short:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._response["completed_at"] = int(time.time())
        self._on_finish(self._response)
        return self._frame([*events, self._snapshot(status)]) + DONE_EVENT

    def fail(self, error: ApiError) -> bytes:
        """End the stream without closing its item, since a client would run a closed call."""
        details = from_json(reword_error(error).to_json())["error"]
        summary = {"code": details["code"] or details["type"], "message": details["message"]}
        if self._items:
            self._items[-1].status = "incomplete"
        output = [item.to_json() for item in self._items]
        self._response |= {"status": "failed", "error": summary, "output": output}
        # OpenAI's reference has the error's fields in the event, and Open Responses nests them.
        event = {"type": "error", **summary, "param": details["param"], "error": details}
        return self._frame([event, self._snapshot("failed")]) + DONE_EVENT

    def build_body(self) -> Json:
        return self._response

    @property
    def _current(self) -> OutputItem | None:
        return self._items[-1] if self._items else None

    def _add_text(self, delta: TextDelta) -> list[Json]:
        if isinstance(self._current, MessageOutput):
            return self._current.extend(delta.text, delta.logprobs or ())
        # White space around a call is no message. Other text must not close an unfinished call.
        self._held_text.append(delta)
        return self._release_text() if delta.text.strip() and not self._calls else []

    def _release_text(self) -> list[Json]:
        events = self._open_item(message := MessageOutput(len(self._items)))
        for delta in self._held_text:
            events += message.extend(delta.text, delta.logprobs or ())
        self._held_text.clear()
        return events

    def _add_reasoning(self, text: str) -> list[Json]:
        if isinstance(self._current, ReasoningOutput):
            return self._current.extend(text)
        is_included = self._request.includes_encrypted_reasoning
        reasoning = ReasoningOutput(len(self._items), has_encrypted_content=is_included)
        return self._open_item(reasoning) + reasoning.extend(text)

    def _add_call(self, delta: ToolCallDelta) -> list[Json]:
        events = []
        if (call := self._calls.get(delta.call_index)) is None:
            tool = self._tools.identify(delta.name or "")
            call_id = delta.call_id or generate_id("call")
            call = CALL_OUTPUTS[tool.type](len(self._items), call_id, tool)
            self._calls[delta.call_index] = call
            events = self._open_item(call)
        return events + call.extend(delta.arguments) if delta.arguments else events

    def _open_item(self, item: OutputItem) -> list[Json]:
        events = self._close_item("completed")
        self._items.append(item)
        return events + item.open()

    def _close_item(self, status: str) -> list[Json]:
        return self._current.close(status) if self._current else []

    def _snapshot(self, stage: str) -> Json:
        return {"type": f"response.{stage}", "response": self._response}

    def _frame(self, events: Iterable[Json]) -> bytes:
        if not self._request.stream:
            return b""
        return b"".join(
            f"event: {event['type']}\n".encode()
            + encode_event(to_json(event | {"sequence_number": next(self._sequence_numbers)}))
            for event in events
        )

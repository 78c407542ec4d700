"""The items of a response's `output`, each with the stream events that build it."""

import contextlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from pydantic_core import from_json

from berth.gateway.frontends.responses.items import encode_opaque, generate_id
from berth.gateway.frontends.responses.tools import CUSTOM_ARGUMENT, ToolIdentity
from berth.utils.validation import Json

_CUSTOM_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_ARGUMENT}"\s*:\s*"')
# The whole characters at the start of a JSON string's contents. A surrogate pair is one character.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]'
    r"|\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4}))*"
)
_LOWEST_LOGPROB = -9999.0  # OpenAI's value for an impossible token, since JSON has no infinity


class OutputItem(ABC):
    """An item that is being generated. `open`, `extend` and `close` return unnumbered events."""

    id_prefix: ClassVar[str]

    def __init__(self, output_index: int) -> None:
        self.id = generate_id(self.id_prefix)
        self.status = "in_progress"
        self._output_index = output_index
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def open(self) -> list[Json]:
        return [self._build_item_event("added")]

    @abstractmethod
    def extend(self, text: str) -> list[Json]:
        """Add generated text."""

    def close(self, status: str) -> list[Json]:
        self.status = status
        return [*self._end_content(), self._build_item_event("done")]

    def to_json(self) -> Json:
        return {"id": self.id, **self._describe(), "status": self.status}

    @abstractmethod
    def _describe(self) -> Json:
        """Return the item's `type` and the fields that go with it."""

    @abstractmethod
    def _end_content(self) -> list[Json]:
        """Return the events that come before the item's last."""

    def _build_event(self, name: str, /, **fields: object) -> Json:
        position = {"item_id": self.id, "output_index": self._output_index}
        return {"type": f"response.{name}", **position, **fields}

    def _build_item_event(self, stage: str) -> Json:
        kind = f"response.output_item.{stage}"
        return {"type": kind, "output_index": self._output_index, "item": self.to_json()}


class _TextOutput(OutputItem):
    """An item whose content is one part of the type `part_type`."""

    part_type: ClassVar[str]

    def open(self) -> list[Json]:
        (added,) = super().open()
        added["item"]["content"] = []
        return [added, self._build_part_event("content_part.added", part=self._build_part())]

    def extend(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._build_part_event(f"{self.part_type}.delta", delta=text)]

    def _end_content(self) -> list[Json]:
        return [
            self._build_part_event(f"{self.part_type}.done", text=self.text),
            self._build_part_event("content_part.done", part=self._build_part()),
        ]

    def _build_part(self) -> Json:
        return {"type": self.part_type, "text": self.text}

    def _build_part_event(self, name: str, **fields: object) -> Json:
        return self._build_event(name, content_index=0, **fields)


class MessageOutput(_TextOutput):
    """The assistant's text."""

    id_prefix = "msg"
    part_type = "output_text"

    def __init__(self, output_index: int) -> None:
        super().__init__(output_index)
        self._logprobs: list[Json] = []

    def extend(self, text: str, logprob_entries: Sequence[Json] = ()) -> list[Json]:
        logprobs = [
            _convert_logprob(entry)
            | {"top_logprobs": list(map(_convert_logprob, entry.get("top_logprobs") or ()))}
            for entry in logprob_entries
        ]
        self._logprobs += logprobs
        return [event | {"logprobs": logprobs} for event in super().extend(text)]

    def _describe(self) -> Json:
        return {"type": "message", "role": "assistant", "content": [self._build_part()]}

    def _end_content(self) -> list[Json]:
        text_done, part_done = super()._end_content()
        return [text_done | {"logprobs": self._logprobs}, part_done]

    def _build_part(self) -> Json:
        return super()._build_part() | {"annotations": [], "logprobs": list(self._logprobs)}


def _convert_logprob(entry: Json) -> Json:
    token, logprob = entry["token"], entry["logprob"]
    return {
        "token": token,
        "logprob": _LOWEST_LOGPROB if logprob is None else max(logprob, _LOWEST_LOGPROB),
        "bytes": entry.get("bytes") or list(token.encode()),
    }


class ReasoningOutput(_TextOutput):
    """The model's reasoning. Some clients send back only its `encrypted_content`."""

    id_prefix = "rs"
    part_type = "reasoning_text"

    def __init__(self, output_index: int, *, has_encrypted_content: bool) -> None:
        super().__init__(output_index)
        self._has_encrypted_content = has_encrypted_content

    def _describe(self) -> Json:
        item = {"type": "reasoning", "summary": [], "content": [self._build_part()]}
        if self._has_encrypted_content and self.status != "in_progress":
            return item | {"encrypted_content": encode_opaque(self.text)}
        return item


class CallOutput(OutputItem):
    """A call of a function. Subclasses turn it into a call of the tool that it stands for."""

    id_prefix = "fc"

    def __init__(self, output_index: int, call_id: str, tool: ToolIdentity) -> None:
        super().__init__(output_index)
        self._call_id = call_id
        self._names = {"name": tool.name}
        if tool.namespace:
            self._names["namespace"] = tool.namespace

    def extend(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._build_event("function_call_arguments.delta", delta=text)]

    def _describe(self) -> Json:
        call = {"type": "function_call", "call_id": self._call_id}
        return {**call, **self._names, "arguments": self.text}

    def _end_content(self) -> list[Json]:
        events = self.extend("{}") if self.status == "completed" and not self.text else []
        fields = {"name": self._names["name"], "arguments": self.text}
        return [*events, self._build_event("function_call_arguments.done", **fields)]


class _CustomCallOutput(CallOutput):
    """A call of a custom tool, whose input is decoded from the arguments as they arrive."""

    id_prefix = "ctc"
    _undecoded = ""
    _is_in_string = False

    def extend(self, text: str) -> list[Json]:
        self._undecoded += text
        if not self._is_in_string:
            if not (opening := _CUSTOM_OPENING.match(self._undecoded)):
                return []
            self._is_in_string, self._undecoded = True, self._undecoded[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._undecoded)
        assert whole  # The pattern matches an empty string.
        self._undecoded = self._undecoded[whole.end() :]
        return self._add_input(json.loads(f'"{whole[0]}"', strict=False))

    def _add_input(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._build_event("custom_tool_call_input.delta", delta=text)] if text else []

    def _describe(self) -> Json:
        call = {"type": "custom_tool_call", "call_id": self._call_id}
        return {**call, **self._names, "input": self.text}

    def _end_content(self) -> list[Json]:
        rest = self._undecoded
        if not self._is_in_string:  # The model chose another name for the argument, or none.
            arguments = _parse_object(rest)
            texts = [value for value in arguments.values() if isinstance(value, str)]
            rest = str(arguments.get(CUSTOM_ARGUMENT, texts[0] if len(texts) == 1 else rest))
        elif rest.startswith('"'):
            rest = ""
        else:  # An escape is invalid, so the remainder is passed on as the model wrote it.
            rest = re.sub(r'"\s*\}\s*$', "", rest)
        events = self._add_input(rest) if self.status == "completed" else []
        return [*events, self._build_event("custom_tool_call_input.done", input=self.text)]


class _SearchCallOutput(CallOutput):
    """A search for tools, which the client runs. Its arguments are an object, and have no delta."""

    id_prefix = "tsc"

    def extend(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return []

    def _describe(self) -> Json:
        call = {"type": "tool_search_call", "call_id": self._call_id, "execution": "client"}
        return {**call, "arguments": _parse_object(self.text)}

    def _end_content(self) -> list[Json]:
        return []


def _parse_object(text: str) -> Json:
    with contextlib.suppress(ValueError):
        if isinstance(value := from_json(text, allow_inf_nan=False), dict):
            return value
    return {}


CALL_OUTPUTS: dict[str, type[CallOutput]] = {  # by the type of the tool
    "function": CallOutput,
    "custom": _CustomCallOutput,
    "tool_search": _SearchCallOutput,
}

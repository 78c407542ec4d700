"""What one model needs beyond its engine's dialect, on the engines that are not Berth's own."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from berth.engines.base.translate import TOOL_FIELDS, RequestTranslator, TranslatedRequest
from berth.protocol.embeddings import EmbeddingRequest
from berth.protocol.errors import FieldError
from berth.protocol.requests import ChatRequest, GenerationRequest
from berth.protocol.structured_output import Json, build_arguments_schema
from berth.protocol.tool_calls.formats import HERMES
from berth.protocol.tool_calls.history import as_plain_text
from berth.protocol.tool_calls.parser import Notation, ToolCallParser

Rewrite = Callable[[Json], Json]


class ModelDialect(RequestTranslator):
    """It only translates. A replica's client speaks its engine's own dialect."""

    def __init__(
        self,
        engines: RequestTranslator,
        *,
        lacks_tools: bool,
        has_system: bool,
        splits_reasoning: bool,
    ) -> None:
        self._engines = engines
        self._lacks_tools = lacks_tools
        self._has_system = has_system
        self._splits_reasoning = splits_reasoning

    def translate_embedding(self, request: EmbeddingRequest) -> TranslatedRequest:
        return self._engines.translate_embedding(request)

    def translate(self, request: GenerationRequest) -> TranslatedRequest:
        asked = self._engines.translate(request)
        if not isinstance(request, ChatRequest):
            return asked
        if self._lacks_tools and (request.tools or any(map(_is_of_a_call, request.messages))):
            asked = self._engines.translate(_without_tools(request, self._has_system))
            if request.callable_tools:
                asked = _then(asked, _CallFinder(request))
        elif request.tools and not request.callable_tools:
            asked = self._engines.translate(request.model_copy(update={"tools": []}))
        elif request.requires_tool_call and not request.allows_parallel_calls:
            # Both engines would let the model write any amount of text first, and never call.
            held = request.model_copy(update={"tool_choice": "none", **_as_one_call(request)})
            asked = _then(self._engines.translate(held), _CallFinder(request))
        return _then(asked, _rename_reasoning) if self._splits_reasoning else asked


def _then(asked: TranslatedRequest, rewrite: Rewrite) -> TranslatedRequest:
    first = asked.rewrite
    return replace(asked, rewrite=(lambda answer: rewrite(first(answer))) if first else rewrite)


def _is_of_a_call(message: Any) -> bool:
    return message.role == "tool" or bool(getattr(message, "tool_calls", None))


def _without_tools(request: ChatRequest, has_system: bool) -> ChatRequest:
    """The engine would leave them out of the prompt, so they are written into it."""
    fields = request.model_dump(exclude_unset=True, exclude=TOOL_FIELDS)
    offered = request.tools if request.callable_tools else []
    fields["messages"] = as_plain_text(
        [m.model_dump() for m in request.messages], offered, has_system
    )
    if request.requires_tool_call:
        fields |= _as_one_call(request)
    elif offered and request.response_format["type"] != "text":
        raise FieldError("response_format", "cannot be used with tools on this model and engine.")
    return ChatRequest.model_validate(fields)


def _as_one_call(request: ChatRequest) -> Json:
    described = {"name": "call", "schema": _call_schema(request.callable_tools)}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def _call_schema(tools: Sequence[Json]) -> Json:
    calls, definitions = [], dict[str, object]()
    for index, tool in enumerate(tools):
        schema, prefix = build_arguments_schema(tool), f"tool{index}"
        for group in ("$defs", "definitions"):
            definitions |= {
                f"{prefix}-{name}": _moved(each, prefix) for name, each in _popped(schema, group)
            }
        definitions[prefix] = _moved(schema, prefix)
        parts = {
            "name": {"const": tool["function"]["name"]},
            "arguments": {"$ref": f"#/$defs/{prefix}"},
        }
        closed = {"required": list(parts), "additionalProperties": False}
        calls.append({"type": "object", "properties": parts, **closed})
    return {"anyOf": calls, "$defs": definitions}


def _popped(schema: Json, group: str) -> list[tuple[str, object]]:
    definitions = schema.pop(group, None)
    return list(definitions.items()) if isinstance(definitions, dict) else []


def _moved(value: object, prefix: str) -> object:
    """With its references pointing to where its root and its definitions now are."""
    if isinstance(value, list):
        return [_moved(item, prefix) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _moved(item, prefix) for key, item in value.items()}
    if isinstance(target := value.get("$ref"), str):
        rest = target[1:].replace("/$defs/", "-", 1).replace("/definitions/", "-", 1)
        moved["$ref"] = f"#/$defs/{prefix}{rest}"
    return moved


class _CallFinder:
    def __init__(self, request: ChatRequest) -> None:
        names = [tool["function"]["name"] for tool in request.callable_tools]
        notation = Notation(HERMES, names, may_be_bare=True)
        self._readers: dict[int, ToolCallParser] = defaultdict(lambda: ToolCallParser(notation))

    def __call__(self, answer: Json) -> Json:
        for choice in answer.get("choices") or ():
            reader, reason = self._readers[choice.get("index", 0)], choice.get("finish_reason")
            if "message" in choice:
                choice["message"] |= reader.parse_message(choice["message"].get("content") or "")
            else:
                delta = choice.setdefault("delta", {})
                delta |= reader.parse_delta(delta.pop("content", None) or "", last=bool(reason))
            choice["finish_reason"] = reader.finish_reason(reason)
        return answer


def _rename_reasoning(answer: Json) -> Json:
    """Later versions of vLLM have another name for it."""
    for choice in answer.get("choices") or ():
        message = choice.get("message") or choice.get("delta") or {}
        if reasoning := message.pop("reasoning", None):
            message["reasoning_content"] = reasoning
    return answer

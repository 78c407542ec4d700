"""Writes the parts of Ollama's generation requests in the fields of the router's requests."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from berth.gateway.frontends.ollama.schemas import (
    OllamaChatRequest,
    OllamaGenerateRequest,
    OllamaGenerationRequest,
    OllamaMessage,
)
from berth.protocol.errors import FieldError
from berth.protocol.requests import ChatRequest
from berth.protocol.sampling_fields import RANDOM_SEED
from berth.utils.validation import Json, drop_nulls

# Fields of the router's requests that would replace the prompt or change the reply's shape.
_RESERVED_FIELDS = frozenset(
    (
        *("model", "messages", "prompt", "suffix", "fill_in_middle", "input_extra", "echo"),
        *("stream", "stream_options", "n", "n_cmpl", "best_of", "return_token_ids"),
        *("tools", "functions", "function_call", "logprobs", "top_logprobs", "prompt_logprobs"),
        *("continue_final_message", "add_generation_prompt"),
    )
)
_TEMPLATE_VARIABLE = re.compile(r"\{\{(-?) *\.(Prompt|System|Suffix|Response) *(-?)\}\}")


class Settings(NamedTuple):
    """A request's fields other than its prompt, as the router spells them."""

    fields: Json
    client_names: dict[str, str]
    ignored: list[str]  # as the client spelled them


def convert_settings(body: OllamaGenerationRequest, context_tokens: int) -> Settings:
    """Merge `options` with the top-level fields, for a model that is served with this context.

    A setting that Ollama lacks is kept, since the router or the engine may know it.
    """
    own = {"response_format": body.format, "think": body.think, "num_beams": body.num_beams}
    fields = {key: value for key, value in own.items() if value is not None}
    names = {"response_format": "format"} if body.format else {}
    ignored = [name for name in ("truncate", "shift") if getattr(body, name)]
    if body.top_logprobs and not body.logprobs:
        ignored.append("top_logprobs")
    for prefix, settings in (("options.", body.options), ("", body.unknown_fields)):
        for key, value in settings.items():
            if value is None or (key == "num_ctx" and value in (0, context_tokens)):
                continue
            value = _read_negative(key, value)
            if key in _RESERVED_FIELDS or fields.get(key, value) != value:
                ignored.append(prefix + key)
            elif key not in fields:
                fields[key], names[key] = value, prefix + key
    _, respelled = ChatRequest.respell(fields)
    names |= {field: names.get(key, key) for field, key in respelled.items()}
    return Settings(fields, names, ignored)


def _read_negative(key: str, value: object) -> object:
    """Ollama reads any negative number as no limit, no top-k cut or a random seed."""
    if isinstance(value, int | float) and value < 0:
        return {"num_predict": -1, "top_k": 0, "seed": RANDOM_SEED}.get(key, value)
    return value


def convert_chat(body: OllamaChatRequest) -> Json:
    """Return the conversation and the tools. A final assistant message is continued."""
    messages = _convert_messages(body.messages)
    if len(messages) > 1 and messages[-1] == {"role": "assistant", "content": ""}:
        messages.pop()  # A placeholder for the answer leaves nothing to continue.
    is_prefill = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    return {
        "messages": messages,
        "tools": [_convert_tool(tool) for tool in body.tools] or None,
        "continue_final_message": is_prefill or None,
    }


def build_messages(body: OllamaGenerateRequest) -> list[Json]:
    """Return the conversation that a request to `/api/generate` stands for."""
    system = [{"role": "system", "content": body.system}] if body.system else []
    return [*system, {"role": "user", "content": _build_content(body.prompt, body.images)}]


def render_template(body: OllamaGenerateRequest) -> str:
    """Fill in a Go template that has only variables. The prompt ends where `.Response` is."""
    values = {"Prompt": body.prompt, "System": body.system, "Suffix": body.suffix}
    parts, start, trims_start = list[str](), 0, False
    for match in [*_TEMPLATE_VARIABLE.finditer(body.template), None]:
        text = body.template[start : match.start() if match else None]
        if "{{" in text or len(parts) > 2 * len(values):
            problem = (
                "may have only .System, .Prompt, .Suffix and .Response, once each, and no logic. "
                "Write the prompt out, and send it with raw set to true."
            )
            raise FieldError("template", problem)
        text = text.lstrip() if trims_start else text
        parts.append(text.rstrip() if match and match[1] else text)
        if not match or match[2] == "Response":
            break
        parts.append(values[match[2]])
        start, trims_start = match.end(), bool(match[3])
    return "".join(parts)


def _convert_messages(messages: Sequence[OllamaMessage]) -> list[Json]:
    """Convert messages, and give each tool call and its result the id that templates expect.

    The ids depend only on positions, so that the next turn has the same prefix.
    """
    converted: list[Json] = []
    unanswered: list[Json] = []
    for number, message in enumerate(messages):
        item: Json = {"role": message.role}
        item["content"] = _build_content(message.content, message.images)
        if message.thinking:
            item["reasoning_content"] = message.thinking
        if message.tool_calls:
            item["tool_calls"] = [
                {
                    "id": call.id or f"call{number:03}{position:02}",
                    "type": "function",
                    "function": call.function.model_dump(include={"name", "arguments"}),
                }
                for position, call in enumerate(message.tool_calls)
            ]
            unanswered = list(item["tool_calls"])
        name = message.tool_name or message.name
        if message.role == "tool":
            call = _take_call(unanswered, message.tool_call_id, name)
            item["tool_call_id"] = (
                call["id"] if call else message.tool_call_id or f"call{number:05}"
            )
            name = name or (call["function"]["name"] if call else "")
        converted.append(item | {"name": name} if name else item)
    return converted


def _take_call(unanswered: list[Json], call_id: str, name: str) -> Json | None:
    """Remove the call that a result answers: the one with its id, else its name, else the first."""
    if not unanswered:
        return None
    call = min(unanswered, key=lambda c: (c["id"] != call_id, c["function"]["name"] != name))
    unanswered.remove(call)
    return call


def _build_content(text: str, image_urls: Sequence[str]) -> str | list[Json]:
    if not image_urls:
        return text
    images: list[Json] = [{"type": "image_url", "image_url": {"url": url}} for url in image_urls]
    return [*images, {"type": "text", "text": text}] if text else images


def _convert_tool(tool: Json) -> Json:
    """Repair what Ollama's clients write into a tool and JSON Schema does not allow."""
    function = tool.get("function")
    if isinstance(function, dict) and isinstance(parameters := function.get("parameters"), dict):
        # Go writes an unset field as null or as an empty string.
        parameters = {key: value for key, value in parameters.items() if value not in (None, "")}
        if isinstance(properties := parameters.get("properties"), dict):
            parameters["properties"] = {k: _convert_property(v) for k, v in properties.items()}
        function = function | {"parameters": parameters or None}
    return {"type": tool.get("type") or "function", "function": function}


def _convert_property(schema: object) -> object:
    """The Python client writes the type of a union as one string, such as `integer, string`."""
    if not isinstance(schema := drop_nulls(schema), dict):
        return schema
    if isinstance(types := schema.get("type"), str) and ", " in types:
        return schema | {"type": types.split(", ")}
    return {key: value for key, value in schema.items() if (key, value) != ("type", "")}

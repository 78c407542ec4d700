"""Other servers' spellings of the fields of requests.

A value in the wrong form is passed along as it is, so that validation reports it.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import from_json, to_json

from berth.utils.validation import Json, drop_nulls

# Takes the value of one field, and returns the fields that mean the same to Berth. It may return
# the field's own name, with a value in another form.
Spelling = Callable[[Any], Json]

TEXT_LOGIT_BIAS = "text_logit_bias"  # the unknown field that holds biases for texts
_BANNED_BIAS = -100
_CONSTRAINT_KINDS = ("regex", "choice", "grammar")


def apply_spellings(
    spellings: Mapping[str, Spelling], content: Json
) -> tuple[Json, dict[str, str]]:
    """Return the request in Berth's spellings, and the client's name for each renamed field.

    If a setting is given twice with different values, Berth's own spelling wins, or else the first
    one. The other field stays as it was, and so is reported as ignored.
    """
    given = [key for key in content if key in spellings and content[key] is not None]
    if not given:
        return content, {}
    respelled, client_names = dict(content), {}
    rewrites = {key: spellings[key](respelled.pop(key)) for key in given}
    for key in sorted(given, key=lambda key: key not in rewrites[key]):
        for field, value in rewrites[key].items():
            if respelled.get(field) is None:
                respelled[field] = value
                if field != key and not field.startswith(f"{key}."):
                    client_names[field] = key
            elif respelled[field] != value:
                respelled.setdefault(key, content[key])
    return respelled, client_names


def _rename(field: str) -> Spelling:
    return lambda value: {field: value}


def _read_json_schema(schema: Any) -> Json:
    """vLLM also takes a schema as a string of JSON."""
    if isinstance(schema, str):
        with contextlib.suppress(ValueError):
            schema = from_json(schema)
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def _read_constraint(kind: str) -> Spelling:
    """Clients send an empty string or list for a constraint that their user has not filled in."""
    return lambda value: {} if value in ("", []) else {"structured_outputs": {kind: value}}


def _read_structured_outputs(value: Any) -> Json:
    """Split vLLM's object into a response format, a text constraint, and its unknown options."""
    if not isinstance(options := drop_nulls(value), dict):
        return {"structured_outputs": value}
    constraint = {kind: options.pop(kind) for kind in _CONSTRAINT_KINDS if kind in options}
    fields: Json = {"structured_outputs": constraint} if constraint else {}
    if "json" in options:
        fields |= _read_json_schema(options.pop("json"))
    if options.pop("json_object", False):
        fields.setdefault("response_format", {"type": "json_object"})
    return fields | {f"structured_outputs.{key}": item for key, item in options.items() if item}


def _read_response_format(value: Any) -> Json:
    """Plain text gives way to a schema in another field. A schema may come under either type."""
    if value in ({}, {"type": "text"}):
        return {}
    if isinstance(value, dict) and value.get("type") == "structural_tag":  # Only vLLM has this.
        return {"structural_tag": to_json(value).decode()}
    if isinstance(value, dict) and value.get("type") in ("json_object", "json_schema"):
        if value.get("json_schema") is not None:
            value = value | {"type": "json_schema"}
        elif value.get("schema") is not None:
            value = value | {"type": "json_object"}
    return {"response_format": value}


def _read_repeat_penalty(name: str) -> Spelling:
    """A slider that is turned off sends 0, which is no penalty and is reported as ignored."""
    return lambda value: {name if value == 0 else "repetition_penalty": value}


def _read_continuation(value: Any) -> Json:
    """llama-server also takes the name of the part of the message to continue."""
    return {"continue_final_message": value in ("content", "reasoning_content") or value}


def _read_logit_bias(value: Any) -> Json:
    """Read llama-server's forms: `[token, bias]` pairs, `false` for a ban, and text for a token.

    Only llama.cpp can bias a text, so biases that have one are left for its translator.
    """
    if isinstance(value, dict):
        pairs = list(value.items())
    elif isinstance(value, list) and all(isinstance(p, list) and len(p) == 2 for p in value):
        pairs = [(token, bias) for token, bias in value]
    else:
        return {"logit_bias": value}
    is_keyed = isinstance(value, dict)  # An object's keys are strings, even if they are ids.
    if not all(token.isdecimal() if is_keyed else type(token) is int for token, _ in pairs):
        return {TEXT_LOGIT_BIAS: value}
    return {"logit_bias": {str(t): _BANNED_BIAS if bias is False else bias for t, bias in pairs}}


def _read_think(value: Any) -> Json:
    """Ollama's field is a switch, or the name of an effort."""
    return {"reasoning_effort" if isinstance(value, str) else "enable_thinking": value}


def _read_thinking(value: Any) -> Json:
    """DeepSeek's, Z.ai's and Anthropic's field is an object such as `{"type": "disabled"}`."""
    if not isinstance(value, dict):
        return {"enable_thinking": value}
    others = {f"thinking.{key}": item for key, item in value.items() if key != "type"}
    return {"enable_thinking": value.get("type") != "disabled"} | others


def _read_reasoning(value: Any) -> Json:
    """OpenRouter's field is an object with `effort` or `enabled`."""
    if not isinstance(options := drop_nulls(value), dict):
        return _read_think(value)
    names = {"effort": "reasoning_effort", "enabled": "enable_thinking"}
    return {names.get(key, f"reasoning.{key}"): item for key, item in options.items()}


def _read_functions(value: Any) -> Json:
    """OpenAI's API had `functions` before `tools`. A reply to them holds at most one call."""
    if not isinstance(value, list):
        return {"tools": value}
    tools = [{"type": "function", "function": function} for function in value]
    return {"tools": tools, "parallel_tool_calls": False} if tools else {}


def _read_function_call(value: Any) -> Json:
    is_named = isinstance(value, dict)
    return {"tool_choice": {"type": "function", "function": value} if is_named else value}


def _read_tool_choice(value: Any) -> Json:
    """Mistral's API says `any` for `required`."""
    return {"tool_choice": "required" if value == "any" else value}


def _read_messages(value: Any) -> Json:
    """Rewrite the calls and results of the legacy `functions` API as tool calls and results."""
    if not isinstance(value, list) or not any(map(_is_legacy_message, value)):
        return {"messages": value}
    messages, call_id = [], "call_0"
    for index, message in enumerate(value):
        if _is_legacy_message(message) and message.get("role") == "function":
            content = message.get("content") or ""
            message = message | {"role": "tool", "tool_call_id": call_id, "content": content}
        elif _is_legacy_message(message):
            message, call_id = dict(message), f"call_{index}"
            call = {"id": call_id, "type": "function", "function": message.pop("function_call")}
            message["tool_calls"] = message.get("tool_calls") or [call]
        messages.append(message)
    return {"messages": messages}


def _is_legacy_message(message: object) -> bool:
    return isinstance(message, dict) and (
        message.get("role") == "function" or bool(message.get("function_call"))
    )


def _read_chat_logprobs(value: Any) -> Json:
    """Some clients send a chat the number of alternatives, as they would for a completion."""
    if type(value) is not int:
        return {"logprobs": value}
    return {"logprobs": True, "top_logprobs": value} if value else {}


def _read_completion_logprobs(value: Any) -> Json:
    """Some clients send a completion a switch, as they would for a chat."""
    return {} if value is False else {"logprobs": 1 if value is True else value}


def _read_truncate(value: Any) -> Json:
    """Ollama's and Text Embeddings Inference's switch. A limit of 0 refuses a long input."""
    return {"truncate_prompt_tokens": -value} if isinstance(value, bool) else {"truncate": value}


_SHARED_SPELLINGS: dict[str, Spelling] = {
    **dict.fromkeys(
        ("n_predict", "num_predict", "max_new_tokens", "max_output_tokens"), _rename("max_tokens")
    ),
    **{name: _read_repeat_penalty(name) for name in ("repeat_penalty", "rep_pen")},
    **dict.fromkeys(("stop_sequences", "stopping_strings"), _rename("stop")),
    "n_cmpl": _rename("n"),
    "random_seed": _rename("seed"),
    "logit_bias": _read_logit_bias,
    "response_format": _read_response_format,
    "structured_outputs": _read_structured_outputs,
    **dict.fromkeys(("json_schema", "guided_json"), _read_json_schema),
    "grammar": _read_constraint("grammar"),
    **{f"guided_{kind}": _read_constraint(kind) for kind in _CONSTRAINT_KINDS},
}
COMPLETION_SPELLINGS = _SHARED_SPELLINGS | {"logprobs": _read_completion_logprobs}
CHAT_SPELLINGS = _SHARED_SPELLINGS | {
    "messages": _read_messages,
    "logprobs": _read_chat_logprobs,
    "continue_final_message": _read_continuation,
    "think": _read_think,
    "thinking": _read_thinking,
    "reasoning": _read_reasoning,
    "functions": _read_functions,
    "function_call": _read_function_call,
    "tool_choice": _read_tool_choice,
}
EMBEDDING_SPELLINGS: dict[str, Spelling] = {"content": _rename("input"), "truncate": _read_truncate}

"""Answers a request that sent OpenAI's legacy `functions` in the shape that it expects."""

from berth.utils.validation import Json


def rewrite_as_function_call(response: Json) -> Json:
    """Turn each choice's first tool call into a `function_call`, in a response or a chunk."""
    for choice in response.get("choices") or ():
        message = choice.get("message") or choice.get("delta") or {}
        for position, call in enumerate(message.pop("tool_calls", None) or ()):
            if call.get("index", position) == 0 and call.get("function"):
                message["function_call"] = _join(message.get("function_call"), call["function"])
        if choice.get("finish_reason") == "tool_calls":
            choice["finish_reason"] = "function_call"
    return response


def _join(earlier: Json | None, later: Json) -> Json:
    """One chunk may hold several deltas of the same call."""
    if not earlier:
        return later
    return earlier | {"arguments": earlier.get("arguments", "") + later.get("arguments", "")}

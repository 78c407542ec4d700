"""Edits to responses that several engines need."""

from berth.utils.validation import Json


def remove_output(response: Json, *, keeps_text: bool = False) -> Json:
    """Honor a `max_tokens` of 0, in a response or a chunk from an engine that wrote one token.

    `keeps_text` is for a completion whose text and log-probabilities are only the prompt's.
    """
    for choice in response.get("choices") or ():
        for field in {"message", "delta"} & choice.keys():
            choice[field] = {"role": "assistant", "content": ""}
        if not keeps_text and "text" in choice:
            choice["text"] = ""
        if not keeps_text and choice.get("logprobs"):
            choice["logprobs"] = {key: [] for key in choice["logprobs"]}
        if choice.get("token_ids"):
            choice["token_ids"] = []
        if "stop_reason" in choice:
            choice["stop_reason"] = None
        choice["finish_reason"] = choice.get("finish_reason") and "length"
    if usage := response.get("usage"):
        usage |= {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]}
        usage.pop("completion_tokens_details", None)
    return response

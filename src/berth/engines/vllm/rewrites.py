"""Edits to vLLM's responses. Each takes a whole response, and some take a stream's events too."""

from collections.abc import Iterator

from berth.utils.validation import Json


def keep_best_beams(beam_width: int, num_choices: int, response: Json) -> Json:
    """Keep each prompt's best choices. vLLM's `n` is both the width and the number returned."""
    best = [c for c in response.get("choices", ()) if c["index"] % beam_width < num_choices]
    return response | {"choices": [choice | {"index": index} for index, choice in enumerate(best)]}


def rename_reasoning(response: Json) -> Json:
    """Rename `reasoning`, which later releases of vLLM write, to `reasoning_content`."""
    for message in _list_messages(response):
        if reasoning := message.pop("reasoning", None):
            message["reasoning_content"] = reasoning
    return response


def copy_reasoning(response: Json) -> Json:
    """Repeat `reasoning` as `reasoning_content`, for a client that may read either name."""
    for message in _list_messages(response):
        if reasoning := message.get("reasoning"):
            message["reasoning_content"] = reasoning
    return response


def restore_continuation(response: Json) -> Json:
    """Undo vLLM's reasoning parser, which takes the rest of a prefilled answer for reasoning."""
    for message in _list_messages(rename_reasoning(response)):
        if text := message.pop("reasoning_content", None):
            message["content"] = text + (message.get("content") or "")
    return response


def _list_messages(response: Json) -> Iterator[Json]:
    for choice in response.get("choices") or ():
        yield choice.get("message") or choice.get("delta") or {}


class ReasoningJoiner:
    """Undoes vLLM's reasoning parser: the reasoning returns to the content, between its tags."""

    def __init__(self, start: str, end: str) -> None:
        self._start, self._end = start, end  # `start` is empty if the prompt has that tag.
        self._thinking: set[int] = set()  # The indexes of the choices that are inside a thought.

    def __call__(self, response: Json) -> Json:
        for choice in rename_reasoning(response).get("choices") or ():
            index, message = (
                choice.get("index", 0),
                choice.get("message") or choice.get("delta") or {},
            )
            text = message.pop("reasoning_content", None) or ""
            if text and index not in self._thinking:
                self._thinking.add(index)
                text = self._start + text
            if index in self._thinking and (message.get("content") or message.get("tool_calls")):
                self._thinking.remove(index)
                text += self._end
            if text:
                message["content"] = text + (message.get("content") or "")
        return response

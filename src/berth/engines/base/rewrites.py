"""Edits to responses that several engines need."""

from collections import defaultdict
from collections.abc import Callable

from berth.protocol.output_parser import OutputParser, OutputSyntax
from berth.utils.validation import Json

ResponseRewriter = Callable[[Json], Json]  # Edits a whole response, or each event of a stream.


class ReplyParser:
    """Finds the reasoning and the tool calls that an engine has left in the text of each choice."""

    def __init__(self, syntax: OutputSyntax) -> None:
        self._parsers: dict[int, OutputParser] = defaultdict(syntax.make_parser)

    def __call__(self, response: Json) -> Json:
        for choice in response.get("choices") or ():
            parser, reason = self._parsers[choice.get("index", 0)], choice.get("finish_reason")
            message = choice.get("message") or choice.setdefault("delta", {})
            text = message.get("content") or ""
            if "message" in choice:
                message |= parser.parse_message(text)
                message["content"] = message["content"] or (
                    None if message.get("tool_calls") else ""
                )
            else:
                message |= {"content": ""} if text else {}
                message |= parser.parse_delta(text, last=bool(reason or message.get("tool_calls")))
            choice["finish_reason"] = parser.finish_reason(reason)
        return response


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

"""Asks llama-server a second time, if its first answer to a chat with tools cannot be used.

llama-server's `required` lets a model write any amount of text and never call, it ignores a named
tool, and its grammar for a `response_format` allows no call at all. It also fails on some output
that its own parser does not expect. So the first attempt is an ordinary request with tools, which
llama-server constrains and parses in the model's own format. The second has the same prompt, and
goes on from whatever the client has been sent.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass

from berth.engines.base.rewrites import ReplyParser
from berth.engines.llamacpp.errors import is_parse_failure
from berth.engines.llamacpp.prefill import continue_reply
from berth.engines.llamacpp.responses import build_usage
from berth.protocol.errors import ApiError
from berth.protocol.output_parser import OutputSyntax
from berth.utils.validation import Json

Resend = Callable[[Json, float], Awaitable[AsyncIterator[Json]]]
_MAX_PREAMBLE_CHARS = 400  # A model may announce a call in a few sentences.
_JSON_STARTS = ("{", "[", "```json")


@dataclass(frozen=True)
class SecondAttempt:
    """The request that follows if a chat's single choice goes wrong before its first call.

    The first request must be streamed, with `timings_per_token`. This object keeps no state,
    because the gateway may send both requests again to another replica.

    Attributes:
        first_syntax: The calls that llama-server leaves in the text of the first response.
        second_syntax: The same, for the second response.
        tool_names: The tools that the first attempt may call.
        allows_text: The first attempt need not call. Otherwise any text before its call is dropped.
    """

    body: Json
    first_syntax: OutputSyntax | None
    second_syntax: OutputSyntax | None
    tool_names: Collection[str]
    allows_text: bool

    async def follow(self, chunks: AsyncIterator[Json], resend: Resend) -> AsyncIterator[Json]:
        """Yield the usable part of the first attempt, and then the second if that is needed."""
        first, parser = _FirstAttempt(self), self.first_syntax and ReplyParser(self.first_syntax)
        try:
            async for chunk in chunks:
                chunk = parser(chunk) if parser else chunk
                if not first.accept(chunk):
                    break
                if all(c["delta"] or c.get("finish_reason") for c in chunk["choices"]):
                    yield chunk
            else:
                return
        except ApiError as error:
            if first.has_called or not is_parse_failure(error):
                raise

        body = self.body
        if first.thought or first.text:
            body = continue_reply(body, first.thought, first.text)
            if "max_tokens" in body:
                body["max_tokens"] = max(1, body["max_tokens"] - first.num_tokens)
        parser = self.second_syntax and ReplyParser(self.second_syntax)
        async for chunk in await resend(body, first.seconds_to_stop):
            if "prompt_progress" not in chunk:
                chunk = first.extend(chunk)
                yield parser(chunk) if parser else chunk


class _FirstAttempt:
    """Records what the client has been sent of the first attempt."""

    def __init__(self, rules: SecondAttempt) -> None:
        self._rules = rules
        self._header: Json = {}
        self._prompt_counts: Json = {}
        self._preamble = ""
        self.thought, self.text, self.has_called = "", "", False
        self.num_tokens = 0  # as of the last of `thought` and `text`
        self.seconds_to_stop = 0.0

    def accept(self, chunk: Json) -> bool:
        """Return whether the attempt may go on. A preamble is removed from the chunk."""
        (choice,) = chunk["choices"] or [{}]
        delta, reason = choice.get("delta", {}), choice.get("finish_reason")
        timings, allows_text = chunk.get("timings", {}), self._rules.allows_text
        # llama-server frees a slot a token or two after it has lost its client. A request that came
        # sooner would get another slot, and so would have to prefill the whole prompt again.
        token_seconds = (timings.get("predicted_per_token_ms") or 0) / 1000
        self.seconds_to_stop = 0 if reason else 3 * token_seconds
        if "prompt_progress" not in chunk:
            self._prompt_counts |= {k: timings[k] for k in ("cache_n", "prompt_n") if k in timings}
        if not allows_text:
            self._preamble = (self._preamble + (delta.pop("content", None) or "")).lstrip()
        if calls := delta.get("tool_calls"):
            self.has_called = self.has_called or (
                calls[0]["function"].get("name") in self._rules.tool_names
            )
            return self.has_called
        if not (allows_text or self.has_called):
            text = self._preamble
            is_answer = len(text) > _MAX_PREAMBLE_CHARS or text.startswith(_JSON_STARTS)
            if is_answer or reason == "stop" or (reason and text):
                return False
        self._header = {key: chunk[key] for key in ("id", "created") if key in chunk}
        self.thought += delta.get("reasoning_content") or ""
        self.text += delta.get("content") or ""
        if delta.get("reasoning_content") or delta.get("content"):
            self.num_tokens = timings.get("predicted_n", self.num_tokens)
        return True

    def extend(self, chunk: Json) -> Json:
        """Make a chunk of the second attempt a part of the same response."""
        if self._header:
            for choice in chunk["choices"]:
                choice["delta"].pop("role", None)
        if timings := chunk.get("timings"):
            timings |= self._prompt_counts  # The first attempt left the prompt in the KV cache.
            timings["predicted_n"] += self.num_tokens
            if "usage" in chunk:
                chunk["usage"] = build_usage(timings)
        return chunk | self._header

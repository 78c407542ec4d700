"""Rewrites llama-server's responses, and the events of its streams, in OpenAI's shapes."""

import secrets
import time
from collections.abc import Sequence

from berth.protocol.requests import CompletionRequest
from berth.utils.validation import Json

# What `NativeCompletionRewriter` reads. A result would otherwise repeat the prompt and settings.
NATIVE_RESPONSE_FIELDS = (
    *("index", "content", "tokens", "completion_probabilities", "stop", "stop_type"),
    *("stopping_word", "tokens_predicted", "tokens_evaluated", "timings"),
)


def build_usage(timings: Json) -> Json:
    """Return the token counts of a response so far, from its `timings`."""
    cached = max(0, timings.get("cache_n", 0))
    return _format_usage(cached + timings.get("prompt_n", 0), timings.get("predicted_n", 0), cached)


def _format_usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def add_running_usage(chunk: Json) -> Json:
    """Emulate `continuous_usage_stats`, from `return_progress` and `timings_per_token`."""
    if progress := chunk.pop("prompt_progress", None):
        usage = _format_usage(progress["total"], 0, progress["cache"])
        return chunk | {"choices": [], "usage": usage}
    if "timings" in chunk and "usage" not in chunk:
        chunk["usage"] = build_usage(chunk["timings"])
    return chunk


class EchoRewriter:
    """Puts each prompt before the first text of each of its `n` choices."""

    def __init__(self, prompts: Sequence[str], n: int) -> None:
        self._unsent = dict(enumerate(prompt for prompt in prompts for _ in range(n)))

    def __call__(self, response: Json) -> Json:
        for choice in response.get("choices") or ():
            choice["text"] = self._unsent.pop(choice["index"], "") + choice["text"]
        return response


class NativeCompletionRewriter:
    """Turns the results of `/completion` and `/infill` into a completion, or into its chunks."""

    def __init__(self, request: CompletionRequest) -> None:
        self._request = request
        self._header = {"id": f"cmpl-{secrets.token_hex(16)}", "object": "text_completion"}
        self._finished: list[Json] = []

    def __call__(self, response: Json) -> Json:
        if "error" in response:
            return response
        results = response.get("results") or [response]
        completion: Json = self._header | {
            "created": int(time.time()),
            "model": self._request.model,
        }
        completion["choices"] = [self._build_choice(result) for result in results]
        completion |= {
            k: results[-1][k] for k in ("timings", "prompt_progress") if k in results[-1]
        }
        self._finished += [result for result in results if result["stop"]]
        if len(self._finished) == self._request.num_sequences:
            completion["usage"] = self._sum_usage()
        return completion

    def _build_choice(self, result: Json) -> Json:
        choice = {"index": result.get("index", 0), "text": result["content"]}
        probabilities = result.get("completion_probabilities")
        choice |= {"logprobs": probabilities and {"content": probabilities}, "finish_reason": None}
        if self._request.return_token_ids:  # A progress report has a token that means nothing.
            choice["token_ids"] = [] if "prompt_progress" in result else result["tokens"]
        if result["stop"]:
            choice["finish_reason"] = "stop" if result["stop_type"] in ("eos", "word") else "length"
            choice["stop_reason"] = result["stopping_word"] or None
            if self._request.include_stop_str_in_output:
                choice["text"] += result["stopping_word"]
        return choice

    def _sum_usage(self) -> Json:
        """Count each prompt once, however many choices it has."""
        firsts = [each for each in self._finished if each.get("index", 0) % self._request.n == 0]
        return _format_usage(
            sum(result["tokens_evaluated"] for result in firsts),
            sum(result["tokens_predicted"] for result in self._finished),
            sum(max(0, result["timings"].get("cache_n", 0)) for result in firsts),
        )


class LogprobsRewriter:
    """Trims the top logprobs, and reshapes those of a completion, which arrive in chat's shape."""

    def __init__(self, num_top_logprobs: int, is_chat: bool) -> None:
        self._num_top_logprobs = num_top_logprobs
        self._is_chat = is_chat
        self._text_lengths: dict[int, int] = {}  # The characters streamed so far, for each choice.

    def __call__(self, response: Json) -> Json:
        for choice in response.get("choices") or ():
            tokens = (choice.get("logprobs") or {}).get("content")
            for token in tokens or ():
                token["top_logprobs"] = token.get("top_logprobs", [])[: self._num_top_logprobs]
            if tokens is not None and not self._is_chat:
                choice["logprobs"] = self._to_completion_logprobs(tokens, choice.get("index", 0))
        return response

    def _to_completion_logprobs(self, tokens: list[Json], choice_index: int) -> Json:
        offsets, top_logprobs = [], []
        for token in tokens:
            offsets.append(self._text_lengths.get(choice_index, 0))
            self._text_lengths[choice_index] = offsets[-1] + len(token["token"])
            top_logprobs.append({top["token"]: top["logprob"] for top in token["top_logprobs"]})
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }

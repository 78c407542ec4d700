"""What goes into the engine core, and what comes out of it."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from berth.inference.sampling.grammar_state import GrammarState
from berth.inference.sampling.params import SamplingParams
from berth.inference.sampling.policy import Detokenizer
from berth.inference.sampling.strategy import CompletionOutput, SearchStrategy
from berth.protocol.output_parser import ParserFactory

# Yields a prompt, and the strategy that decodes from it, for each pass of a decoder.
DecoderPasses = Generator[tuple[list[int], SearchStrategy], None, Any]


@dataclass(frozen=True)
class EngineRequest:
    """One tokenized and validated prompt.

    Attributes:
        params: Its `max_tokens` is set, and its `stop_token_ids` include the model's end tokens.
        cache_salt: Requests share cached prefixes only if their salts are equal.
        grammar: The initial state of the grammar that constrains the output, if there is one.
        make_parser: Creates a parser for the output's tool calls and reasoning, if it may have
            any. The core does not use it: it is for the caller that reads the output.
        continues_turn: Whether the prompt is a conversation that goes on after its last user
            message, as with a tool's result. It affects only what the prefix cache keeps.
    """

    prompt_token_ids: list[int]
    params: SamplingParams
    detokenize: Detokenizer
    cache_salt: bytes = b""
    grammar: GrammarState | None = None
    make_parser: ParserFactory | None = None
    continues_turn: bool = False


@dataclass(frozen=True)
class EncoderDecoderRequest:
    """One run of an encoder, followed by any number of decoder passes over its output.

    Attributes:
        features: The encoder's input.
        num_seqs: The most sequences that any pass has at once.
        passes: Yields each pass. The engine thread resumes it when that pass has finished, and
            its return value becomes `RequestOutput.result`.
    """

    features: object
    num_seqs: int
    passes: DecoderPasses


class PromptLogprob(NamedTuple):
    """One prompt token's log probability given the tokens before it, and the best alternatives."""

    token_id: int
    logprob: float
    rank: int  # How many tokens, itself included, are at least as likely.
    top_logprobs: Sequence[tuple[int, float]]


class RequestOutput(NamedTuple):
    """What one step produced for one request."""

    request_id: int
    outputs: Sequence[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0  # The prompt tokens that were found in the prefix cache.
    error: str | None = None  # Why the request failed. A failed request is also finished.
    result: Any = None  # The return value of `EncoderDecoderRequest.passes`.
    is_client_error: bool = False  # Whether the request itself is the cause of `error`.
    # One for each token after the prompt's first, if they were requested. Every output has all.
    prompt_logprobs: Sequence[PromptLogprob] = ()
    prefilled_at: float = 0  # When the first token was sampled, by `time.monotonic`.


class SchedulerStats(NamedTuple):
    """The scheduler's current load, followed by its totals since it started."""

    num_running_requests: int
    num_waiting_requests: int
    num_used_blocks: int  # Summed over all pools. It is 0 once every request has ended.
    kv_cache_usage: float  # The used fraction of the fullest self-attention pool.
    num_preemptions: int
    num_draft_tokens: int
    num_accepted_tokens: int

"""The interface between the engine core and a way of choosing tokens."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from berth.inference.executor_interface import SamplerOutput, SamplingRow
from berth.inference.sampling.policy import FinishReason, TokenLogprob


class Branch(NamedTuple):
    """One sequence of a request's next step: a current sequence, with tokens appended."""

    parent: int  # An index into the request's current sequences.
    token_ids: Sequence[int]  # Any accepted draft tokens, and then one new token.


class CompletionOutput(NamedTuple):
    """The text and log probabilities that one completion has gained since its last output."""

    choice_index: int
    text: str
    logprobs: Sequence[TokenLogprob]
    # The fields below are set only in a completion's last output, and describe all of it.
    finish_reason: FinishReason | None = None
    token_ids: Sequence[int] = ()
    score: float | None = None  # Set if the request gave a beam width.
    stop_reason: str | int | None = None  # The stop string or the stop token's id that ended it.


# The sequences of the next step (none if the search is over), and what the caller can be sent now.
SearchStep = tuple[list[Branch], list[CompletionOutput]]


class SearchStrategy(Protocol):
    """Chooses one request's tokens.

    It knows nothing of the KV cache. It names a parent for each sequence of the next step, and the
    scheduler forks or frees sequences to match.
    """

    @property
    def num_seqs(self) -> int:
        """The most sequences that it can still have at once."""

    def make_sampling_rows(self) -> list[SamplingRow]:
        """Return what to sample in this step, each with its row among the request's logits."""

    def advance(self, outputs: list[SamplerOutput]) -> SearchStep:
        """Consume one sampler output for each sampling row."""


class PromptOnlyStrategy:
    """The `SearchStrategy` for `max_tokens` of 0: the prompt runs, and every choice is empty."""

    num_seqs = 1

    def __init__(self, num_choices: int) -> None:
        self._num_choices = num_choices

    def make_sampling_rows(self) -> list[SamplingRow]:
        return []

    def advance(self, outputs: list[SamplerOutput]) -> SearchStep:
        return [], [CompletionOutput(i, "", (), "length") for i in range(self._num_choices)]

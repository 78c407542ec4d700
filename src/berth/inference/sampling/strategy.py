"""What the engine asks of a way of choosing tokens."""

from typing import Protocol

from berth.inference.executor_interface import Branch, SamplerOutput, SamplingMetadata
from berth.inference.sampling.stream_buffer import CompletionOutput


class SearchStrategy(Protocol):
    """It sees the cache only as a list of sequences, which `advance` rewrites by naming parents."""

    @property
    def width(self) -> int:
        """The most sequences that it can still come to have."""

    def queries(self) -> list[tuple[int, SamplingMetadata]]:
        """Each query, with the sequence whose logits answer it."""

    def advance(self, answers: list[SamplerOutput]) -> tuple[list[Branch], list[CompletionOutput]]:
        """The next step's sequences, none once it is done; and what the client may now have."""

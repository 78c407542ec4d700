"""What the engine asks of a way of choosing tokens."""

from typing import Protocol

from berth.inference.decoding.output import ChoiceUpdate
from berth.inference.step import Branch, Candidates, Query


class Decoder(Protocol):
    """It sees the cache only as a list of sequences, which `advance` rewrites by naming parents."""

    @property
    def width(self) -> int:
        """The most sequences that it can still come to have."""

    def queries(self) -> list[tuple[int, Query]]:
        """Each query, with the sequence whose logits answer it."""

    def advance(self, answers: list[Candidates]) -> tuple[list[Branch], list[ChoiceUpdate]]:
        """The next step's sequences, none once it is done; and what the client may now have."""

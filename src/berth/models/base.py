"""The base classes of every model family and its config."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from pydantic import BaseModel, ConfigDict, PositiveInt

from berth.checkpoints.shape import Task
from berth.models.draft_head import DraftHead
from berth.models.layers import LinearSpec
from berth.models.operations import Operations, Tensor

MAX_HEAD_SIZE = 576  # the limit of the CPU attention kernels
_VOCABULARY_MIN_BITS = 8  # token embeddings and LM heads lose too much accuracy below this


class ModelConfig(BaseModel):
    """The keys of `config.json` that a family reads, with transformers' names and defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    vocab_size: PositiveInt

    @abstractmethod
    def unsupported_reason(self) -> str | None:
        """Explain why the engine cannot run this valid config, in a clause to follow "because"."""


class Model(ABC):
    """A model's layers and forward pass. Constructing one reads no weights.

    Attributes:
        renames: Pairs of a piece of a tensor's name as the specs have it, and as some checkpoints
            spell it. Any of them may apply to a name, in this order.
        unused_modules: The starts of the names of tensors that checkpoints keep inside a layer,
            and that the model rightly does not load.
    """

    task: ClassVar[Task]
    config_class: ClassVar[type[ModelConfig]]
    renames: ClassVar[Sequence[tuple[str, str]]] = ()
    unused_modules: tuple[str, ...] = ()

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    @abstractmethod
    def forward(self, ops: Operations) -> Tensor:
        """Describe one forward pass, and return its logits or, for embeddings, hidden states."""

    def build_draft_head(self) -> DraftHead | None:
        """Declare the family's head for multi-token prediction. A checkpoint may lack it."""
        return None


def declare_vocabulary(
    name: str, vocab_size: int, width: int, tied_with: str | None = None
) -> LinearSpec:
    """Declare a matrix that has a row for each token."""
    spec = LinearSpec({name: vocab_size}, width, tied_with=tied_with)
    return replace(spec, min_bits=_VOCABULARY_MIN_BITS, is_vocabulary=True)


def build_vocabulary_layers(
    embedding_name: str, head_name: str, vocab_size: int, hidden_size: int, *, tied: bool
) -> tuple[LinearSpec, LinearSpec]:
    """Declare a token embedding and an LM head, in that order."""
    return (
        declare_vocabulary(embedding_name, vocab_size, hidden_size, head_name if tied else None),
        declare_vocabulary(head_name, vocab_size, hidden_size, embedding_name if tied else None),
    )

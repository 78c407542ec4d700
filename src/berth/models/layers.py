"""Specs that declare a model's layers: which checkpoint tensors each has, and their shapes.

Names are Hugging Face module names, without `.weight` or `.bias`. Specs compare by identity, as
each one stands for one layer.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

VOCABULARY_MIN_BITS = 8  # token embeddings and LM heads lose too much accuracy below this


class Activation(Enum):
    """The function that is fused into a linear layer's output.

    The gated ones split the output into halves, and compute `f(gate) * up`.
    """

    NONE = auto()
    GELU = auto()
    SILU_AND_MUL = auto()
    GELU_TANH_AND_MUL = auto()

    @property
    def is_gated(self) -> bool:
        return self in (Activation.SILU_AND_MUL, Activation.GELU_TANH_AND_MUL)


@dataclass(frozen=True, eq=False)
class LinearSpec:
    """One or more linear modules with a common input, stacked into a single matrix product."""

    parts: Mapping[str, int]  # each module's name and out_features, in stacking order
    in_features: int
    bias: bool = False
    parts_without_bias: Collection[str] = ()
    activation: Activation = Activation.NONE
    min_bits: int = 4  # an executor that quantizes weights keeps at least this many bits
    tied_with: str | None = None  # the module that shares this one's weight
    num_experts: int = 1  # in a mixture of experts, `*` in a name stands for the expert's index

    @property
    def name(self) -> str:
        return " + ".join(self.parts)

    @property
    def out_features(self) -> int:
        """The number of rows in the stacked weight."""
        return sum(self.parts.values())

    @property
    def output_width(self) -> int:
        """The width of the result, after the activation."""
        return self.out_features // 2 if self.activation.is_gated else self.out_features

    def has_bias(self, part: str) -> bool:
        return self.bias and part not in self.parts_without_bias


@dataclass(frozen=True, eq=False)
class Conv1dSpec(LinearSpec):
    """A 1-D convolution with one frame of zero padding, run as a linear layer over patches.

    `in_features` is `kernel_size` times the number of input channels.
    """

    kernel_size: Literal[3] = 3
    stride: int = 1


@dataclass(frozen=True, eq=False)
class MoESpec:
    """A mixture of experts, each a gated MLP with SiLU. A token goes to its `top_k` best."""

    gate_up_proj: LinearSpec
    down_proj: LinearSpec
    top_k: int
    renormalize: bool  # whether the chosen experts' routing weights are scaled to sum to 1


@dataclass(frozen=True, eq=False)
class NormSpec:
    """An RMSNorm or a LayerNorm over each run of `size` columns: a whole row, or each head."""

    name: str
    size: int
    eps: float
    kind: Literal["rms", "layer"] = "rms"  # a LayerNorm also subtracts the mean and adds a bias
    # The weight that is applied is (the stored weight + weight_offset) * weight_scale.
    weight_offset: float = 0
    weight_scale: float = 1


@dataclass(frozen=True, eq=False)
class EmbeddingSpec:
    """A small table of learned embeddings that are added to the input. It is never quantized."""

    name: str
    num_rows: int
    width: int
    index: Literal["position", "token_type"] = "position"  # every token has type 0
    first_row: int = 0  # the row for index 0


class AttentionType(Enum):
    """Which keys a query attends to."""

    CAUSAL = auto()  # its own and earlier positions, in the paged KV cache
    BIDIRECTIONAL = auto()  # all of its sequence, which is in the batch whole; nothing is cached
    CROSS = auto()  # all of the encoder's output, in the cross-attention cache


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """The attention computation of one layer. Each spec has a KV cache of its own."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float  # multiplies the scores before the softmax
    type: AttentionType = AttentionType.CAUSAL
    sliding_window: int | None = None
    # The cross-attention heads whose scores give word timestamps, in ascending order.
    alignment_heads: Sequence[int] = ()

    @property
    def cached_query_heads(self) -> range:
        """The heads from the first alignment head to the last.

        Their queries are stored in a paged cache, so that they follow a sequence through beam
        forks, and its alignment scores can be computed when it ends.
        """
        heads = self.alignment_heads
        return range(heads[0], heads[-1] + 1) if heads else range(0)


def build_vocabulary_layers(
    embedding_name: str, head_name: str, vocab_size: int, hidden_size: int, *, tied: bool
) -> tuple[LinearSpec, LinearSpec]:
    """Declare a token embedding and an LM head."""

    def declare(name: str, other: str) -> LinearSpec:
        tied_with = other if tied else None
        return LinearSpec(
            {name: vocab_size}, hidden_size, min_bits=VOCABULARY_MIN_BITS, tied_with=tied_with
        )

    return declare(embedding_name, head_name), declare(head_name, embedding_name)

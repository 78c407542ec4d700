"""Specs that declare a model's layers: which checkpoint tensors each has, and their shapes.

Names are Hugging Face module names, without `.weight` or `.bias`. Specs compare by identity, as
each one stands for one layer.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal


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
    kernel_size: int = 1  # of a convolution, whose in_features is this times its input channels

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
class MoESpec:
    """A mixture of experts, each a gated MLP with SiLU. A token goes to its `top_k` best."""

    gate_up_proj: LinearSpec
    down_proj: LinearSpec
    top_k: int
    renormalize: bool  # whether the chosen experts' routing weights are scaled to sum to 1


@dataclass(frozen=True, eq=False)
class NormSpec:
    """An RMSNorm or a LayerNorm over each group of `size` columns: a whole row, or each head."""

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


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """The attention computation of one layer, and its KV cache.

    Attributes:
        scale: What the scores are multiplied by before the softmax.
        kind: Which keys a query attends to. `causal`: its own and earlier positions, in the paged
            KV cache. `bidirectional`: all of its sequence, which is in the batch whole, so nothing
            is cached. `cross`: all of the encoder's output, in the cross-attention cache.
        alignment_heads: The cross-attention heads whose scores give word timestamps, in order.
        query_cache: The paged cache in which the model keeps the queries of those heads, from the
            first to the last. They follow a sequence through beam forks, so that the executor can
            compute its scores when it ends.
    """

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    kind: Literal["causal", "bidirectional", "cross"] = "causal"
    sliding_window: int | None = None
    alignment_heads: Sequence[int] = ()
    query_cache: "AttentionSpec | None" = None

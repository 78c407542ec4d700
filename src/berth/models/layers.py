"""Specs that declare a model's layers: which checkpoint tensors each has, and their shapes.

Names are Hugging Face module names, without `.weight` or `.bias`. Specs compare by identity, as
each one stands for one layer.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal


class Activation(Enum):
    """An elementwise function, which can be fused into a linear layer's output.

    The gated ones split the output into halves, and compute `f(gate) * up`. SWIGLU_OAI is
    gpt-oss's: `g * sigmoid(1.702 * g) * (u + 1)`, where `g` is the gate capped at 7, and `u` is the
    up projection clamped to within 7 of zero.
    """

    NONE = auto()
    GELU = auto()
    GELU_TANH = auto()
    SILU = auto()
    SIGMOID = auto()
    RELU_SQUARED = auto()
    SILU_AND_MUL = auto()
    GELU_TANH_AND_MUL = auto()
    SWIGLU_OAI = auto()

    @property
    def is_gated(self) -> bool:
        gated = (Activation.SILU_AND_MUL, Activation.GELU_TANH_AND_MUL, Activation.SWIGLU_OAI)
        return self in gated


@dataclass(frozen=True, eq=False)
class ParameterSpec:
    """A small tensor that is never quantized. Unlike a module's, its name is given in full."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class FusedRows:
    """Where a linear layer's part is, in a checkpoint that fuses it with other parts or experts.

    Attributes:
        module: The fused module, with `*` where an expert's index would be. Without the `*.`, the
            name is of one tensor for all the experts: a stack of their matrices, or one matrix in
            which each expert's rows follow the last one's.
        num_rows: Each expert has `num_groups` consecutive groups of this many rows.
        rows: The rows that the part takes from each group.
        is_transposed: The part's matrix is the transpose of those rows.
        is_stack_transposed: A stack is [experts, inputs, rows], and not [experts, rows, inputs].
    """

    module: str
    num_rows: int
    rows: range
    num_groups: int = 1
    is_transposed: bool = False
    is_stack_transposed: bool = False

    @property
    def rows_per_expert(self) -> int:
        return self.num_groups * self.num_rows

    def list_runs(self, first_row: int = 0) -> list[range]:
        """Return the part's rows in each group of the expert that starts at `first_row`."""
        starts = range(first_row, first_row + self.rows_per_expert, self.num_rows)
        return [range(x + self.rows.start, x + self.rows.stop, self.rows.step) for x in starts]


@dataclass(frozen=True, eq=False)
class LinearSpec:
    """One or more linear modules with a common input, stacked into a single matrix product."""

    parts: Mapping[str, int]  # each module's name and out_features, in stacking order
    in_features: int
    bias: bool = False
    parts_without_bias: Collection[str] = ()
    activation: Activation = Activation.NONE
    min_bits: int = 4  # an executor that quantizes weights keeps at least this many bits
    is_vocabulary: bool = False  # it has a row for each token, as an embedding or an LM head does
    tied_with: str | None = None  # the module that shares this one's weight
    num_experts: int = 1  # with experts, or a matrix for each head, `*` in a name is the index
    kernel_size: int = 1  # of a convolution, whose in_features is this times its input channels
    # For a part that the checkpoint may not store under its own name, where else it can be.
    fused: Mapping[str, FusedRows] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return " + ".join(self.parts)

    @property
    def out_features(self) -> int:
        """The number of rows in the stacked weight."""
        return sum(self.parts.values())

    @property
    def num_weights(self) -> int:
        return self.num_experts * self.out_features * self.in_features

    @property
    def output_width(self) -> int:
        """The width of the result, after the activation."""
        return self.out_features // 2 if self.activation.is_gated else self.out_features

    def has_bias(self, part: str) -> bool:
        return self.bias and part not in self.parts_without_bias


@dataclass(frozen=True, eq=False)
class MoESpec:
    """A mixture of experts, each an MLP. A token goes to the `top_k` with the best scores.

    Attributes:
        gate_up_proj: The experts' first layer. With an ungated activation, it has no gate.
        renormalize: Whether the chosen scores are divided by their sum plus `renormalize_eps`.
        scoring: The function that turns the router's logits into scores.
        selection_bias: Is added to the scores to choose the experts, but not to weight them.
        num_groups: The experts form this many equal groups. Only those in the `top_k_groups` best
            groups can be chosen, and a group is ranked by the sum of its two best biased scores.
        routed_scale: This and the expert's entry in `expert_scales` multiply each final weight.
    """

    gate_up_proj: LinearSpec
    down_proj: LinearSpec
    top_k: int
    renormalize: bool
    renormalize_eps: float = 0
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    selection_bias: ParameterSpec | None = None
    num_groups: int = 1
    top_k_groups: int = 1
    routed_scale: float = 1
    expert_scales: ParameterSpec | None = None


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
    has_weight: bool = True  # without one, the stored weight is taken to be 1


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
        sinks: A learned score for each head, which joins the softmax and has no value.
        latent_size: For multi-head latent attention (MLA). A token's value is then this many
            leading dimensions of its key, so only the key is cached, and each head's output has
            this size.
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
    sinks: ParameterSpec | None = None
    latent_size: int | None = None
    alignment_heads: Sequence[int] = ()
    query_cache: "AttentionSpec | None" = None

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size

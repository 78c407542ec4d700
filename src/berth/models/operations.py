"""The operations that a model's forward pass may use.

An executor calls `Model.forward` only at start-up, records the operations, and replays them for
every batch. So a forward pass sees only opaque handles: it cannot read a value or the batch size.
The executor supplies the input ids, the positions and the KV cache's block tables.
"""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from berth.models.layers import (
    Activation,
    AttentionSpec,
    EmbeddingSpec,
    LinearSpec,
    MoESpec,
    NormSpec,
    ParameterSpec,
)
from berth.models.recurrent import CausalConvSpec, DeltaRuleSpec, SelectiveScanSpec
from berth.models.rope import RopeSpec

Tensor: TypeAlias = Any  # an executor's handle to a [num_tokens, width] activation


class Operations(Protocol):
    """What each executor implements. A `residual` is added to the result, after any activation."""

    def embed(self, spec: LinearSpec) -> Tensor:
        """Look up the weight's row for each of the batch's input ids, which the executor supplies.

        A token embedding is a `LinearSpec`, since an LM head may share its weight.
        """

    def add_embeddings(self, x: Tensor, spec: EmbeddingSpec) -> Tensor:
        """Add each token's position or token type embedding. This may overwrite `x`."""

    def linear(self, x: Tensor, spec: LinearSpec, residual: Tensor | None = None) -> Tensor:
        """Compute `activation(x @ weight.T + bias)`."""

    def linear_per_head(self, x: Tensor, spec: LinearSpec) -> Tensor:
        """Multiply each of `spec.num_experts` equal runs of columns by a matrix of its own."""

    def fused_moe(
        self, x: Tensor, router_logits: Tensor, spec: MoESpec, residual: Tensor | None = None
    ) -> Tensor:
        """Sum the outputs of each token's chosen experts, weighted by their scores."""

    def norm(self, x: Tensor, spec: NormSpec, residual: Tensor | None = None) -> Tensor:
        """Apply an RMSNorm or a LayerNorm."""

    def multiply(
        self,
        x: Tensor,
        gate: Tensor,
        activation: Activation = Activation.NONE,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Compute `x * activation(gate)`. The gate is as wide as `x`, or has one column."""

    def scale(
        self, x: Tensor, factor: float | ParameterSpec, residual: Tensor | None = None
    ) -> Tensor:
        """Multiply by a constant, or by a parameter with one value or one for each column."""

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        """Compute `cap * tanh(x / cap)`. This may overwrite `x`."""

    def take_columns(self, inputs: Sequence[Tensor], columns: Sequence[int]) -> Tensor:
        """Copy the given columns, in any order, from `inputs` laid side by side."""

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        """Divide the leading columns of `x` into views of the given widths."""

    def apply_rope(self, x: Tensor, spec: RopeSpec) -> Tensor:
        """Rotate each head by its token's position, pairing dimensions as GPT-NeoX does."""

    def attention(
        self, spec: AttentionSpec, query: Tensor, key: Tensor = None, value: Tensor = None
    ) -> Tensor:
        """Compute attention of any kind.

        Causal attention first appends `key` and `value` to its cache. Cross-attention takes
        neither, and reads what the encoder gave to `write_kv`. Latent attention takes no `value`.
        A layer that shares an earlier layer's cache passes that layer's spec, and neither.
        """

    def write_kv(self, spec: AttentionSpec, key: Tensor, value: Tensor | None) -> None:
        """Write to a spec's cache, without attending to it."""

    def causal_conv1d(self, x: Tensor, spec: CausalConvSpec) -> Tensor:
        """Convolve each channel with its own earlier values, and update the layer's state."""

    def gated_delta_rule(
        self, spec: DeltaRuleSpec, query: Tensor, key: Tensor, value: Tensor, a: Tensor, b: Tensor
    ) -> Tensor:
        """Run Gated DeltaNet's recurrence. `a` and `b` have a column for each value head."""

    def selective_scan(
        self, spec: SelectiveScanSpec, x: Tensor, b: Tensor, c: Tensor, dt: Tensor
    ) -> Tensor:
        """Run Mamba-2's recurrence. `dt` has a column for each head."""

    def select_logits_rows(self, x: Tensor) -> Tensor:
        """Keep only the rows of the tokens that need logits.

        Such rows may go through any operation that writes no cache or state, which includes
        `apply_rope`, and `attention` to a cache that has been written.
        """

    # An encoder-decoder model describes its encoder first, between begin_encoder and end_encoder.

    def begin_encoder(self, num_frames: int, num_channels: int, num_positions: int) -> Tensor:
        """Return the input features of an encoder whose output has `num_positions` rows."""

    def next_encoder_stage(self) -> None:
        """Mark a point where the encoder may pause, so that other requests can take a step."""

    def conv1d(self, x: Tensor, spec: LinearSpec, stride: int) -> Tensor:
        """Convolve the encoder's input, or another convolution's output, with a padding of 1."""

    def end_encoder(self) -> None:
        """Mark the end of the encoder. The operations after it run in every step."""

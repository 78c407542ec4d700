"""The operations that a model's forward pass may use.

An executor calls `Model.forward` only at start-up, records the operations, and replays them for
every batch. So a forward pass sees only opaque handles: it cannot read a value or the batch size.
The executor supplies the input ids, the positions and the KV cache's block tables.
"""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from berth.models.layers import AttentionSpec, EmbeddingSpec, LinearSpec, MoESpec, NormSpec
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

    def fused_moe(
        self, x: Tensor, router_logits: Tensor, spec: MoESpec, residual: Tensor
    ) -> Tensor:
        """Sum the outputs of each token's chosen experts, weighted by the router's softmax."""

    def norm(self, x: Tensor, spec: NormSpec, residual: Tensor | None = None) -> Tensor:
        """Apply an RMSNorm or a LayerNorm."""

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        """Divide the leading columns of `x` into views of the given widths."""

    def apply_rope(self, x: Tensor, spec: RopeSpec) -> Tensor:
        """Rotate each head by its token's position, pairing dimensions as GPT-NeoX does."""

    def attention(
        self, spec: AttentionSpec, query: Tensor, key: Tensor = None, value: Tensor = None
    ) -> Tensor:
        """Compute attention of any kind.

        Causal attention first appends `key` and `value` to its cache. Cross-attention takes
        neither, and reads what the encoder gave to `write_kv`.
        """

    def write_kv(self, spec: AttentionSpec, key: Tensor, value: Tensor) -> None:
        """Write to a spec's cache, without attending to it."""

    def select_logits_rows(self, x: Tensor) -> Tensor:
        """Keep only the rows of the tokens that need logits."""

    # An encoder-decoder model describes its encoder first, between begin_encoder and end_encoder.

    def begin_encoder(self, num_frames: int, num_channels: int, num_positions: int) -> Tensor:
        """Return the input features of an encoder whose output has `num_positions` rows."""

    def next_encoder_stage(self) -> None:
        """Mark a point where the encoder may pause, so that other requests can take a step."""

    def conv1d(self, x: Tensor, spec: LinearSpec, stride: int) -> Tensor:
        """Convolve the encoder's input, or another convolution's output, with a padding of 1."""

    def end_encoder(self) -> None:
        """Mark the end of the encoder. The operations after it run in every step."""

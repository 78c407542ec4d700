"""A checkpoint's own head for multi-token prediction (MTP), which drafts tokens for its model.

At each position, the head reads the token and the model's final hidden state for the token before
it. It predicts the next token, and its own final hidden state stands in for the model's when it
drafts further. Both hidden states are taken after the final norm, as in vLLM and llama.cpp.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from berth.models.layers import LinearSpec, NormSpec
from berth.models.operations import Operations, Tensor

RowSelector = Callable[[Tensor], Tensor]


class DraftAttention(Protocol):
    """Attention that can also fill its KV cache without attending."""

    o_proj: LinearSpec

    def forward(self, ops: Operations, x: Tensor) -> Tensor: ...

    def write_kv(self, ops: Operations, x: Tensor) -> None: ...


class DraftMLP(Protocol):
    """An MLP or a mixture of experts."""

    def forward(self, ops: Operations, x: Tensor, residual: Tensor | None) -> Tensor: ...


class DraftTarget(Protocol):
    """The parts of a model that its head uses. The two share their vocabulary matrices."""

    embed_tokens: LinearSpec
    lm_head: LinearSpec

    def compute_hidden_states(self, ops: Operations, select_rows: RowSelector) -> Tensor:
        """Return the final norm's output, for the rows that `select_rows` keeps."""


@dataclass
class DraftHead:
    """A projection of the two inputs, one pre-norm transformer layer, and a final norm.

    The specs have DeepSeek's names, in which the head is the layer after the model's last one.

    Attributes:
        prefix: That layer's name.
        build_norm: Declares one of the family's norms, given its name and size.
        renames: As in `Model`, for a family whose checkpoints name the head differently.
    """

    target: DraftTarget
    prefix: str
    attention: DraftAttention
    mlp: DraftMLP
    build_norm: Callable[[str, int], NormSpec]
    renames: Sequence[tuple[str, str]] = ()

    def __post_init__(self) -> None:
        self.hidden_size = size = self.target.lm_head.in_features

        def declare_norm(name: str) -> NormSpec:
            return self.build_norm(f"{self.prefix}.{name}", size)

        self.embedding_norm, self.hidden_norm = declare_norm("enorm"), declare_norm("hnorm")
        # All that the head knows passes through this matrix, which is small.
        self.input_proj = LinearSpec({f"{self.prefix}.eh_proj": size}, 2 * size, min_bits=8)
        self.attention_norm = declare_norm("input_layernorm")
        self.mlp_norm = declare_norm("post_attention_layernorm")
        self.norm = declare_norm("shared_head.norm")

    def run_target(self, ops: Operations) -> tuple[Tensor, Tensor]:
        """Describe the model's own pass. Return its logits, and every token's hidden state."""
        hidden = self.target.compute_hidden_states(ops, lambda x: x)
        return ops.linear(ops.select_logits_rows(hidden), self.target.lm_head), hidden

    def write_kv(self, ops: Operations, previous_hidden: Tensor) -> None:
        """Describe the pass that only fills the head's KV cache, which is cheap."""
        hidden = self._project_inputs(ops, previous_hidden)
        self.attention.write_kv(ops, ops.norm(hidden, self.attention_norm))

    def forward(self, ops: Operations, previous_hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Describe the pass that drafts. Return the logits, and the hidden states of their rows."""
        hidden = self._project_inputs(ops, previous_hidden)
        attended = self.attention.forward(ops, ops.norm(hidden, self.attention_norm))
        hidden, attended = ops.select_logits_rows(hidden), ops.select_logits_rows(attended)
        hidden = ops.linear(attended, self.attention.o_proj, residual=hidden)
        hidden = self.mlp.forward(ops, ops.norm(hidden, self.mlp_norm), residual=hidden)
        hidden = ops.norm(hidden, self.norm)
        return ops.linear(hidden, self.target.lm_head), hidden

    def _project_inputs(self, ops: Operations, previous_hidden: Tensor) -> Tensor:
        embedded = ops.norm(ops.embed(self.target.embed_tokens), self.embedding_norm)
        inputs = [embedded, ops.norm(previous_hidden, self.hidden_norm)]
        return ops.linear(ops.take_columns(inputs, range(2 * self.hidden_size)), self.input_proj)

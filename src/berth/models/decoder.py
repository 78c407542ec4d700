"""The decoder-only transformer that Llama and its relatives share.

A family subclasses `DecoderModel`, and overrides the `build_*` method of each part that differs.
Its `DecoderConfig` decides each layer's RoPE settings and sliding window.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import ClassVar, Protocol

from berth.models.base import Model, build_vocabulary_layers
from berth.models.decoder_config import DecoderConfig
from berth.models.draft_head import RowSelector
from berth.models.layers import Activation, AttentionSpec, LinearSpec
from berth.models.operations import Operations, Tensor
from berth.models.rope import RopeSpec

MLP_NAMES = ("gate_proj", "up_proj", "down_proj")


class TokenMixer(Protocol):
    """The block that mixes a sequence's tokens: attention, a convolution or a recurrence.

    `forward` stops before `o_proj`. The layer applies that, to fuse its residual into it.
    """

    o_proj: LinearSpec

    def forward(self, ops: Operations, x: Tensor) -> Tensor: ...


class SelfAttention:
    """Grouped-query attention with RoPE, and optionally an RMSNorm on each query and key head.

    With `fused_qkv`, the checkpoint stores one `qkv_proj` in place of three projections.
    """

    def __init__(
        self,
        config: DecoderConfig,
        index: int,
        *,
        qkv_bias: bool = False,
        o_bias: bool = False,
        qk_norm: bool = False,
        fused_qkv: bool = False,
        module: str = "self_attn",
    ) -> None:
        prefix, head_size = f"model.layers.{index}.{module}", config.head_size
        q_size, kv_size = config.num_attention_heads * head_size, config.num_kv_heads * head_size
        self.qkv_sizes = [q_size, kv_size, kv_size]
        parts = {f"{prefix}.{x}_proj": size for x, size in zip("qkv", self.qkv_sizes, strict=True)}
        if fused_qkv:
            parts = {f"{prefix}.qkv_proj": sum(self.qkv_sizes)}
        self.qkv_proj = LinearSpec(parts, config.hidden_size, bias=qkv_bias)
        self.o_proj = LinearSpec({f"{prefix}.o_proj": config.hidden_size}, q_size, bias=o_bias)
        self.q_norm = config.build_norm(f"{prefix}.q_norm", head_size) if qk_norm else None
        self.k_norm = config.build_norm(f"{prefix}.k_norm", head_size) if qk_norm else None
        rope, max_positions = config.layer_rope(index), config.max_position_embeddings
        self.rope = RopeSpec(rope, head_size, config.rotary_size, max_positions) if rope else None
        self.spec = AttentionSpec(
            config.num_attention_heads,
            config.num_kv_heads,
            head_size,
            config.attention_scale,
            sliding_window=config.layer_sliding_window(index),
        )

    def forward(self, ops: Operations, x: Tensor) -> Tensor:
        query, key, value = ops.split(ops.linear(x, self.qkv_proj), self.qkv_sizes)
        if self.q_norm and self.k_norm:
            query, key = ops.norm(query, self.q_norm), ops.norm(key, self.k_norm)
        if self.rope:
            query, key = ops.apply_rope(query, self.rope), ops.apply_rope(key, self.rope)
        return ops.attention(self.spec, query, key, value)

    @cached_property
    def kv_proj(self) -> LinearSpec:
        """The last two parts of `qkv_proj`. Only a draft head loads this second copy of them."""
        return replace(self.qkv_proj, parts=dict([*self.qkv_proj.parts.items()][-2:]), fused={})

    def write_kv(self, ops: Operations, x: Tensor) -> None:
        """Fill the KV cache without computing any queries."""
        key, value = ops.split(ops.linear(x, self.kv_proj), self.qkv_sizes[1:])
        key = ops.norm(key, self.k_norm) if self.k_norm else key
        ops.write_kv(self.spec, ops.apply_rope(key, self.rope) if self.rope else key, value)


class FeedForward(Protocol):
    """The block that follows attention in a layer: an MLP or a mixture of experts."""

    def forward(self, ops: Operations, x: Tensor, residual: Tensor | None) -> Tensor: ...


def declare_mlp(
    prefix: str,
    hidden_size: int,
    inner_size: int,
    *,
    names: Sequence[str] = MLP_NAMES,
    activation: Activation = Activation.SILU_AND_MUL,
    bias: bool = False,
    num_experts: int = 1,
) -> tuple[LinearSpec, LinearSpec]:
    """Declare the two matrix products of an MLP, or of experts. The last name is the second's."""
    *first_names, down_name = names
    part_size = inner_size * (2 if activation.is_gated else 1) // len(first_names)
    parts = {f"{prefix}.{name}": part_size for name in first_names}
    declare = partial(LinearSpec, bias=bias, num_experts=num_experts)
    first = declare(parts, hidden_size, activation=activation)
    return first, declare({f"{prefix}.{down_name}": hidden_size}, inner_size)


class GatedMLP:
    """The MLP that computes `down_proj(activation(gate_proj(x)) * up_proj(x))`.

    Args:
        module: The MLP's name within its layer.
        names: The gate, up and down projections' names. With only two, the first stores the gate
            and the up projection together.
        inner_size: The width between the projections, if it is not `intermediate_size`.
    """

    def __init__(
        self,
        config: DecoderConfig,
        index: int,
        *,
        bias: bool = False,
        activation: Activation = Activation.SILU_AND_MUL,
        module: str = "mlp",
        names: Sequence[str] = MLP_NAMES,
        inner_size: int | None = None,
    ) -> None:
        self.gate_up_proj, self.down_proj = declare_mlp(
            f"model.layers.{index}.{module}",
            config.hidden_size,
            inner_size or config.intermediate_size,
            names=names,
            activation=activation,
            bias=bias,
        )

    def forward(self, ops: Operations, x: Tensor, residual: Tensor | None) -> Tensor:
        return ops.linear(ops.linear(x, self.gate_up_proj), self.down_proj, residual)


class DecoderLayer:
    """A pre-norm transformer layer.

    It has two halves, so that the last layer runs its MLP only on the rows that need logits.
    """

    def __init__(
        self, config: DecoderConfig, index: int, self_attn: TokenMixer, mlp: FeedForward
    ) -> None:
        prefix, size = f"model.layers.{index}", config.hidden_size
        self.self_attn, self.mlp = self_attn, mlp
        self.input_norm = config.build_norm(f"{prefix}.input_layernorm", size)
        self.mlp_norm = config.build_norm(f"{prefix}.post_attention_layernorm", size)

    def attend(self, ops: Operations, hidden: Tensor) -> Tensor:
        """Run the half that must see every token, since it writes the KV cache."""
        return self.self_attn.forward(ops, ops.norm(hidden, self.input_norm))

    def feed_forward(self, ops: Operations, hidden: Tensor, attended: Tensor) -> Tensor:
        """Run the half that treats each token alone: the output projection and the MLP."""
        hidden = ops.linear(attended, self.self_attn.o_proj, residual=hidden)
        return self.mlp.forward(ops, ops.norm(hidden, self.mlp_norm), residual=hidden)


class DecoderModel(Model):
    """A causal language model. Unless a family overrides a part, it has no biases."""

    task = "text"
    config_class: ClassVar[type[DecoderConfig]] = DecoderConfig
    layer_class: ClassVar[type[DecoderLayer]] = DecoderLayer
    config: DecoderConfig

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        vocab_size, tied = config.vocab_size, config.tie_word_embeddings
        self.embed_tokens, self.lm_head = build_vocabulary_layers(
            "model.embed_tokens", "lm_head", vocab_size, config.hidden_size, tied=tied
        )
        self.layers = [self.build_layer(index) for index in range(config.num_hidden_layers)]
        self.norm = config.build_norm("model.norm", config.hidden_size)

    def build_layer(self, index: int) -> DecoderLayer:
        mixer, mlp = self.build_attention(index), self.build_mlp(index)
        return self.layer_class(self.config, index, mixer, mlp)

    def build_attention(self, index: int) -> TokenMixer:
        return SelfAttention(self.config, index)

    def build_mlp(self, index: int) -> FeedForward:
        return GatedMLP(self.config, index)

    def embed(self, ops: Operations) -> Tensor:
        return ops.embed(self.embed_tokens)  # the executor supplies input ids and positions

    def forward(self, ops: Operations) -> Tensor:
        return ops.linear(self.compute_hidden_states(ops, ops.select_logits_rows), self.lm_head)

    def compute_hidden_states(self, ops: Operations, select_rows: RowSelector) -> Tensor:
        hidden = self.embed(ops)
        for layer in self.layers:
            attended = layer.attend(ops, hidden)
            if layer is self.layers[-1]:  # no later layer attends to the other rows
                hidden, attended = select_rows(hidden), select_rows(attended)
            hidden = layer.feed_forward(ops, hidden, attended)
        return ops.norm(hidden, self.norm)

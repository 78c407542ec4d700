"""Llama, and the decoder that its relatives vary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from berth.checkpoints.config import ModelConfig
from berth.inference.executor_interface import KVCacheSpec
from berth.models.operations import Model, Operations, Tensor, Vector
from berth.models.rope import rotary_frequencies


@dataclass(frozen=True)
class Variant:
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    stacked: bool = False  # the checkpoint has qkv_proj and gate_up_proj
    gelu: bool = False


class Layer:
    def __init__(self, config: ModelConfig, ops: Operations, variant: Variant, index: int) -> None:
        self.config, self.ops, self.variant, self.index = config, ops, variant, index
        self.epsilon = self.stream_epsilon = config.rms_norm_eps
        self.name = f"model.layers.{index}"
        hidden, head = config.hidden_size, config.head_size
        attention = f"{self.name}.self_attn"

        self.widths = [config.num_attention_heads * head, *[config.kv_heads * head] * 2]
        qkv = {f"{attention}.{n}_proj": w for n, w in zip("qkv", self.widths, strict=True)}
        qkv = {f"{attention}.qkv_proj": sum(self.widths)} if variant.stacked else qkv
        self.qkv = ops.load_matrix(qkv, hidden, bias=variant.qkv_bias)
        self.cache = ops.new_cache(KVCacheSpec(config.window(index)), config.kv_heads, head)
        self.output = ops.load_matrix(
            {f"{attention}.o_proj": hidden}, self.widths[0], bias=variant.output_bias
        )
        self.load_mlp(f"{self.name}.mlp")
        self.load_norms()

    def load_mlp(self, name: str) -> None:
        ops, variant = self.ops, self.variant
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        parts = [f"{name}.{n}_proj" for n in (["gate_up"] if variant.stacked else ["gate", "up"])]
        self.gate_up = ops.load_gated(
            parts, inner, hidden, bias=variant.mlp_bias, gelu=variant.gelu
        )
        self.down = ops.load_matrix({f"{name}.down_proj": hidden}, inner, bias=variant.mlp_bias)

    def load_norms(self) -> None:
        ops, config, name = self.ops, self.config, self.name
        self.attention_norm, self.mlp_norm = (
            ops.load_vector(f"{name}.{norm}_layernorm.weight", config.hidden_size)
            for norm in ("input", "post_attention")
        )
        self.head_norms: Sequence[Vector] = [
            ops.load_vector(f"{name}.self_attn.{part}_norm.weight", config.head_size)
            for part in ("qk" if self.variant.head_norms else "")
        ]

    def attend(self, hidden: Tensor, angles: Tensor) -> Tensor:
        ops = self.ops
        normed = ops.rms_norm(hidden, self.attention_norm, self.stream_epsilon)
        queries, keys, values = ops.split(ops.linear(normed, self.qkv), self.widths)
        if self.head_norms:
            queries = ops.rms_norm(queries, self.head_norms[0], self.epsilon)
            keys = ops.rms_norm(keys, self.head_norms[1], self.epsilon)
        queries, keys = (ops.rotate(x, angles, self.config.head_size) for x in (queries, keys))
        return ops.attend(queries, keys, values, self.cache)

    def mix(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = self.ops.linear(attended, self.output, add=hidden)
        return self.feed_forward(self.ops.rms_norm(hidden, self.mlp_norm, self.epsilon), hidden)

    def feed_forward(self, normed: Tensor, add: Tensor | None = None) -> Tensor:
        return self.ops.linear(self.ops.linear(normed, self.gate_up), self.down, add=add)


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        ops: Operations,
        variant: Variant,
        layer: Callable[[ModelConfig, Operations, Variant, int], Layer] = Layer,
        norm_offset: float = 0,
    ) -> None:
        self.config, self.ops = config, ops
        vocabulary, hidden = config.vocab_size, config.hidden_size
        ends = ("model.embed_tokens", "lm_head")
        tied = ops.tied_name(ends, vocabulary, hidden) if config.tie_word_embeddings else None
        load_table = partial(ops.load_matrix, inputs=hidden, least_bits=8)
        self.embedding = load_table({tied or ends[0]: vocabulary})
        self.layers = [layer(config, ops, variant, i) for i in range(config.num_hidden_layers)]
        self.norm = ops.load_scale("model.norm.weight", hidden, norm_offset)
        self.head = self.embedding if tied else load_table({ends[1]: vocabulary})

    def forward(self) -> Tensor:
        ops, config = self.ops, self.config
        hidden = ops.embed(self.embedding)
        angles = {}
        for rope in dict.fromkeys(config.rope(layer.index) for layer in self.layers):
            frequencies, scale = rotary_frequencies(config, rope)
            angles[rope] = ops.angles(ops.constant(frequencies), scale)
        for layer in self.layers:
            attended = layer.attend(hidden, angles[config.rope(layer.index)])
            if layer is self.layers[-1]:  # no later layer reads the other rows
                hidden, attended = ops.output_rows(hidden), ops.output_rows(attended)
            hidden = layer.mix(hidden, attended)
        normed = ops.rms_norm(hidden, self.norm, self.layers[-1].stream_epsilon)
        return ops.linear(normed, self.head)


def build(config: ModelConfig, ops: Operations) -> Model:
    bias = config.attention_bias
    return Decoder(config, ops, Variant(qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias))

"""Llama, and the decoder that its relatives vary."""

from dataclasses import dataclass

from berth.checkpoints.config import ModelConfig
from berth.inference.models.operations import Model, Operations, Tensor
from berth.inference.models.rope import rotary_frequencies
from berth.inference.step import CacheKind


@dataclass(frozen=True)
class Variant:
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False


class Layer:
    def __init__(self, config: ModelConfig, ops: Operations, variant: Variant, index: int) -> None:
        self.ops = ops
        self.epsilon = config.rms_norm_eps
        hidden, inner, head = config.hidden_size, config.intermediate_size, config.head_size
        layer = f"model.layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"

        self.widths = [config.num_attention_heads * head, *[config.kv_heads * head] * 2]
        qkv = {f"{attention}.{n}_proj": w for n, w in zip("qkv", self.widths, strict=True)}
        self.attention_norm = ops.load_vector(f"{layer}.input_layernorm.weight", hidden)
        self.qkv = ops.load_matrix(qkv, hidden, bias=variant.qkv_bias)
        self.head_norms = [
            ops.load_vector(f"{attention}.{name}_norm.weight", head)
            for name in ("qk" if variant.head_norms else "")
        ]
        self.cache = ops.new_cache(CacheKind(config.window(index)), config.kv_heads, head)
        self.output = ops.load_matrix(
            {f"{attention}.o_proj": hidden}, self.widths[0], bias=variant.output_bias
        )

        self.mlp_norm = ops.load_vector(f"{layer}.post_attention_layernorm.weight", hidden)
        self.gate_up = ops.load_gated(
            f"{mlp}.gate_proj", f"{mlp}.up_proj", inner, hidden, bias=variant.mlp_bias
        )
        self.down = ops.load_matrix({f"{mlp}.down_proj": hidden}, inner, bias=variant.mlp_bias)

    def attend(self, hidden: Tensor, angles: Tensor) -> Tensor:
        ops = self.ops
        normed = ops.rms_norm(hidden, self.attention_norm, self.epsilon)
        queries, keys, values = ops.split(ops.linear(normed, self.qkv), self.widths)
        if self.head_norms:
            queries = ops.rms_norm(queries, self.head_norms[0], self.epsilon)
            keys = ops.rms_norm(keys, self.head_norms[1], self.epsilon)
        return ops.attend(ops.rotate(queries, angles), ops.rotate(keys, angles), values, self.cache)

    def mix(self, hidden: Tensor, attended: Tensor) -> Tensor:
        ops = self.ops
        hidden = ops.linear(attended, self.output, add=hidden)
        normed = ops.rms_norm(hidden, self.mlp_norm, self.epsilon)
        return ops.linear(ops.linear(normed, self.gate_up), self.down, add=hidden)


class Decoder:
    def __init__(self, config: ModelConfig, ops: Operations, variant: Variant) -> None:
        self.ops = ops
        self.epsilon = config.rms_norm_eps
        frequencies, self.angle_scale = rotary_frequencies(config)
        self.frequencies = ops.constant(frequencies)
        vocabulary, hidden = config.vocab_size, config.hidden_size
        ends = ("model.embed_tokens", "lm_head")
        tied = ops.tied_name(ends, vocabulary, hidden) if config.tie_word_embeddings else None
        self.embedding = ops.load_matrix({tied or ends[0]: vocabulary}, hidden)
        self.layers = [Layer(config, ops, variant, i) for i in range(config.num_hidden_layers)]
        self.norm = ops.load_vector("model.norm.weight", hidden)
        self.head = self.embedding if tied else ops.load_matrix({ends[1]: vocabulary}, hidden)

    def forward(self) -> Tensor:
        ops = self.ops
        hidden = ops.embed(self.embedding)
        angles = ops.angles(self.frequencies, self.angle_scale)
        for layer in self.layers:
            attended = layer.attend(hidden, angles)
            if layer is self.layers[-1]:  # no later layer reads the other rows
                hidden, attended = ops.output_rows(hidden), ops.output_rows(attended)
            hidden = layer.mix(hidden, attended)
        return ops.linear(ops.rms_norm(hidden, self.norm, self.epsilon), self.head)


def build(config: ModelConfig, ops: Operations) -> Model:
    bias = config.attention_bias
    return Decoder(config, ops, Variant(qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias))

"""Gemma 3: a norm after each block as well as before it, and weights of norms stored less one.

Gemma multiplies its embeddings by the root of the hidden size. Here the whole residual stream is
kept smaller by that factor, which needs no operation and keeps it further from float16's limit:
what is added to it is divided by the root, and the epsilon of a norm that reads it by the size.
"""

from berth.checkpoints.config import ModelConfig
from berth.models import llama
from berth.models.operations import Model, Operations, Tensor, Vector


class Layer(llama.Layer):
    def load_norms(self) -> None:
        config = self.config
        hidden, head = config.hidden_size, config.head_size

        def norm(name: str, size: int, factor: float = 1) -> Vector:
            return self.ops.load_scale(f"{self.name}.{name}.weight", size, 1, factor)

        self.stream_epsilon = self.epsilon / hidden
        self.attention_norm = norm("input_layernorm", hidden)
        self.mlp_norm = norm("pre_feedforward_layernorm", hidden)
        self.after_attention = norm("post_attention_layernorm", hidden, hidden**-0.5)
        self.after_mlp = norm("post_feedforward_layernorm", hidden, hidden**-0.5)
        sharpening = (head / config.query_pre_attn_scalar) ** 0.5  # of the usual scale of scores
        self.head_norms = norm("self_attn.q_norm", head, sharpening), norm("self_attn.k_norm", head)

    def mix(self, hidden: Tensor, attended: Tensor) -> Tensor:
        ops = self.ops
        projected = ops.linear(attended, self.output)
        hidden = ops.rms_norm(projected, self.after_attention, self.epsilon, add=hidden)
        mixed = self.feed_forward(ops.rms_norm(hidden, self.mlp_norm, self.stream_epsilon))
        return ops.rms_norm(mixed, self.after_mlp, self.epsilon, add=hidden)


def build(config: ModelConfig, ops: Operations) -> Model:
    bias = config.attention_bias
    variant = llama.Variant(qkv_bias=bias, output_bias=bias, gelu=True)
    return llama.Decoder(config, ops, variant, Layer, norm_offset=1)

"""Qwen3 with a mixture of experts in place of each layer's MLP."""

from berth.checkpoints.config import ModelConfig
from berth.models import llama
from berth.models.operations import Model, Operations, Tensor


class SparseLayer(llama.Layer):
    def load_mlp(self, name: str) -> None:
        config, ops = self.config, self.ops
        # Rounding the router's weights would change which experts are chosen.
        router = {f"{name}.gate": config.num_experts}
        self.router = ops.load_matrix(router, config.hidden_size, least_bits=32)
        names = [f"{name}.experts.{number}" for number in range(config.num_experts)]
        self.experts = ops.load_experts(names, config.moe_intermediate_size, config.hidden_size)

    def feed_forward(self, normed: Tensor, add: Tensor | None = None) -> Tensor:
        config, scores = self.config, self.ops.linear(normed, self.router)
        return self.ops.mix_experts(
            normed, scores, self.experts, config.num_experts_per_tok, config.norm_topk_prob, add
        )


def _layer(config: ModelConfig, ops: Operations, variant: llama.Variant, index: int) -> llama.Layer:
    is_dense = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
    kind = llama.Layer if is_dense or not config.num_experts else SparseLayer
    return kind(config, ops, variant, index)


def build(config: ModelConfig, ops: Operations) -> Model:
    bias = config.attention_bias
    variant = llama.Variant(qkv_bias=bias, output_bias=bias, head_norms=True)
    return llama.Decoder(config, ops, variant, _layer)

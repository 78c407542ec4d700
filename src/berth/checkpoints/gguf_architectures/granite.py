"""Granite's dense models, mixtures of experts and hybrids."""

from berth.checkpoints.gguf_architectures.decoder import MLP_PARTS
from berth.checkpoints.gguf_architectures.mamba2 import Mamba2Hybrid
from berth.checkpoints.gguf_translation import GgufContents
from berth.utils.validation import Json

_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


class Granite(Mamba2Hybrid):
    """Every Granite, as Granite 4.0's `model_type`, which can describe them all.

    The converter names the architecture after the layers that a model has, and so a Granite 4.0
    without Mamba layers is `granite` or `granitemoe`, as the older models are.
    """

    model_type = "granitemoehybrid"

    def __init__(self, contents: GgufContents) -> None:
        super().__init__(contents)
        self.has_qkv_bias = self.has_output_bias = self.has_in_any_layer("attn_output.bias")
        self.num_experts = contents.take_int("expert_count", 0)
        shared_width = contents.take_int("expert_shared_feed_forward_length", 0)
        self.shared_width = shared_width if self.num_experts else self.mlp_width

    def read_config(self) -> Json:
        contents = self.contents
        # llama.cpp takes this key as the switch for RoPE, and a scale of 0 as no scale.
        has_rope = contents.take("rope.scaling.finetuned", True)
        attention_scale = contents.take_float("attention.scale", 0) or self.head_size**-0.5
        multipliers = {key: contents.take_float(name, 0) or 1 for key, name in _MULTIPLIERS.items()}
        return super().read_config() | {
            **multipliers,
            "attention_multiplier": attention_scale,
            "position_embedding_type": "rope" if has_rope else "nope",
            "layer_types": ["attention" if each else "mamba" for each in self.has_attention],
            "num_local_experts": self.num_experts,
            "num_experts_per_tok": contents.take_int("expert_used_count", 0),
            "shared_intermediate_size": self.shared_width,
            "mamba_n_heads": self.num_mamba_heads,
            "mamba_d_head": self.inner_size // self.num_mamba_heads,
            "mamba_expand": self.inner_size // self.hidden_size,
            "mamba_n_groups": self.num_groups,
            "mamba_d_state": self.state_size,
            "mamba_d_conv": self.kernel_size,
            "mamba_conv_bias": self.has_conv_bias,
        }

    def map_layer(self, layer: str, block: str) -> None:
        for module, name in self.norms.items():
            self.map_module(f"{layer}.{module}", f"{block}.{name}", self.hidden_size)
        if self.has_attention[int(block.removeprefix("blk."))]:
            self.map_attention(f"{layer}.self_attn", block)
        else:
            self.map_mamba(f"{layer}.mamba", block)
        if count := self.num_experts:
            moe = f"{layer}.block_sparse_moe"
            self.map_module(f"{moe}.router.layer", f"{block}.ffn_gate_inp", count, self.hidden_size)
            self.map_experts(f"{moe}.experts", block, count, self.mlp_width)
        if self.shared_width:
            pattern = f"{block}.ffn_{{}}_shexp" if self.num_experts else f"{block}.ffn_{{}}"
            parts = MLP_PARTS | {"down": "output_linear"}
            self.map_projections(f"{layer}.shared_mlp", pattern, self.shared_width, parts=parts)

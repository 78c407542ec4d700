"""Qwen3-Next, which is Qwen3.5-MoE with Gated DeltaNet's input projections stored differently."""

from berth.models.decoder import TokenMixer
from berth.models.layers import LinearSpec
from berth.models.qwen3_5 import GatedDeltaNet, Qwen35Config, Qwen35MoeModel, locate_parts


class Qwen3NextDeltaNet(GatedDeltaNet):
    """Gated DeltaNet, with the rows of `in_proj_qkvz` and `in_proj_ba` grouped by key head."""

    def declare_projections(self, config: Qwen35Config, name: str) -> tuple[LinearSpec, LinearSpec]:
        def declare(**sizes: int) -> LinearSpec:
            parts = {f"{name}_{letter}": size for letter, size in sizes.items()}
            fused = locate_parts(f"{name}_{''.join(sizes)}", parts, config.linear_num_key_heads)
            return LinearSpec(parts, config.hidden_size, fused=fused)

        (key, _, value), heads = self.qkv_sizes, config.linear_num_value_heads
        return declare(q=key, k=key, v=value, z=value), declare(b=heads, a=heads)


class Qwen3NextModel(Qwen35MoeModel):
    """Qwen3.5-MoE's layers, with Qwen3-Next's names for the input projections."""

    def build_attention(self, index: int) -> TokenMixer:
        if self.config.has_attention(index):
            return super().build_attention(index)
        return Qwen3NextDeltaNet(self.config, index)

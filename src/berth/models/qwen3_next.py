"""Qwen3-Next, which is Qwen3.5-MoE with Gated DeltaNet's input projections stored differently."""

from berth.models.decoder import TokenMixer
from berth.models.layers import FusedRows, LinearSpec
from berth.models.qwen3_5 import GatedDeltaNet, Qwen35Config, Qwen35MoeModel, locate_parts


class Qwen3NextDeltaNet(GatedDeltaNet):
    """Gated DeltaNet, with the rows of `in_proj_qkvz` and `in_proj_ba` grouped by key head."""

    def declare_in_proj(self, config: Qwen35Config, name: str) -> LinearSpec:
        key_size, _, value_size = self.qkv_sizes
        qkvz = {"q": key_size, "k": key_size, "v": value_size, "z": value_size}
        parts: dict[str, int] = {}
        fused: dict[str, FusedRows] = {}
        for sizes in (qkvz, dict.fromkeys("ba", config.linear_num_value_heads)):
            own = {f"{name}_{letter}": size for letter, size in sizes.items()}
            parts |= own
            fused |= locate_parts(f"{name}_{''.join(sizes)}", own, config.linear_num_key_heads)
        return LinearSpec(parts, config.hidden_size, fused=fused)


class Qwen3NextModel(Qwen35MoeModel):
    """Qwen3.5-MoE's layers, with Qwen3-Next's names for the input projections."""

    def build_attention(self, index: int) -> TokenMixer:
        if self.config.has_attention(index):
            return super().build_attention(index)
        return Qwen3NextDeltaNet(self.config, index)

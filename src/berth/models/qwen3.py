"""Qwen3's dense models."""

from berth.models.decoder import DecoderModel, SelfAttention


class Qwen3Model(DecoderModel):
    """The shared decoder, with an RMSNorm on each query and key head."""

    def build_attention(self, index: int) -> SelfAttention:
        bias = self.config.attention_bias
        return SelfAttention(self.config, index, qkv_bias=bias, o_bias=bias, qk_norm=True)

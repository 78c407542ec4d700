"""Qwen2 and Qwen2.5."""

from berth.models.decoder import DecoderModel, SelfAttention


class Qwen2Model(DecoderModel):
    """The shared decoder, with biases on the query, key and value projections."""

    def build_attention(self, index: int) -> SelfAttention:
        return SelfAttention(self.config, index, qkv_bias=True)

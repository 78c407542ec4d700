"""Llama 2 and 3, and the many models that use their architecture, such as SmolLM2."""

from berth.models.decoder import DecoderModel, FeedForward, GatedMLP, SelfAttention, TokenMixer
from berth.models.decoder_config import DecoderConfig


class LlamaConfig(DecoderConfig):
    """Llama's config, which can turn on biases in attention and in the MLP."""

    mlp_bias: bool = False


class LlamaModel(DecoderModel):
    """The shared decoder, with the biases that the config asks for."""

    config_class = LlamaConfig
    config: LlamaConfig

    def build_attention(self, index: int) -> TokenMixer:
        bias = self.config.attention_bias
        return SelfAttention(self.config, index, qkv_bias=bias, o_bias=bias)

    def build_mlp(self, index: int) -> FeedForward:
        return GatedMLP(self.config, index, bias=self.config.mlp_bias)

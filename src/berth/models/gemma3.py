"""Gemma 3's language model. The vision tower of the larger checkpoints is not loaded.

Gemma multiplies its embeddings by sqrt(hidden_size). Here the whole residual stream is instead
kept smaller by that factor, which needs no operation and stays further from float16's limit. So
whatever is added to the stream is divided by sqrt(hidden_size), and the epsilon of each norm that
reads it is divided by hidden_size.
"""

from dataclasses import replace

from pydantic import Field, NonNegativeInt, PositiveFloat

from berth.models.decoder import (
    DecoderLayer,
    DecoderModel,
    FeedForward,
    GatedMLP,
    SelfAttention,
    TokenMixer,
)
from berth.models.decoder_config import DecoderConfig
from berth.models.layers import Activation, NormSpec
from berth.models.operations import Operations, Tensor
from berth.models.rope import RopeConfig


class Gemma3Config(DecoderConfig):
    """Gemma 3's config. Most layers use a sliding window, with RoPE settings of their own.

    transformers 5 saves those settings in `rope_parameters`, from where they reach `sliding_rope`.
    transformers 4 saves only `rope_local_base_freq`.
    """

    supported_activations = ("gelu_pytorch_tanh",)
    default_rope_theta = 1e6

    hidden_act: str = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window_pattern: NonNegativeInt = 6  # one layer in this many has full attention
    sliding_rope: RopeConfig | None = None
    rope_local_base_freq: float = Field(1e4, gt=1)

    @property
    def attention_scale(self) -> float:
        return float(self.query_pre_attn_scalar**-0.5)

    def build_norm(self, name: str, size: int) -> NormSpec:
        """Declare a norm whose weight is 1 plus the stored value, as all of Gemma's are."""
        return NormSpec(name, size, self.rms_norm_eps, weight_offset=1)

    def layer_rope(self, index: int) -> RopeConfig:
        if self.layer_sliding_window(index):
            return self.sliding_rope or RopeConfig(rope_theta=self.rope_local_base_freq)
        return self.rope_parameters

    def is_sliding_by_default(self, index: int) -> bool:
        return not self.sliding_window_pattern or (index + 1) % self.sliding_window_pattern > 0


def _build_pre_norm(config: DecoderConfig, name: str) -> NormSpec:
    """Declare a norm that reads the scaled-down residual stream."""
    norm = config.build_norm(name, config.hidden_size)
    return replace(norm, eps=norm.eps / config.hidden_size)


def _build_post_norm(config: DecoderConfig, name: str) -> NormSpec:
    """Declare a norm whose output is added to the scaled-down residual stream."""
    norm = config.build_norm(name, config.hidden_size)
    return replace(norm, weight_scale=config.hidden_size**-0.5)


class Gemma3Layer(DecoderLayer):
    """A layer with a norm after attention and after the MLP, as well as before each."""

    def __init__(
        self, config: DecoderConfig, index: int, self_attn: TokenMixer, mlp: FeedForward
    ) -> None:
        super().__init__(config, index, self_attn, mlp)
        prefix = f"model.layers.{index}"
        self.input_norm = _build_pre_norm(config, f"{prefix}.input_layernorm")
        self.post_attention_norm = _build_post_norm(config, f"{prefix}.post_attention_layernorm")
        self.mlp_norm = _build_pre_norm(config, f"{prefix}.pre_feedforward_layernorm")
        self.post_mlp_norm = _build_post_norm(config, f"{prefix}.post_feedforward_layernorm")

    def feed_forward(self, ops: Operations, hidden: Tensor, attended: Tensor) -> Tensor:
        projected = ops.linear(attended, self.self_attn.o_proj)
        hidden = ops.norm(projected, self.post_attention_norm, residual=hidden)
        mlp_output = self.mlp.forward(ops, ops.norm(hidden, self.mlp_norm), residual=None)
        return ops.norm(mlp_output, self.post_mlp_norm, residual=hidden)


class Gemma3Model(DecoderModel):
    """The shared decoder, with Gemma's layers, norms on query and key heads, and a GELU gate."""

    config_class = Gemma3Config
    layer_class = Gemma3Layer

    def __init__(self, config: Gemma3Config) -> None:
        super().__init__(config)
        self.norm = _build_pre_norm(config, "model.norm")

    def build_attention(self, index: int) -> SelfAttention:
        bias = self.config.attention_bias
        return SelfAttention(self.config, index, qkv_bias=bias, o_bias=bias, qk_norm=True)

    def build_mlp(self, index: int) -> GatedMLP:
        return GatedMLP(self.config, index, activation=Activation.GELU_TANH_AND_MUL)

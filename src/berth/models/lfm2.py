"""LFM2 and LFM2.5, dense or with experts, and the language model of LFM2-VL.

Most layers mix tokens with a short gated convolution, and the rest have attention.
"""

from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from berth.checkpoints.normalize import normalize_config
from berth.models.decoder import (
    DecoderLayer,
    DecoderModel,
    FeedForward,
    GatedMLP,
    SelfAttention,
    TokenMixer,
)
from berth.models.decoder_config import DecoderConfig
from berth.models.layers import LinearSpec, MoESpec, ParameterSpec
from berth.models.moe import SparseMoeBlock, declare_experts, declare_router
from berth.models.operations import Operations, Tensor
from berth.models.recurrent import CausalConvSpec
from berth.utils.validation import Json

_MLP_NAMES = ("w1", "w3", "w2")  # the gate, up and down projections


class Lfm2Config(DecoderConfig):
    """LFM2's config. The first releases have `full_attn_idxs`, `block_ff_dim` and `theta`."""

    default_rope_theta = 1e6

    architectures: list[str] | None = None
    intermediate_size: PositiveInt = Field(
        validation_alias=AliasChoices("block_ff_dim", "intermediate_size")
    )
    rms_norm_eps: PositiveFloat = Field(1e-5, validation_alias="norm_eps")
    tie_word_embeddings: bool = Field(
        True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings")
    )
    layer_types: list[Literal["full_attention", "conv"]] | None = None  # type: ignore[assignment]
    full_attn_idxs: list[int] | None = None
    conv_kernel_size: PositiveInt = Field(3, validation_alias="conv_L_cache")
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1
    block_multiple_of: PositiveInt = 256

    @model_validator(mode="before")
    @classmethod
    def _rename_theta(cls, content: Json) -> Json:
        content = normalize_config(content)
        return ({"rope_theta": content["theta"]} if "theta" in content else {}) | content

    @property
    def mlp_width(self) -> int:
        """The width of a dense MLP. The config may state that of an ungated one of equal size."""
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return width
        width = int(self.block_ffn_dim_multiplier * width)
        return width + -width % self.block_multiple_of

    def has_attention(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "full_attention"
        return self.full_attn_idxs is None or index in self.full_attn_idxs

    def layer_sliding_window(self, index: int) -> None:
        """The attention layers see every position."""

    def unsupported_reason(self) -> str | None:
        for name in self.architectures or ():
            if "Bidirectional" in name:  # these encoders have the same model_type and tensors
                return f"its architectures has {name[:80]}, which is not causal"
        if not any(map(self.has_attention, range(self.num_hidden_layers))):
            return "its layer_types or full_attn_idxs has no attention layer"
        return super().unsupported_reason()


class Lfm2MoeConfig(Lfm2Config):
    """LFM2-MoE's config. Every layer after the first `num_dense_layers` has experts."""

    num_dense_layers: NonNegativeInt = 2
    num_experts: int = Field(32, gt=0, le=4096)
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok should be at most num_experts")
        return self

    @property
    def mlp_width(self) -> int:
        return self.intermediate_size


class ShortConv:
    """A causal convolution with a multiplicative gate before it, and another after it."""

    def __init__(self, config: Lfm2Config, index: int) -> None:
        prefix, size, bias = f"model.layers.{index}.conv", config.hidden_size, config.conv_bias
        self.in_proj = LinearSpec({f"{prefix}.in_proj": 3 * size}, size, bias=bias)
        self.conv = CausalConvSpec(f"{prefix}.conv", size, config.conv_kernel_size, bias=bias)
        self.o_proj = LinearSpec({f"{prefix}.out_proj": size}, size, bias=bias)

    def forward(self, ops: Operations, x: Tensor) -> Tensor:
        widths = [self.conv.num_channels] * 3
        input_gate, output_gate, x = ops.split(ops.linear(x, self.in_proj), widths)
        return ops.multiply(ops.causal_conv1d(ops.multiply(x, input_gate), self.conv), output_gate)


class Lfm2Attention(SelfAttention):
    """Attention with a norm on each query and key head, under LFM2's names."""

    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__(config, index)
        prefix = f"model.layers.{index}.self_attn"
        self.q_norm = config.build_norm(f"{prefix}.q_layernorm", config.head_size)
        self.k_norm = config.build_norm(f"{prefix}.k_layernorm", config.head_size)
        self.o_proj = replace(self.o_proj, parts={f"{prefix}.out_proj": config.hidden_size})


class Lfm2Layer(DecoderLayer):
    """The shared layer, under LFM2's names."""

    def __init__(
        self, config: DecoderConfig, index: int, self_attn: TokenMixer, mlp: FeedForward
    ) -> None:
        super().__init__(config, index, self_attn, mlp)
        self.input_norm = replace(self.input_norm, name=f"model.layers.{index}.operator_norm")
        self.mlp_norm = replace(self.mlp_norm, name=f"model.layers.{index}.ffn_norm")


class Lfm2Model(DecoderModel):
    """The dense model. Despite its name, `embedding_norm` is the last norm."""

    config_class: ClassVar[type[Lfm2Config]] = Lfm2Config
    layer_class = Lfm2Layer
    config: Lfm2Config

    def __init__(self, config: Lfm2Config) -> None:
        super().__init__(config)
        self.norm = config.build_norm("model.embedding_norm", config.hidden_size)

    def build_attention(self, index: int) -> TokenMixer:
        mixer = Lfm2Attention if self.config.has_attention(index) else ShortConv
        return mixer(self.config, index)

    def build_mlp(self, index: int) -> FeedForward:
        config, width = self.config, self.config.mlp_width
        return GatedMLP(config, index, module="feed_forward", names=_MLP_NAMES, inner_size=width)


class Lfm2MoeModel(Lfm2Model):
    """LFM2, with experts that a sigmoid router chooses."""

    config_class = Lfm2MoeConfig
    config: Lfm2MoeConfig

    def build_mlp(self, index: int) -> FeedForward:
        config, prefix = self.config, f"model.layers.{index}.feed_forward"
        if index < config.num_dense_layers:
            return super().build_mlp(index)
        count, size, width = config.num_experts, config.hidden_size, config.moe_intermediate_size
        bias = ParameterSpec(f"{prefix}.expert_bias", (count,))
        experts = MoESpec(
            *declare_experts(f"{prefix}.experts", count, size, width, names=_MLP_NAMES),
            top_k=config.num_experts_per_tok,
            renormalize=config.norm_topk_prob,
            renormalize_eps=1e-6,
            scoring="sigmoid",
            selection_bias=bias if config.use_expert_bias else None,
            routed_scale=config.routed_scaling_factor,
        )
        return SparseMoeBlock(declare_router(f"{prefix}.gate", count, size), experts)

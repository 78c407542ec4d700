"""OpenAI's gpt-oss: attention with sinks, alternating windows and experts with a clamped SwiGLU."""

from dataclasses import replace
from typing import Self

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt, model_validator

from berth.models.decoder import DecoderModel, FeedForward, SelfAttention, TokenMixer
from berth.models.decoder_config import DecoderConfig
from berth.models.layers import Activation, MoESpec, ParameterSpec
from berth.models.moe import SparseMoeBlock, declare_experts, declare_router
from berth.utils.validation import Json

_DEFAULT_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False}
_DEFAULT_YARN |= {"original_max_position_embeddings": 4096}
_SWIGLU_CONSTANTS = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # as in Activation.SWIGLU_OAI


class GptOssConfig(DecoderConfig):
    """gpt-oss's config. `intermediate_size` is the width of each expert."""

    default_rope_theta = 150_000

    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = True
    num_local_experts: int = Field(
        128, gt=0, le=4096, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: float = _SWIGLU_CONSTANTS["swiglu_alpha"]
    swiglu_limit: float = _SWIGLU_CONSTANTS["swiglu_limit"]

    @model_validator(mode="before")
    @classmethod
    def _default_to_yarn(cls, content: Json) -> Json:
        has_rope = content.get("rope_scaling") or content.get("rope_parameters")
        return content if has_rope else content | {"rope_scaling": _DEFAULT_YARN}

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok should be at most num_local_experts")
        return self

    def is_sliding_by_default(self, index: int) -> bool:
        return index % 2 == 0

    def unsupported_reason(self) -> str | None:
        for key, constant in _SWIGLU_CONSTANTS.items():
            if getattr(self, key) != constant:
                return f"its {key} is {getattr(self, key)}, not {constant}"
        return super().unsupported_reason()


class GptOssModel(DecoderModel):
    """A decoder with experts in every layer, and a bias on every projection but the LM head."""

    config_class = GptOssConfig
    config: GptOssConfig

    def build_attention(self, index: int) -> TokenMixer:
        config, bias = self.config, self.config.attention_bias
        attention = SelfAttention(config, index, qkv_bias=bias, o_bias=bias)
        name = f"model.layers.{index}.self_attn.sinks"
        sinks = ParameterSpec(name, (config.num_attention_heads,))
        attention.spec = replace(attention.spec, sinks=sinks)
        return attention

    def build_mlp(self, index: int) -> FeedForward:
        config, prefix = self.config, f"model.layers.{index}.mlp"
        num_experts, size = config.num_local_experts, config.hidden_size
        matrices = declare_experts(
            f"{prefix}.experts",
            num_experts,
            size,
            config.intermediate_size,
            activation=Activation.SWIGLU_OAI,
            bias=True,
            is_interleaved=True,
            is_stack_transposed=True,
        )
        # A softmax over the chosen logits equals the whole softmax, renormalized.
        experts = MoESpec(*matrices, config.num_experts_per_tok, renormalize=True)
        router = declare_router(f"{prefix}.router", num_experts, size, bias=True)
        return SparseMoeBlock(router, experts)

"""Qwen3's mixture-of-experts models."""

from typing import Self

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from berth.models.decoder import FeedForward
from berth.models.decoder_config import DecoderConfig
from berth.models.layers import MoESpec
from berth.models.moe import SparseMoeBlock, declare_experts, declare_router
from berth.models.qwen3 import Qwen3Model


class Qwen3MoeConfig(DecoderConfig):
    """Qwen3-MoE's config, which sizes the experts and says which layers have them."""

    num_experts: int = Field(
        128, ge=0, le=4096, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if 0 < self.num_experts < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok should be at most num_experts")
        return self

    def has_experts(self, index: int) -> bool:
        is_dense = index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step
        return self.num_experts > 0 and not is_dense


def build_moe_block(config: Qwen3MoeConfig, index: int) -> SparseMoeBlock:
    prefix, num_experts, size = f"model.layers.{index}.mlp", config.num_experts, config.hidden_size
    matrices = declare_experts(f"{prefix}.experts", num_experts, size, config.moe_intermediate_size)
    experts = MoESpec(*matrices, config.num_experts_per_tok, renormalize=config.norm_topk_prob)
    return SparseMoeBlock(declare_router(f"{prefix}.gate", num_experts, size), experts)


class Qwen3MoeModel(Qwen3Model):
    """Qwen3, with a mixture of experts in place of the MLP in some or all layers."""

    config_class = Qwen3MoeConfig
    config: Qwen3MoeConfig

    def build_mlp(self, index: int) -> FeedForward:
        if self.config.has_experts(index):
            return build_moe_block(self.config, index)
        return super().build_mlp(index)

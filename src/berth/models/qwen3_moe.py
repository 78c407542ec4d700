"""Qwen3's mixture-of-experts models."""

from typing import Self

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from berth.models.decoder import FeedForward
from berth.models.decoder_config import DecoderConfig
from berth.models.layers import Activation, LinearSpec, MoESpec
from berth.models.operations import Operations, Tensor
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


class SparseMoeBlock:
    """A router, and the experts that it chooses among."""

    def __init__(self, config: Qwen3MoeConfig, index: int) -> None:
        prefix, num_experts = f"model.layers.{index}.mlp", config.num_experts
        hidden_size, inner_size = config.hidden_size, config.moe_intermediate_size
        # Quantizing the router's weights would change which experts are chosen.
        self.router = LinearSpec({f"{prefix}.gate": num_experts}, hidden_size, min_bits=32)
        expert = f"{prefix}.experts.*"
        self.experts = MoESpec(
            LinearSpec(
                {f"{expert}.gate_proj": inner_size, f"{expert}.up_proj": inner_size},
                hidden_size,
                activation=Activation.SILU_AND_MUL,
                num_experts=num_experts,
            ),
            LinearSpec({f"{expert}.down_proj": hidden_size}, inner_size, num_experts=num_experts),
            top_k=config.num_experts_per_tok,
            renormalize=config.norm_topk_prob,
        )

    def forward(self, ops: Operations, x: Tensor, residual: Tensor | None) -> Tensor:
        return ops.fused_moe(x, ops.linear(x, self.router), self.experts, residual)


class Qwen3MoeModel(Qwen3Model):
    """Qwen3, with a mixture of experts in place of the MLP in some or all layers."""

    config_class = Qwen3MoeConfig
    config: Qwen3MoeConfig

    def build_mlp(self, index: int) -> FeedForward:
        if self.config.has_experts(index):
            return SparseMoeBlock(self.config, index)
        return super().build_mlp(index)

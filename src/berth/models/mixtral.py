"""Mixtral 8x7B and 8x22B."""

from typing import Self

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt, model_validator

from berth.models.decoder import DecoderModel
from berth.models.decoder_config import DecoderConfig
from berth.models.layers import MoESpec
from berth.models.moe import SparseMoeBlock, declare_experts, declare_router


class MixtralConfig(DecoderConfig):
    """Mixtral's config, in which `intermediate_size` is the width of one expert."""

    default_rope_theta = 1e6

    rms_norm_eps: PositiveFloat = 1e-5
    num_local_experts: int = Field(
        8, gt=0, le=4096, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = 2

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok should be at most num_local_experts")
        return self


class MixtralModel(DecoderModel):
    """Mistral, with a mixture of experts in place of every MLP."""

    config_class = MixtralConfig
    config: MixtralConfig
    # The specs have transformers 5's names, and published checkpoints have the older ones.
    renames = (
        (".mlp.", ".block_sparse_moe."),
        (".gate_proj.", ".w1."),
        (".down_proj.", ".w2."),
        (".up_proj.", ".w3."),
    )

    def build_mlp(self, index: int) -> SparseMoeBlock:
        config, prefix = self.config, f"model.layers.{index}.mlp"
        count, size = config.num_local_experts, config.hidden_size
        matrices = declare_experts(f"{prefix}.experts", count, size, config.intermediate_size)
        experts = MoESpec(*matrices, config.num_experts_per_tok, renormalize=True)
        return SparseMoeBlock(declare_router(f"{prefix}.gate", count, size), experts)

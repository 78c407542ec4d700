"""Phi-3, Phi-3.5 and Phi-4."""

from pydantic import PositiveFloat, field_validator

from berth.models.decoder import DecoderModel, GatedMLP, SelfAttention
from berth.models.decoder_config import DecoderConfig
from berth.models.rope import RopeConfig


class Phi3Config(DecoderConfig):
    """Phi-3's config, whose RoPE may cover part of each head and may use LongRoPE."""

    supports_partial_rotary = True
    default_trained_len = 4096

    rms_norm_eps: PositiveFloat = 1e-5

    @field_validator("rope_parameters")
    @classmethod
    def _recognize_longrope(cls, rope: RopeConfig) -> RopeConfig:
        """Early checkpoints call LongRoPE `su` or `yarn`."""
        return rope.model_copy(update={"rope_type": "longrope"}) if rope.long_factor else rope


class Phi3Model(DecoderModel):
    """The shared decoder, with its projections already stacked in the checkpoint."""

    config_class = Phi3Config

    def build_attention(self, index: int) -> SelfAttention:
        return SelfAttention(self.config, index, fused_qkv=True)

    def build_mlp(self, index: int) -> GatedMLP:
        return GatedMLP(self.config, index, names=("gate_up_proj", "down_proj"))

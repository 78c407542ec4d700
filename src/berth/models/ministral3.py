"""Ministral 3 and Devstral 2. The vision tower of a `mistral3` checkpoint is not loaded."""

from dataclasses import replace
from typing import ClassVar

from pydantic import PositiveFloat

from berth.models.decoder import DecoderModel, SelfAttention
from berth.models.decoder_config import DecoderConfig
from berth.models.operations import Operations, Tensor
from berth.utils.validation import Json


class Ministral3Config(DecoderConfig):
    """Ministral 3's config."""

    default_rope: ClassVar[Json] = {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    }

    rms_norm_eps: PositiveFloat = 1e-5


class Ministral3Attention(SelfAttention):
    """Attention whose queries grow with each multiple of the length that the model began with."""

    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__(config, index)
        assert self.rope
        rope = config.rope_parameters
        length = rope.original_max_position_embeddings or config.max_position_embeddings
        self.key_rope = self.rope
        self.query_rope = replace(self.rope, position_scale=(rope.llama_4_scaling_beta, length))

    def forward(self, ops: Operations, x: Tensor) -> Tensor:
        query, key, value = ops.split(ops.linear(x, self.qkv_proj), self.qkv_sizes)
        query, key = ops.apply_rope(query, self.query_rope), ops.apply_rope(key, self.key_rope)
        return ops.attention(self.spec, query, key, value)


class Ministral3Model(DecoderModel):
    """The shared decoder, with queries that are scaled by their position."""

    config_class = Ministral3Config

    def build_attention(self, index: int) -> Ministral3Attention:
        return Ministral3Attention(self.config, index)

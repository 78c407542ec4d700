"""Qwen3: Llama with each head's queries and keys normalised."""

from berth.checkpoints.config import ModelConfig
from berth.models.llama import Decoder, Variant
from berth.models.operations import Model, Operations


def build(config: ModelConfig, ops: Operations) -> Model:
    bias = config.attention_bias
    return Decoder(config, ops, Variant(qkv_bias=bias, output_bias=bias, head_norms=True))

"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from berth.checkpoints.config import ModelConfig
from berth.models.llama import Decoder, Variant
from berth.models.operations import Model, Operations


def build(config: ModelConfig, ops: Operations) -> Model:
    return Decoder(config, ops, Variant(qkv_bias=True))

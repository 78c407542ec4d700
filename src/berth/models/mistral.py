"""Mistral: Llama with no biases, and a sliding window where the config has one."""

from berth.checkpoints.config import ModelConfig
from berth.models.llama import Decoder, Variant
from berth.models.operations import Model, Operations


def build(config: ModelConfig, ops: Operations) -> Model:
    return Decoder(config, ops, Variant())

"""Phi-3, Phi-3.5 and Phi-4: Llama with its projections stored in stacks."""

from berth.checkpoints.config import ModelConfig
from berth.models.llama import Decoder, Variant
from berth.models.operations import Model, Operations


def build(config: ModelConfig, ops: Operations) -> Model:
    return Decoder(config, ops, Variant(stacked=True))

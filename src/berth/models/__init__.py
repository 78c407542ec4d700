"""Model families. Each decoder has a module named after its `model_type`, with a `build`."""

from importlib import import_module

from berth.checkpoints.config import ModelConfig
from berth.models.operations import Model, Operations


def build_model(config: ModelConfig, ops: Operations, context: int) -> Model:
    config = config.model_copy(update={"served_context": context})
    model: Model = import_module(f"{__name__}.{config.model_type}").build(config, ops)
    return model

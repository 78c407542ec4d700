"""Mistral 7B, and the dense models that share its architecture."""

from berth.models.decoder import DecoderModel


class MistralModel(DecoderModel):
    """The shared decoder as it is: no biases, and a sliding window if the config has one."""

"""SmolLM3: Llama's architecture, except that some layers have no position embedding (NoPE)."""

from typing import Self

from pydantic import PositiveInt, model_validator

from berth.models.llama import LlamaConfig, LlamaModel
from berth.models.rope import RopeConfig


class SmolLM3Config(LlamaConfig):
    """SmolLM3's config, with the defaults that differ from Llama's.

    Attributes:
        no_rope_layers: Despite its name, 1 for each layer that uses RoPE, and 0 for the others.
        no_rope_layer_interval: Without that list, one layer in this many has no RoPE.
    """

    default_rope_theta = 2e6

    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    no_rope_layers: list[bool] | None = None
    no_rope_layer_interval: PositiveInt = 4

    @model_validator(mode="after")
    def _check_no_rope_layers(self) -> Self:
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers should have an entry for each layer")
        return self

    def uses_rope(self, index: int) -> bool:
        if self.no_rope_layers:
            return self.no_rope_layers[index]
        return (index + 1) % self.no_rope_layer_interval != 0

    def layer_rope(self, index: int) -> RopeConfig | None:
        return self.rope_parameters if self.uses_rope(index) else None

    def layer_sliding_window(self, index: int) -> int | None:
        """A layer that `layer_types` lists as sliding is so, even without `use_sliding_window`."""
        if self.layer_types and self.layer_types[index] == "sliding_attention":
            return max(self.sliding_window or 0, 0) or None
        return super().layer_sliding_window(index)

    def is_sliding_by_default(self, index: int) -> bool:
        """Only the NoPE layers use the sliding window, if the config turns it on."""
        return not self.uses_rope(index)


class SmolLM3Model(LlamaModel):
    """Llama's layers, which take their RoPE settings and windows from SmolLM3's config."""

    config_class = SmolLM3Config

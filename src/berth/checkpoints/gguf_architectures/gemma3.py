"""The `gemma3` GGUF architecture."""

from dataclasses import replace
from typing import ClassVar

from berth.checkpoints.gguf_architectures.decoder import Decoder
from berth.utils.validation import Json


class Gemma3(Decoder):
    """Gemma 3's language model. The converter adds 1 to the weights of every norm."""

    model_type = "gemma3_text"
    norms: ClassVar = {
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    has_qk_norm = True
    _LAYERS_OF_27B = 62  # That size alone does not scale its queries by the head size.

    def read_config(self) -> Json:
        contents, is_27b = self.contents, self.num_layers == self._LAYERS_OF_27B
        query_scalar = self.hidden_size // self.num_heads if is_27b else self.head_size
        config = super().read_config() | {
            "query_pre_attn_scalar": query_scalar,
            "sliding_window": contents.take_int("attention.sliding_window", 0) or None,
            "rope_local_base_freq": contents.take_float("rope.freq_base_swa", 10_000),
        }
        pattern = contents.take("attention.sliding_window_pattern", 6)
        if not isinstance(pattern, list):
            return config | {"sliding_window_pattern": pattern}
        kinds = ["sliding_attention" if is_sliding else "full_attention" for is_sliding in pattern]
        return config | {"layer_types": kinds}

    def map_tensors(self) -> None:
        super().map_tensors()
        for name, source in self.tensors.items():
            if name.endswith("norm.weight"):
                self.tensors[name] = replace(source, added=1)

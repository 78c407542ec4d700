"""gpt-oss, whose experts the converter splits into gate and up projections."""

from typing import ClassVar

from berth.checkpoints.gguf_architectures.decoder import Decoder
from berth.checkpoints.gguf_translation import GgufContents
from berth.utils.validation import Json


class GptOss(Decoder):
    """gpt-oss. Every other layer has the sliding window, starting with the first."""

    model_type = "gpt_oss"
    norms: ClassVar = {
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "post_attention_norm",
    }

    def __init__(self, contents: GgufContents) -> None:
        super().__init__(contents)
        self.num_experts = contents.take_int("expert_count")

    def read_mlp_width(self) -> int:
        return self.contents.take_int("expert_feed_forward_length", super().read_mlp_width())

    def read_config(self) -> Json:
        self.contents.expect("attention.sliding_window_pattern", 2)
        return super().read_config() | {
            "sliding_window": self.contents.take_int("attention.sliding_window"),
            "num_local_experts": self.num_experts,
            "num_experts_per_tok": self.contents.take_int("expert_used_count"),
        }

    def read_rope(self) -> Json:
        """Most files are older than the key that says that YaRN's range is not rounded."""
        rope = super().read_rope()
        self.contents.expect("rope.freq_base_swa", rope["rope_theta"])
        return rope | {"truncate": self.contents.take("rope.scaling.yarn_truncate", False)}

    def map_attention(self, attention: str, block: str) -> None:
        super().map_attention(attention, block)
        sinks = self.contents.take_tensor(f"{block}.attn_sinks.weight", self.num_heads)
        self.tensors[f"{attention}.sinks"] = sinks

    def map_mlp(self, mlp: str, block: str) -> None:
        count, width = self.num_experts, self.mlp_width
        router = f"{block}.ffn_gate_inp"
        self.map_module(f"{mlp}.router", router, count, self.hidden_size, bias=True)
        self.map_projections(f"{mlp}.experts.*", f"{block}.ffn_{{}}_exps", count, width, bias=True)

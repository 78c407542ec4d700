"""The `qwen2`, `qwen3` and `qwen3moe` GGUF architectures."""

from berth.checkpoints.gguf_architectures.decoder import Decoder
from berth.checkpoints.gguf_translation import GgufContents
from berth.utils.validation import Json


class Qwen2(Decoder):
    """Qwen2 and Qwen2.5."""

    model_type = "qwen2"

    def __init__(self, contents: GgufContents) -> None:
        super().__init__(contents)
        self.has_qkv_bias, self.has_output_bias = True, False


class Qwen3(Decoder):
    """Qwen3's dense models."""

    model_type = "qwen3"
    has_qk_norm = True


class Qwen3Moe(Qwen3):
    """Qwen3's mixtures of experts. llama.cpp always renormalizes the chosen experts' weights."""

    model_type = "qwen3_moe"
    shared_width = 0  # It has no shared expert.

    def __init__(self, contents: GgufContents) -> None:
        super().__init__(contents)
        self.num_experts = contents.take_int("expert_count")
        self.top_k = contents.take_int("expert_used_count")
        default_width = self.mlp_width // self.top_k
        self.expert_width = contents.take_int("expert_feed_forward_length", default_width)

    def has_experts(self, block: str) -> bool:
        return self.contents.has_tensor(f"{block}.ffn_gate_inp.weight")

    def read_config(self) -> Json:
        self.contents.expect("expert_shared_feed_forward_length", self.shared_width)
        layers = range(self.num_layers)
        return super().read_config() | {
            "num_experts": self.num_experts,
            "num_experts_per_tok": self.top_k,
            "moe_intermediate_size": self.expert_width,
            "norm_topk_prob": True,
            "mlp_only_layers": [index for index in layers if not self.has_experts(f"blk.{index}")],
        }

    def map_mlp(self, mlp: str, block: str) -> None:
        if not self.has_experts(block):
            super().map_mlp(mlp, block)
            return
        self.map_module(f"{mlp}.gate", f"{block}.ffn_gate_inp", self.num_experts, self.hidden_size)
        self.map_experts(f"{mlp}.experts", block, self.num_experts, self.expert_width)

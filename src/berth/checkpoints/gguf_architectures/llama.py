"""The `llama` and `smollm3` GGUF architectures."""

from berth.checkpoints.gguf_architectures.decoder import Decoder
from berth.checkpoints.gguf_translation import GgufContents
from berth.utils.validation import Json


class Llama(Decoder):
    """Llama and Mistral. The converter does not record Mistral's sliding window."""

    model_type = "llama"
    interleaves_qk = True

    def __init__(self, contents: GgufContents) -> None:
        super().__init__(contents)
        self.has_mlp_bias = contents.has_tensor("blk.0.ffn_down.bias")


class Mixtral(Decoder):
    """Mixtral, which has the `llama` architecture with experts."""

    model_type = "mixtral"
    interleaves_qk = True

    def __init__(self, contents: GgufContents) -> None:
        super().__init__(contents)
        self.num_experts = contents.take_int("expert_count")
        self.has_qkv_bias = self.has_output_bias = False

    def read_config(self) -> Json:
        return super().read_config() | {
            "num_local_experts": self.num_experts,
            "num_experts_per_tok": self.contents.take_int("expert_used_count"),
        }

    def map_mlp(self, mlp: str, block: str) -> None:
        """Map the experts. The oldest files have separate tensors for each."""
        self.map_module(f"{mlp}.gate", f"{block}.ffn_gate_inp", self.num_experts, self.hidden_size)
        if not self.contents.has_tensor(f"{block}.ffn_down.0.weight"):
            self.map_experts(f"{mlp}.experts", block, self.num_experts, self.mlp_width)
            return
        for index in range(self.num_experts):
            pattern = f"{block}.ffn_{{}}.{index}"
            self.map_projections(f"{mlp}.experts.{index}", pattern, self.mlp_width)


def define_llama(contents: GgufContents) -> Decoder:
    """Choose between the two families that have the `llama` architecture."""
    return Mixtral(contents) if contents.take_int("expert_count", 0) else Llama(contents)


class SmolLM3(Llama):
    """SmolLM3. Only newer files list the layers that have RoPE, and the default suits the rest."""

    model_type = "smollm3"

    def read_config(self) -> Json:
        pattern = self.contents.take("attention.rope_pattern")
        return super().read_config() | {"no_rope_layers": pattern, "no_rope_layer_interval": 4}

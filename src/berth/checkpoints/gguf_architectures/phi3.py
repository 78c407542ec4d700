"""The `phi3` GGUF architecture."""

from berth.checkpoints.gguf_architectures.decoder import Decoder
from berth.utils.validation import Json


class Phi3(Decoder):
    """Phi-3 and Phi-4, whose projections are stacked in transformers too.

    The file's sliding window is applied, as the model was trained. llama.cpp leaves it out.
    """

    model_type = "phi3"

    def read_config(self) -> Json:
        window = self.contents.take_int("attention.sliding_window", 0)
        is_sliding = 0 < window < self.context
        return super().read_config() | {"sliding_window": window if is_sliding else None}

    def map_attention(self, attention: str, block: str) -> None:
        hidden_size, q_size = self.hidden_size, self.num_heads * self.head_size
        qkv_size = q_size + 2 * self.num_kv_heads * self.head_size
        self.map_module(f"{attention}.qkv_proj", f"{block}.attn_qkv", qkv_size, hidden_size)
        self.map_module(f"{attention}.o_proj", f"{block}.attn_output", hidden_size, q_size)

    def map_mlp(self, mlp: str, block: str) -> None:
        hidden_size, width = self.hidden_size, self.mlp_width
        self.map_module(f"{mlp}.gate_up_proj", f"{block}.ffn_up", 2 * width, hidden_size)
        self.map_module(f"{mlp}.down_proj", f"{block}.ffn_down", hidden_size, width)

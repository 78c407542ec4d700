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
        contents.expect("expert_count", 0)  # Mixtral has this architecture too.
        self.has_mlp_bias = contents.has_tensor("blk.0.ffn_down.bias")


class SmolLM3(Llama):
    """SmolLM3. Only newer files list the layers that have RoPE, and the default suits the rest."""

    model_type = "smollm3"

    def read_config(self) -> Json:
        pattern = self.contents.take("attention.rope_pattern")
        return super().read_config() | {"no_rope_layers": pattern, "no_rope_layer_interval": 4}

"""The `mistral3` GGUF architecture."""

from berth.checkpoints.gguf_architectures.decoder import Decoder
from berth.checkpoints.gguf_translation import GgufContents
from berth.utils.validation import Json


class Mistral3(Decoder):
    """Ministral 3 and Devstral 2, and Mistral Small 3, which is the same with no query scaling."""

    model_type = "ministral3"
    interleaves_qk = True

    def __init__(self, contents: GgufContents) -> None:
        super().__init__(contents)
        self.has_qkv_bias = self.has_output_bias = False

    def read_rope(self) -> Json:
        """The file records YaRN's `mscale_all_dim` alone. llama.cpp takes `mscale` to be 1."""
        return super().read_rope() | {
            "mscale": 1,
            "mscale_all_dim": self.contents.take_float("rope.scaling.yarn_log_multiplier", 0),
            "llama_4_scaling_beta": self.contents.take_float("attention.temperature_scale", 0),
        }

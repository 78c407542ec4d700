"""What the architectures with Mamba-2 layers share."""

import math
from dataclasses import replace

from berth.checkpoints.gguf_architectures.decoder import Decoder
from berth.checkpoints.gguf_translation import GgufContents, UnsupportedGguf


class Mamba2Hybrid(Decoder):
    """A decoder in which only the layers with KV heads have attention.

    The converter reorders query and key heads even for the models that do not use RoPE.
    """

    interleaves_qk = True

    def __init__(self, contents: GgufContents) -> None:
        super().__init__(contents)
        # A file without Mamba layers may have these keys too.
        self.kernel_size = contents.take_int("ssm.conv_kernel", 1)
        self.state_size = contents.take_int("ssm.state_size", 1)
        self.num_groups = contents.take_int("ssm.group_count", 1)
        self.num_mamba_heads = contents.take_int("ssm.time_step_rank", 1)
        self.inner_size = contents.take_int("ssm.inner_size", self.hidden_size)
        if self.inner_size % self.num_mamba_heads:
            contents.refuse("ssm.time_step_rank")
        self.has_conv_bias = self.has_in_any_layer("ssm_conv1d.bias")

    def read_num_kv_heads(self) -> int:
        key = "attention.head_count_kv"
        count, self.has_attention = self.contents.take_per_layer(key, self.num_layers)
        return count or self.num_heads

    def has_in_any_layer(self, name: str) -> bool:
        return any(self.contents.has_tensor(f"blk.{i}.{name}") for i in range(self.num_layers))

    def map_mamba(self, module: str, block: str) -> None:
        size, inner_size = self.hidden_size, self.inner_size
        heads, channels = self.num_mamba_heads, inner_size + 2 * self.num_groups * self.state_size
        self.map_module(f"{module}.in_proj", f"{block}.ssm_in", inner_size + channels + heads, size)
        conv_shape, has_bias = (channels, self.kernel_size), self.has_conv_bias
        self.map_module(f"{module}.conv1d", f"{block}.ssm_conv1d", *conv_shape, bias=has_bias)
        self.map_module(f"{module}.out_proj", f"{block}.ssm_out", size, inner_size)
        for part, name, length in (  # The converter gives most of these vectors two axes.
            ("dt_bias", "ssm_dt.bias", heads),
            ("A_log", "ssm_a", heads),
            ("D", "ssm_d", heads),
            ("norm.weight", "ssm_norm.weight", inner_size),
        ):
            source = self.contents.take_tensor(f"{block}.{name}")
            if math.prod(source.shape) != length:
                raise UnsupportedGguf(f"its tensor {source.name} does not have {length} values")
            vector = source.select(0, (length,))
            self.tensors[f"{module}.{part}"] = replace(vector, is_negated_exp=part == "A_log")

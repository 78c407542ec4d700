"""The `qwen35`, `qwen35moe` and `qwen3next` GGUF architectures."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from berth.checkpoints.gguf_architectures.qwen import Qwen3, Qwen3Moe
from berth.checkpoints.gguf_translation import GgufContents
from berth.utils.validation import Json


class Qwen35(Qwen3):
    """Qwen3.5 and Qwen3.6. The converter adds 1 to every norm's weights but Gated DeltaNet's.

    Attributes:
        tiles_value_heads: The converter reorders Gated DeltaNet's value heads in all its tensors.
    """

    model_type = "qwen3_5_text"
    norms: ClassVar = {
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "post_attention_norm",
    }
    has_mtp_blocks = True
    tiles_value_heads = True

    def __init__(self, contents: GgufContents) -> None:
        super().__init__(contents)
        self.num_blocks = contents.take_int("block_count")
        self.num_key_heads = contents.take_int("ssm.group_count")
        self.num_value_heads = contents.take_int("ssm.time_step_rank")
        self.key_head_size = contents.take_int("ssm.state_size")
        self.value_size = contents.take_int("ssm.inner_size")
        self.value_head_size, remainder = divmod(self.value_size, self.num_value_heads)
        if remainder:
            contents.refuse("ssm.inner_size")
        self.qkv_size = 2 * self.num_key_heads * self.key_head_size + self.value_size
        self.kernel_size = contents.take_int("ssm.conv_kernel")
        self.is_recurrent = self.read_recurrent_layers()

    def read_recurrent_layers(self) -> dict[str, bool]:
        """Say of each block, by its name, whether it has Gated DeltaNet in place of attention."""
        interval = self.contents.take_int("full_attention_interval", 4)
        default = [(index + 1) % interval > 0 for index in range(self.num_blocks)]
        flags = self.contents.take("attention.recurrent_layers", default)
        if not isinstance(flags, list) or len(flags) != self.num_blocks:
            self.contents.refuse("attention.recurrent_layers")
        return {f"blk.{index}": bool(flags[index]) for index in range(self.num_layers)}

    def read_config(self) -> Json:
        self.check_rope_sections()
        flags = self.is_recurrent.values()
        return super().read_config() | {
            "layer_types": ["linear_attention" if flag else "full_attention" for flag in flags],
            "linear_conv_kernel_dim": self.kernel_size,
            "linear_key_head_dim": self.key_head_size,
            "linear_value_head_dim": self.value_head_size,
            "linear_num_key_heads": self.num_key_heads,
            "linear_num_value_heads": self.num_value_heads,
            "tiled_value_heads": self.tiles_value_heads,
            "partial_rotary_factor": 1,  # This holds unless `rope_parameters` has the key.
        }

    def check_rope_sections(self) -> None:
        """Refuse multimodal RoPE that leaves a pair to no axis, since llama.cpp does not rotate it.

        The pairs take the three axes in turn, and start again after the sum of the sections.
        """
        if (sections := self.contents.take("rope.dimension_sections")) is None:
            return
        is_valid = isinstance(sections, list) and [type(size) for size in sections] == [int] * 4
        pairs = range(min(self.rotary_size // 2, sum(sections)) if is_valid else 0)
        if not pairs or any(pair // 3 >= sections[pair % 3] for pair in pairs):
            self.contents.refuse("rope.dimension_sections")

    def map_tensors(self) -> None:
        super().map_tensors()
        for name, source in self.tensors.items():
            if name.endswith("norm.weight") and ".linear_attn." not in name:
                self.tensors[name] = replace(source, added=1)

    def map_qkv(self, block: str, modules: Mapping[str, int], width: int, *, bias: bool) -> None:
        """Map the projections. The query's has a gate too, as in transformers."""
        query = next(iter(modules))
        super().map_qkv(block, {**modules, query: 2 * modules[query]}, width, bias=bias)

    def map_attention(self, attention: str, block: str) -> None:
        if self.is_recurrent.get(block):  # A draft head's block is not listed, and has attention.
            self.map_delta_net(attention.replace("self_attn", "linear_attn"), block)
        else:
            super().map_attention(attention, block)

    def map_delta_net(self, mixer: str, block: str) -> None:
        take, num_heads = self.contents.take_tensor, self.num_value_heads
        self.map_in_proj(f"{mixer}.in_proj", block)
        self.map_module(f"{mixer}.conv1d", f"{block}.ssm_conv1d", self.qkv_size, self.kernel_size)
        decay_rates = take(f"{block}.ssm_a", num_heads)
        self.tensors[f"{mixer}.A_log"] = replace(decay_rates, is_negated_exp=True)
        self.tensors[f"{mixer}.dt_bias"] = take(f"{block}.ssm_dt.bias", num_heads)
        self.map_module(f"{mixer}.norm", f"{block}.ssm_norm", self.value_head_size)
        self.map_module(f"{mixer}.out_proj", f"{block}.ssm_out", self.hidden_size, self.value_size)

    def map_in_proj(self, in_proj: str, block: str) -> None:
        """Map the four input projections. Newer files stack them in two pairs."""
        heads, width = self.num_value_heads, self.hidden_size
        qkv_gate = ("qkv", "attn_qkv", self.qkv_size), ("z", "attn_gate", self.value_size)
        beta_alpha = ("b", "ssm_beta", heads), ("a", "ssm_alpha", heads)
        for stack, parts in (("attn_qkv_gate", qkv_gate), ("ssm_beta_alpha", beta_alpha)):
            if self.contents.has_tensor(f"{block}.{stack}.weight"):
                modules = {f"{in_proj}_{part}": rows for part, _, rows in parts}
                self.map_stack(f"{block}.{stack}", modules, width)
            else:
                for part, name, rows in parts:
                    self.map_module(f"{in_proj}_{part}", f"{block}.{name}", rows, width)


class Qwen35Moe(Qwen35, Qwen3Moe):
    """Qwen3.5's mixtures of experts, which add a shared expert to Qwen3's."""

    model_type = "qwen3_5_moe_text"

    def __init__(self, contents: GgufContents) -> None:
        super().__init__(contents)
        self.shared_width = contents.take_int("expert_shared_feed_forward_length", self.mlp_width)

    def read_mlp_width(self) -> int:
        """Return the width of a dense MLP. A model without one need not state it."""
        width = self.contents.take_int("feed_forward_length", 0)
        return width or self.contents.take_int("expert_feed_forward_length")

    def read_config(self) -> Json:
        return super().read_config() | {"shared_expert_intermediate_size": self.shared_width}

    def map_mlp(self, mlp: str, block: str) -> None:
        super().map_mlp(mlp, block)
        if not self.has_experts(block):
            return
        self.map_projections(f"{mlp}.shared_expert", f"{block}.ffn_{{}}_shexp", self.shared_width)
        # The converter writes a matrix of one row, and llama-quantize makes that a vector.
        name = f"{block}.ffn_gate_inp_shexp"
        num_axes = len(self.contents.take_tensor(f"{name}.weight").shape)
        self.map_module(f"{mlp}.shared_expert_gate", name, *(1, self.hidden_size)[-num_axes:])


class Qwen3Next(Qwen35Moe):
    """Qwen3-Next. Its value heads keep their order."""

    model_type = "qwen3_next"
    tiles_value_heads = False

    def map_in_proj(self, in_proj: str, block: str) -> None:
        """Map the input projections. Older files keep `in_proj_qkvz` as transformers has it."""
        width = self.hidden_size
        if self.contents.has_tensor(f"{block}.ssm_in.weight"):
            rows = self.qkv_size + self.value_size
            self.map_module(f"{in_proj}_qkvz", f"{block}.ssm_in", rows, width)
        else:
            key_size = self.num_key_heads * self.key_head_size
            sizes = {"q": key_size, "k": key_size, "v": self.value_size}
            modules = {f"{in_proj}_{letter}": size for letter, size in sizes.items()}
            self.map_stack(f"{block}.attn_qkv", modules, width)
            self.map_module(f"{in_proj}_z", f"{block}.attn_gate", self.value_size, width)
        self.map_module(f"{in_proj}_ba", f"{block}.ssm_ba", 2 * self.num_value_heads, width)

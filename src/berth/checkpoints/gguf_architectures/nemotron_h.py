"""Nemotron-H and its successors, dense or with experts."""

from berth.checkpoints.gguf_architectures.mamba2 import Mamba2Hybrid
from berth.checkpoints.gguf_translation import GgufContents
from berth.utils.validation import Json


class NemotronH(Mamba2Hybrid):
    """A layer has an MLP or experts if it has a width, or else attention, or else Mamba-2."""

    model_type = "nemotron_h"
    has_mtp_blocks = True

    def __init__(self, contents: GgufContents) -> None:
        super().__init__(contents)
        self.has_qkv_bias = self.has_output_bias = False
        self.has_mlp_bias = self.has_in_any_layer("ffn_down.bias")
        self.num_experts = contents.take_int("expert_count", 0)
        self.expert_width = contents.take_int("expert_feed_forward_length", self.mlp_width)
        self.shared_width = contents.take_int("expert_shared_feed_forward_length", self.mlp_width)
        self.latent_size = contents.take_int("moe_latent_size", 0)
        feed_forward = "E" if self.num_experts else "-"
        self.pattern = "".join(
            feed_forward if has_mlp else "*" if has_attention else "M"
            for has_mlp, has_attention in zip(self.has_mlp, self.has_attention, strict=True)
        )

    def read_mlp_width(self) -> int:
        width, self.has_mlp = self.contents.take_per_layer("feed_forward_length", self.num_layers)
        return width or self.hidden_size

    def read_config(self) -> Json:
        contents = self.contents
        contents.take("rope.freq_base")  # The converter copies it, and no layer uses RoPE.
        eps = contents.take("attention.layer_norm_epsilon")
        return {
            "model_type": self.model_type,
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "num_hidden_layers": self.num_layers,
            "hybrid_override_pattern": self.pattern,
            "max_position_embeddings": self.context,
            "tie_word_embeddings": self.is_tied,
            "layer_norm_epsilon": contents.take_float("attention.layer_norm_rms_epsilon", eps),
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "head_dim": self.head_size,
            "intermediate_size": self.mlp_width,
            "mlp_bias": self.has_mlp_bias,
            "mamba_num_heads": self.num_mamba_heads,
            "mamba_head_dim": self.inner_size // self.num_mamba_heads,
            "n_groups": self.num_groups,
            "ssm_state_size": self.state_size,
            "conv_kernel": self.kernel_size,
            "use_conv_bias": self.has_conv_bias,
            "n_routed_experts": self.num_experts,
            "num_experts_per_tok": contents.take_int("expert_used_count", 0),
            "moe_intermediate_size": self.expert_width,
            "moe_latent_size": self.latent_size or None,
            "n_shared_experts": contents.take_int("expert_shared_count", 1),
            "moe_shared_expert_intermediate_size": self.shared_width,
            "norm_topk_prob": contents.take("expert_weights_norm", False),
            "routed_scaling_factor": contents.take_float("expert_weights_scale", 0) or 1,
            "n_group": contents.take_int("expert_group_count", 0) or 1,
            "topk_group": contents.take_int("expert_group_used_count", 0) or 1,
        }

    def map_tensors(self) -> None:
        size = self.hidden_size
        self.map_module("model.embeddings", "token_embd", self.vocab_size, size)
        map_block = {
            "M": self.map_mamba,
            "*": self.map_attention,
            "-": self.map_mlp,
            "E": self.map_moe,
        }
        for index, letter in enumerate(self.pattern):
            self.map_module(f"model.layers.{index}.norm", f"blk.{index}.attn_norm", size)
            map_block[letter](f"model.layers.{index}.mixer", f"blk.{index}")
        self.map_module("model.norm_f", "output_norm", size)
        if not self.is_tied:
            self.map_module("lm_head", "output", self.vocab_size, size)
        self.map_draft_head()

    def map_draft_layer(self, layer: str, block: str) -> None:
        """Map the head's layer of attention and its layer of experts, which share one block."""
        size = self.hidden_size
        self.map_module(f"{layer}.input_layernorm", f"{block}.attn_norm", size)
        self.map_attention(f"{layer}.mixer", block)
        self.map_module(f"{layer}.post_attention_layernorm", f"{block}.post_attention_norm", size)
        self.map_moe(f"model.layers.{self.num_layers + 1}.mixer", block)

    def map_mlp(self, mlp: str, block: str) -> None:
        up, has_bias = (self.mlp_width, self.hidden_size), self.has_mlp_bias
        self.map_module(f"{mlp}.up_proj", f"{block}.ffn_up", *up, bias=has_bias)
        self.map_module(f"{mlp}.down_proj", f"{block}.ffn_down", *up[::-1], bias=has_bias)

    def map_moe(self, moe: str, block: str) -> None:
        count, size, latent_size = self.num_experts, self.hidden_size, self.latent_size
        up, shared_up = (self.expert_width, latent_size or size), (self.shared_width, size)
        modules = [
            ("gate", "gate_inp", (count, size)),
            ("experts.*.up_proj", "up_exps", (count, *up)),
            ("experts.*.down_proj", "down_exps", (count, *up[::-1])),
            ("shared_experts.up_proj", "up_shexp", shared_up),
            ("shared_experts.down_proj", "down_shexp", shared_up[::-1]),
        ]
        if latent_size:
            modules.append(("fc1_latent_proj", "latent_down", (latent_size, size)))
            modules.append(("fc2_latent_proj", "latent_up", (size, latent_size)))
        for module, name, shape in modules:
            self.map_module(f"{moe}.{module}", f"{block}.ffn_{name}", *shape)
        bias = self.contents.take_tensor(f"{block}.exp_probs_b.bias", count)
        self.tensors[f"{moe}.gate.e_score_correction_bias"] = bias

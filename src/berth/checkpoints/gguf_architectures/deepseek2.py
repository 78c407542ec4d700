"""DeepSeek-V3, Kimi K2 and GLM-4.7-Flash, which share DeepSeek-V2's architecture name."""

from berth.checkpoints.gguf_architectures.decoder import SIGMOID_GATING, Decoder
from berth.checkpoints.gguf_translation import GgufContents
from berth.utils.validation import Json


class Deepseek2(Decoder):
    """Latent attention, with sigmoid routing. DeepSeek-V2's softmax routing is left to llama.cpp.

    Since April 2025 the converter splits `kv_b_proj` into each head's key and value matrices. Its
    `key_length` and `value_length` then describe the latent, and keys that end in `_mla` the heads.
    """

    model_type = "deepseek_v3"
    has_mtp_blocks = True

    def __init__(self, contents: GgufContents) -> None:
        self.latent_size = contents.take_int("attention.kv_lora_rank")
        self.is_split = bool(contents.take_int("attention.key_length_mla", 0))
        suffix = "_mla" if self.is_split else ""
        self.key_size = contents.take_int(f"attention.key_length{suffix}")
        self.value_size = contents.take_int(f"attention.value_length{suffix}")
        super().__init__(contents)
        if self.key_size <= self.rotary_size:
            contents.refuse("rope.dimension_count")
        self.nope_size = self.key_size - self.rotary_size
        self.q_rank = contents.take_int("attention.q_lora_rank", 0)
        self.num_experts = contents.take_int("expert_count")
        self.num_shared_experts = contents.take_int("expert_shared_count", 0)
        self.expert_width = contents.take_int("expert_feed_forward_length")

    def read_value_size(self) -> int:
        return self.latent_size if self.is_split else self.value_size

    def has_experts(self, block: str) -> bool:
        return self.contents.has_tensor(f"{block}.ffn_gate_inp.weight")

    def read_config(self) -> Json:
        contents = self.contents
        blocks = [f"blk.{index}" for index in range(self.num_layers)]
        # The tensors say which layers are dense. This is 0 for a GLM that transformers has saved.
        contents.take("leading_dense_block_count")
        # GLM's files name no gating function. Only models with a sigmoid have a selection bias.
        has_bias = any(contents.has_tensor(f"{block}.exp_probs_b.bias") for block in blocks)
        gating = contents.take("expert_gating_func", SIGMOID_GATING if has_bias else None)
        if gating != SIGMOID_GATING:
            contents.refuse("expert_gating_func")
        num_groups = contents.take_int("expert_group_count", 0) or 1
        return super().read_config() | {
            "q_lora_rank": self.q_rank or None,
            "kv_lora_rank": self.latent_size,
            "qk_nope_head_dim": self.nope_size,
            "qk_rope_head_dim": self.rotary_size,
            "v_head_dim": self.value_size,
            "mlp_layer_types": ["sparse" if self.has_experts(x) else "dense" for x in blocks],
            "moe_intermediate_size": self.expert_width,
            "n_routed_experts": self.num_experts,
            "n_shared_experts": self.num_shared_experts,
            "num_experts_per_tok": contents.take_int("expert_used_count"),
            "n_group": num_groups,
            "topk_group": contents.take_int("expert_group_used_count", 0) or num_groups,
            "norm_topk_prob": contents.take("expert_weights_norm", False),
            "routed_scaling_factor": contents.take_float("expert_weights_scale", 1) or 1,
        }

    def read_rope(self) -> Json:
        """The converter writes a tenth of `mscale_all_dim`, and takes `mscale` to be the same."""
        rope = super().read_rope()
        mscale = 10 * self.contents.take_float("rope.scaling.yarn_log_multiplier", 0)
        return rope | {"partial_rotary_factor": 1, "mscale": mscale, "mscale_all_dim": mscale}

    def map_attention(self, attention: str, block: str) -> None:
        size, heads, latent = self.hidden_size, self.num_heads, self.latent_size
        q_size, q_rank, value_size = heads * self.key_size, self.q_rank, self.value_size
        modules: dict[tuple[str, str], tuple[int, ...]] = {
            ("kv_a_proj_with_mqa", "kv_a_mqa"): (latent + self.rotary_size, size),
            ("kv_a_layernorm", "kv_a_norm"): (latent,),
            ("o_proj", "output"): (size, heads * value_size),
        }
        if q_rank:
            modules["q_a_proj", "q_a"] = (q_rank, size)
            modules["q_a_layernorm", "q_a_norm"] = (q_rank,)
            modules["q_b_proj", "q_b"] = (q_size, q_rank)
        else:
            modules["q_proj", "q"] = (q_size, size)
        if self.is_split:
            modules["k_b_proj.*", "k_b"] = (heads, latent, self.nope_size)
            modules["v_b_proj.*", "v_b"] = (heads, value_size, latent)
        else:
            modules["kv_b_proj", "kv_b"] = (heads * (self.nope_size + value_size), latent)
        for (module, name), shape in modules.items():
            self.map_module(f"{attention}.{module}", f"{block}.attn_{name}", *shape)

    def map_mlp(self, mlp: str, block: str) -> None:
        if not self.has_experts(block):
            super().map_mlp(mlp, block)
            return
        count, size, width = self.num_experts, self.hidden_size, self.expert_width
        self.map_module(f"{mlp}.gate", f"{block}.ffn_gate_inp", count, size)
        bias = self.contents.take_tensor(f"{block}.exp_probs_b.bias", count)
        self.tensors[f"{mlp}.gate.e_score_correction_bias"] = bias
        self.map_experts(f"{mlp}.experts", block, count, width)
        if self.num_shared_experts:
            shared_width = width * self.num_shared_experts
            self.map_projections(f"{mlp}.shared_experts", f"{block}.ffn_{{}}_shexp", shared_width)

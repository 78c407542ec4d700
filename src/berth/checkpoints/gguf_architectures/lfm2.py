"""LFM2 and LFM2.5, dense or with experts."""

from typing import ClassVar

from berth.checkpoints.gguf_architectures.decoder import SIGMOID_GATING, Decoder
from berth.checkpoints.gguf_translation import GgufContents
from berth.utils.validation import Json

_MLP_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}


class Lfm2(Decoder):
    """The dense models. A layer with no KV heads has a convolution."""

    model_type = "lfm2"
    norms: ClassVar = {"operator_norm": "attn_norm", "ffn_norm": "ffn_norm"}

    def __init__(self, contents: GgufContents) -> None:
        super().__init__(contents)
        self.kernel_size = contents.take_int("shortconv.l_cache")

    def read_num_kv_heads(self) -> int:
        key = "attention.head_count_kv"
        count, self.has_attention = self.contents.take_per_layer(key, self.num_layers)
        return count or self.num_heads

    def read_config(self) -> Json:
        config = super().read_config()
        return config | {
            "norm_eps": config["rms_norm_eps"],
            "layer_types": ["full_attention" if each else "conv" for each in self.has_attention],
            "conv_L_cache": self.kernel_size,
            "block_auto_adjust_ff_dim": False,  # The converter has adjusted it.
        }

    def map_tensors(self) -> None:
        size = self.hidden_size
        self.map_module("model.embed_tokens", "token_embd", self.vocab_size, size)
        for index, has_attention in enumerate(self.has_attention):
            layer, block = f"model.layers.{index}", f"blk.{index}"
            for module, name in self.norms.items():
                self.map_module(f"{layer}.{module}", f"{block}.{name}", size)
            if has_attention:
                self.map_attention(f"{layer}.self_attn", block)
            else:
                self.map_short_conv(f"{layer}.conv", f"{block}.shortconv")
            self.map_feed_forward(f"{layer}.feed_forward", index)
        self.map_module("model.embedding_norm", "token_embd_norm", size)
        if not self.is_tied:
            self.map_module("lm_head", "output", self.vocab_size, size)

    def map_attention(self, attention: str, block: str) -> None:
        size, head_size = self.hidden_size, self.head_size
        q_size, kv_size = self.num_heads * head_size, self.num_kv_heads * head_size
        query, key, value = (f"{attention}.{letter}_proj" for letter in "qkv")
        self.map_qkv(block, {query: q_size, key: kv_size, value: kv_size}, size, bias=False)
        self.map_module(f"{attention}.out_proj", f"{block}.attn_output", size, q_size)
        self.map_module(f"{attention}.q_layernorm", f"{block}.attn_q_norm", head_size)
        self.map_module(f"{attention}.k_layernorm", f"{block}.attn_k_norm", head_size)

    def map_short_conv(self, module: str, name: str) -> None:
        size = self.hidden_size
        self.map_module(f"{module}.in_proj", f"{name}.in_proj", 3 * size, size)
        self.map_module(f"{module}.conv", f"{name}.conv", size, self.kernel_size)
        self.map_module(f"{module}.out_proj", f"{name}.out_proj", size, size)

    def map_feed_forward(self, module: str, index: int) -> None:
        self.map_projections(module, f"blk.{index}.ffn_{{}}", self.mlp_width, parts=_MLP_PARTS)


class Lfm2Moe(Lfm2):
    """The mixtures of experts. llama.cpp always renormalizes and biases the router's scores."""

    model_type = "lfm2_moe"

    def __init__(self, contents: GgufContents) -> None:
        super().__init__(contents)
        self.num_dense_layers = contents.take_int("leading_dense_block_count", 0)
        self.num_experts = contents.take_int("expert_count")
        self.expert_width = contents.take_int("expert_feed_forward_length")
        contents.expect("expert_gating_func", SIGMOID_GATING)

    def read_config(self) -> Json:
        return super().read_config() | {
            "num_dense_layers": self.num_dense_layers,
            "num_experts": self.num_experts,
            "num_experts_per_tok": self.contents.take_int("expert_used_count"),
            "moe_intermediate_size": self.expert_width,
        }

    def map_feed_forward(self, module: str, index: int) -> None:
        if index < self.num_dense_layers:
            super().map_feed_forward(module, index)
            return
        block, count = f"blk.{index}", self.num_experts
        self.map_module(f"{module}.gate", f"{block}.ffn_gate_inp", count, self.hidden_size)
        bias = self.contents.take_tensor(f"{block}.exp_probs_b.bias", count)
        self.tensors[f"{module}.expert_bias"] = bias
        experts, pattern = f"{module}.experts.*", f"{block}.ffn_{{}}_exps"
        self.map_projections(experts, pattern, count, self.expert_width, parts=_MLP_PARTS)

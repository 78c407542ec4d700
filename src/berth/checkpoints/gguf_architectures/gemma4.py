"""The `gemma4` GGUF architecture."""

from berth.checkpoints.gguf_architectures.decoder import Decoder
from berth.checkpoints.gguf_architectures.gemma3 import Gemma3
from berth.checkpoints.gguf_translation import GgufContents, UnsupportedGguf
from berth.utils.validation import Json

_MOE_NORMS = {
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}


class Gemma4(Decoder):
    """Gemma 4's language model. Unlike Gemma 3's, its norms are stored as they are.

    The keys that end in `_swa` are for the sliding layers, and the plain ones for the others.
    Proportional RoPE is the tensor `rope_freqs`, which divides some frequencies by 1e30.
    """

    model_type = "gemma4_text"
    norms = Gemma3.norms

    def __init__(self, contents: GgufContents) -> None:
        super().__init__(contents)
        if not contents.has_tensor("rope_freqs.weight"):
            raise UnsupportedGguf("it has no tensor rope_freqs.weight")
        self.has_qkv_bias = self.has_output_bias = False
        self.is_sliding = self._take_per_layer("attention.sliding_window_pattern", bool)
        if self.is_sliding[-1]:  # The model would run its last layer with full attention.
            contents.refuse("attention.sliding_window_pattern")
        sliding_size = contents.take_int("attention.key_length_swa")
        contents.expect("attention.value_length_swa", sliding_size)
        contents.expect("rope.dimension_count_swa", sliding_size)
        self.head_sizes = [sliding_size if x else self.head_size for x in self.is_sliding]
        self.num_shared_layers = contents.take_int("attention.shared_kv_layers", 0)
        self.num_cached_layers = self.num_layers - self.num_shared_layers
        first_full = f"blk.{self.is_sliding.index(False)}"
        value_names = (f"{first_full}.attn_{part}.weight" for part in ("v", "qkv"))
        self.is_k_eq_v = not any(map(contents.has_tensor, value_names))
        self.per_layer_size = contents.take_int("embedding_length_per_layer_input", 0)
        self.has_experts = contents.has_tensor("blk.0.ffn_gate_inp.weight")
        self.num_experts = contents.take_int("expert_count", 0)
        self.expert_width = contents.take_int("expert_feed_forward_length", 0)

    def _take_per_layer(self, key: str, item_type: type[int]) -> list[int]:
        """Take a key that has a value for each layer, or one for all."""
        value = self.contents.take(key)
        values = value if isinstance(value, list) else [value] * self.num_layers
        if len(values) != self.num_layers or any(type(item) is not item_type for item in values):
            self.contents.refuse(key)
        return values

    def read_mlp_width(self) -> int:
        self.mlp_widths = self._take_per_layer("feed_forward_length", int)
        return self.mlp_widths[0]

    def read_num_kv_heads(self) -> int:
        self.kv_head_counts = self._take_per_layer("attention.head_count_kv", int)
        return self.kv_head_counts[0]

    def read_config(self) -> Json:
        contents, width = self.contents, self.mlp_width
        is_double_wide = len(set(self.mlp_widths)) > 1
        doubled = [width] * self.num_cached_layers + [2 * width] * self.num_shared_layers
        if is_double_wide and self.mlp_widths != doubled:
            contents.refuse("feed_forward_length")
        heads = enumerate(zip(self.head_sizes, self.kv_head_counts, strict=True))
        return super().read_config() | {
            "use_double_wide_mlp": is_double_wide,
            "per_layer_config": {
                str(index): {"head_dim": size, "num_key_value_heads": count}
                for index, (size, count) in heads
            },
            "layer_types": [f"{'sliding' if x else 'full'}_attention" for x in self.is_sliding],
            "sliding_window": contents.take_int("attention.sliding_window"),
            "sliding_rope": {"rope_theta": contents.take_float("rope.freq_base_swa", 10_000)},
            "attention_k_eq_v": self.is_k_eq_v,
            "num_kv_shared_layers": self.num_shared_layers,
            "hidden_size_per_layer_input": self.per_layer_size,
            "vocab_size_per_layer_input": self.vocab_size,
            "enable_moe_block": self.has_experts,
            "num_experts": self.num_experts,
            "top_k_experts": contents.take_int("expert_used_count", 0),
            "moe_intermediate_size": self.expert_width,
            # The converter leaves this out if the model has no cap, though llama.cpp then uses 30.
            "final_logit_softcapping": contents.take_float("final_logit_softcapping", 0) or None,
        }

    def map_tensors(self) -> None:
        super().map_tensors()
        if size := self.per_layer_size:
            width = size * self.num_layers
            for module, name, *shape in (
                ("embed_tokens_per_layer", "per_layer_token_embd", self.vocab_size, width),
                ("per_layer_model_projection", "per_layer_model_proj", width, self.hidden_size),
                ("per_layer_projection_norm", "per_layer_proj_norm", size),
            ):
                self.map_module(f"model.{module}", name, *shape)

    def map_layer(self, layer: str, block: str) -> None:
        super().map_layer(layer, block)
        hidden_size = self.hidden_size
        if self.has_experts:
            self._map_moe(layer, block)
        if size := self.per_layer_size:
            self.map_module(f"{layer}.per_layer_input_gate", f"{block}.inp_gate", size, hidden_size)
            self.map_module(f"{layer}.per_layer_projection", f"{block}.proj", hidden_size, size)
            self.map_module(f"{layer}.post_per_layer_input_norm", f"{block}.post_norm", hidden_size)
        scalar = self.contents.take_tensor(f"{block}.layer_output_scale.weight", 1)
        self.tensors[f"{layer}.layer_scalar"] = scalar

    def map_attention(self, attention: str, block: str) -> None:
        index = _read_index(block)
        hidden_size, size = self.hidden_size, self.head_sizes[index]
        q_size, kv_size = self.num_heads * size, self.kv_head_counts[index] * size
        self.map_module(f"{attention}.q_norm", f"{block}.attn_q_norm", size)
        self.map_module(f"{attention}.o_proj", f"{block}.attn_output", hidden_size, q_size)
        if index >= self.num_cached_layers:
            self.map_module(f"{attention}.q_proj", f"{block}.attn_q", q_size, hidden_size)
            for part in ("k", "v", "k_norm"):  # The published checkpoints have these, unused.
                self.contents.skip_tensors(f"{block}.attn_{part}.weight")
            return
        self.map_module(f"{attention}.k_norm", f"{block}.attn_k_norm", size)
        if self.is_k_eq_v and not self.is_sliding[index]:
            self.map_module(f"{attention}.q_proj", f"{block}.attn_q", q_size, hidden_size)
            self.map_module(f"{attention}.k_proj", f"{block}.attn_k", kv_size, hidden_size)
        else:
            sizes = {f"{attention}.{x}_proj": q_size if x == "q" else kv_size for x in "qkv"}
            self.map_qkv(block, sizes, hidden_size, bias=False)

    def map_mlp(self, mlp: str, block: str) -> None:
        self.map_projections(mlp, f"{block}.ffn_{{}}", self.mlp_widths[_read_index(block)])

    def _map_moe(self, layer: str, block: str) -> None:
        hidden_size, count, take = self.hidden_size, self.num_experts, self.contents.take_tensor
        for module, name in _MOE_NORMS.items():
            self.map_module(f"{layer}.{module}", f"{block}.{name}", hidden_size)
        router = f"{layer}.router"
        self.map_module(f"{router}.proj", f"{block}.ffn_gate_inp", count, hidden_size)
        self.tensors[f"{router}.scale"] = take(f"{block}.ffn_gate_inp.scale", hidden_size)
        self.tensors[f"{router}.per_expert_scale"] = take(f"{block}.ffn_down_exps.scale", count)
        self.map_experts(f"{layer}.experts", block, count, self.expert_width)


def _read_index(block: str) -> int:
    return int(block.removeprefix("blk."))

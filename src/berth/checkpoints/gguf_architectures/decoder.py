"""What the GGUF architectures of decoder-only families share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from berth.checkpoints.gguf_translation import GgufArchitecture, GgufContents, UnsupportedGguf
from berth.utils.validation import Json

SIGMOID_GATING = 2  # a value of `expert_gating_func`
# GGUF's name for each of an MLP's projections, and transformers' usual one.
MLP_PARTS = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}


class Decoder(GgufArchitecture):
    """What the decoder-only families share. A family overrides the part that differs.

    Attributes:
        model_type: The family's name in transformers.
        interleaves_qk: The converter reorders the rows of each query and key head.
        norms: transformers' name for each of a layer's norms, and GGUF's.
        has_qk_norm: Each query and key head has an RMSNorm.
        has_mtp_blocks: The last blocks may be for multi-token prediction. The first of them is
            the draft head.
    """

    model_type: ClassVar[str]
    interleaves_qk = False
    norms: ClassVar = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
    has_qk_norm = False
    has_mtp_blocks = False

    def __init__(self, contents: GgufContents) -> None:
        super().__init__(contents)
        self.num_layers = self.read_num_layers()
        self.context = contents.take_int("context_length")
        self.hidden_size = contents.take_int("embedding_length")
        self.mlp_width = self.read_mlp_width()
        self.num_heads = contents.take_int("attention.head_count")
        self.num_kv_heads = self.read_num_kv_heads()
        default_size = self.hidden_size // self.num_heads or None
        self.head_size = contents.take_int("attention.key_length", default_size)
        self.rotary_size = contents.take_int("rope.dimension_count", self.head_size)
        contents.expect("attention.value_length", self.read_value_size())
        contents.expect("attention.head_dim", self.head_size)  # Ollama writes this too.
        self.vocab_size = self.count_tokens()
        self.is_tied = not contents.has_tensor("output.weight")
        self.has_qkv_bias = self.has_output_bias = contents.has_tensor("blk.0.attn_output.bias")
        self.has_mlp_bias = False

    def read_num_layers(self) -> int:
        num_blocks = self.contents.take_int("block_count")
        num_mtp = self.contents.take_int("nextn_predict_layers", 0) if self.has_mtp_blocks else 0
        if num_mtp >= num_blocks:
            self.contents.refuse("nextn_predict_layers")
        for index in range(num_blocks - num_mtp, num_blocks):
            self.contents.skip_tensors(f"blk.{index}.")
        return num_blocks - num_mtp

    def read_mlp_width(self) -> int:
        return self.contents.take_int("feed_forward_length")

    def read_num_kv_heads(self) -> int:
        return self.contents.take_int("attention.head_count_kv", self.num_heads)

    def read_value_size(self) -> int:
        return self.head_size

    def read_config(self) -> Json:
        rope = self.read_rope()
        return {
            "model_type": self.model_type,
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "head_dim": self.head_size,
            "max_position_embeddings": self.context,
            "original_max_position_embeddings": rope["original_max_position_embeddings"],
            "rms_norm_eps": self.contents.take_float("attention.layer_norm_rms_epsilon"),
            "tie_word_embeddings": self.is_tied,
            "attention_bias": self.has_output_bias,
            "mlp_bias": self.has_mlp_bias,
            "sliding_window": None,
            "rope_parameters": rope,
        }

    def read_rope(self) -> Json:
        contents = self.contents
        trained_len = contents.take_int("rope.scaling.original_context_length", 0) or self.context
        rope: Json = {
            "rope_theta": contents.take_float("rope.freq_base", 10_000),
            "original_max_position_embeddings": trained_len,
        }
        if self.rotary_size != self.head_size:  # The half keeps the product from rounding down.
            rope["partial_rotary_factor"] = (self.rotary_size + 0.5) / self.head_size
        old_factor = contents.take_float("rope.scale_linear", 1)
        factor = contents.take_float("rope.scaling.factor", old_factor) or 1
        scaling = contents.take("rope.scaling.type", "linear")
        if scaling not in ("none", "linear", "longrope", "yarn"):
            contents.refuse("rope.scaling.type")
        if scaling == "yarn":
            # `yarn_attn_factor` is not taken, since it stands for either of two settings.
            contents.expect("rope.scaling.yarn_ext_factor", 1)
            return rope | {
                "rope_type": "yarn",
                "factor": factor,
                "beta_fast": contents.take_float("rope.scaling.yarn_beta_fast", 32),
                "beta_slow": contents.take_float("rope.scaling.yarn_beta_slow", 1),
                "truncate": contents.take("rope.scaling.yarn_truncate", True),
            }
        if scaling != "none" and factor != 1:
            return rope | {"rope_type": "linear", "factor": factor}
        return rope | self.read_rope_factors()

    def read_rope_factors(self) -> Json:
        """Take the tensors that divide each RoPE frequency, and describe them as LongRoPE.

        LongRoPE has two such tensors. Llama 3's scaling is one, which serves every context length.
        """
        names = {f"{x}_factor": f"rope_factors_{x}.weight" for x in ("short", "long")}
        if self.contents.has_tensor("rope_freqs.weight"):
            names = dict.fromkeys(names, "rope_freqs.weight")
        if not any(map(self.contents.has_tensor, names.values())):
            self.contents.expect("rope.scaling.attn_factor", 1)
            return {}
        for key, name in names.items():
            self.rope_factors[key] = self.contents.take_tensor(name, self.rotary_size // 2)
        scale = self.contents.take_float("rope.scaling.attn_factor", 1)
        return {"rope_type": "longrope", "attention_factor": scale}

    def map_tensors(self) -> None:
        self.map_module("model.embed_tokens", "token_embd", self.vocab_size, self.hidden_size)
        for index in range(self.num_layers):
            self.map_layer(f"model.layers.{index}", f"blk.{index}")
        self.map_module("model.norm", "output_norm", self.hidden_size)
        if not self.is_tied:
            self.map_module("lm_head", "output", self.vocab_size, self.hidden_size)
        self.map_draft_head()

    def map_draft_head(self) -> None:
        """Map the block after the last layer, if it is a whole head. The model runs without one."""
        layer, block = f"model.layers.{self.num_layers}", f"blk.{self.num_layers}"
        if not self.has_mtp_blocks or not self.contents.take("nextn_predict_layers"):
            return
        size, without_head = self.hidden_size, self.tensors.copy()
        try:
            self.map_module(f"{layer}.eh_proj", f"{block}.nextn.eh_proj", size, 2 * size)
            for norm in ("enorm", "hnorm", "shared_head.norm"):
                self.map_module(f"{layer}.{norm}", f"{block}.nextn.{norm.replace('.', '_')}", size)
            self.map_draft_layer(layer, block)
        except UnsupportedGguf:
            self.tensors = without_head

    def map_draft_layer(self, layer: str, block: str) -> None:
        self.map_layer(layer, block)

    def map_layer(self, layer: str, block: str) -> None:
        for module, name in self.norms.items():
            self.map_module(f"{layer}.{module}", f"{block}.{name}", self.hidden_size)
        self.map_attention(f"{layer}.self_attn", block)
        self.map_mlp(f"{layer}.mlp", block)

    def map_attention(self, attention: str, block: str) -> None:
        hidden_size, head_size = self.hidden_size, self.head_size
        q_size, kv_size = self.num_heads * head_size, self.num_kv_heads * head_size
        query, key, value, output = (f"{attention}.{letter}_proj" for letter in "qkvo")
        sizes = {query: q_size, key: kv_size, value: kv_size}
        self.map_qkv(block, sizes, hidden_size, bias=self.has_qkv_bias)
        has_bias = self.has_output_bias
        self.map_module(output, f"{block}.attn_output", hidden_size, q_size, bias=has_bias)
        if self.has_qk_norm:
            for letter in "qk":
                name = f"{letter}_norm"
                self.map_module(f"{attention}.{name}", f"{block}.attn_{name}", head_size)
        if self.interleaves_qk:
            names = {f"{module}.{part}" for module in (query, key) for part in ("weight", "bias")}
            for name in names & self.tensors.keys():
                self.tensors[name] = replace(self.tensors[name], interleaved_head_size=head_size)

    def map_mlp(self, mlp: str, block: str) -> None:
        self.map_projections(mlp, f"{block}.ffn_{{}}", self.mlp_width, bias=self.has_mlp_bias)

    def map_projections(
        self,
        mlp: str,
        pattern: str,
        *sizes: int,
        parts: Mapping[str, str] = MLP_PARTS,
        bias: bool = False,
    ) -> None:
        """Map an MLP, whose GGUF names are `pattern` with a key of `parts` in place of `{}`.

        `sizes` is the MLP's width, after the number of experts if they are stacked.
        """
        *stack, width = sizes
        for part, module in parts.items():
            shape = (self.hidden_size, width) if part == "down" else (width, self.hidden_size)
            self.map_module(f"{mlp}.{module}", pattern.format(part), *stack, *shape, bias=bias)

    def map_experts(self, experts: str, block: str, count: int, width: int) -> None:
        """Map gated experts without biases. The file may have fused their gate and up matrices."""
        parts, fused = MLP_PARTS, f"{block}.ffn_gate_up_exps"
        if self.contents.has_tensor(f"{fused}.weight"):
            self.map_module(f"{experts}.*.gate_up_proj", fused, count, 2 * width, self.hidden_size)
            parts = {"down": "down_proj"}
        self.map_projections(f"{experts}.*", f"{block}.ffn_{{}}_exps", count, width, parts=parts)

"""DeepSeek-V3 and R1, and the models that have its layer: Kimi K2 and GLM-4.7-Flash."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from berth.models.base import MAX_HEAD_SIZE
from berth.models.decoder import DecoderModel, FeedForward, GatedMLP, TokenMixer
from berth.models.decoder_config import DecoderConfig
from berth.models.draft_head import DraftHead
from berth.models.layers import (
    AttentionSpec,
    FusedRows,
    LinearSpec,
    MoESpec,
    NormSpec,
    ParameterSpec,
)
from berth.models.moe import SparseMoeBlock, check_expert_groups, declare_experts, declare_router
from berth.models.operations import Operations, Tensor
from berth.models.rope import RopeSpec
from berth.utils.validation import Json

_LATENT_NORM_EPS = 1e-6  # DeepSeek's code and transformers do not give these norms rms_norm_eps.
_ROUTER_EPS = 1e-20
_HEAD_MIN_BITS = 8  # Each head's own matrices are small, and every score and value depends on them.
_EXPERT_COUNT_KEYS = AliasChoices("n_routed_experts", "num_local_experts")
# Other models reuse this config with other values for these keys.
_FIXED_KEYS = {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "sliding_window": None,
    "index_topk": None,
    "llama_4_scaling": None,
}


class DeepseekV3Config(DecoderConfig):
    """DeepSeek-V3's config."""

    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool | None = True
    first_k_dense_replace: NonNegativeInt = 3
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_intermediate_size: PositiveInt = 2048
    n_routed_experts: int = Field(256, gt=0, le=4096, validation_alias=_EXPERT_COUNT_KEYS)
    n_shared_experts: NonNegativeInt | None = 1
    num_experts_per_tok: PositiveInt = 8
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: PositiveFloat = 2.5
    scoring_func: str = "sigmoid"
    topk_method: str = "noaux_tc"
    moe_layer_freq: int = 1
    index_topk: int | None = None
    llama_4_scaling: Json | None = None

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        top_k = self.num_experts_per_tok
        check_expert_groups(self.n_routed_experts, self.n_group, self.topk_group, top_k)
        return self

    @property
    def head_size(self) -> int:
        """The width of a cached key: the latent, and then the rotated part."""
        return self.kv_lora_rank + self.qk_rope_head_dim

    @property
    def rotary_size(self) -> int:
        return self.qk_rope_head_dim

    @property
    def attention_scale(self) -> float:
        """YaRN's `mscale_all_dim` applies to the whole score, and not only to its rotated part."""
        rope, mscale = self.rope_parameters, 1.0
        if rope.rope_type != "default" and rope.mscale_all_dim:
            mscale += 0.1 * rope.mscale_all_dim * math.log(max(rope.factor or 1, 1))
        return mscale**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)

    def has_experts(self, index: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[index] == "sparse"
        return index >= self.first_k_dense_replace

    def unsupported_reason(self) -> str | None:
        for key, fixed in _FIXED_KEYS.items():
            if (value := getattr(self, key)) != fixed:
                return f"its {key} is {value!r}, not {fixed!r}" if fixed else f"it sets {key}"
        if self.head_size % 2 or self.head_size > MAX_HEAD_SIZE:
            sizes = f"its kv_lora_rank and qk_rope_head_dim add up to {self.head_size}"
            return f"{sizes}, not to an even number up to {MAX_HEAD_SIZE}"
        return super().unsupported_reason()


class Glm4MoeLiteConfig(DeepseekV3Config):
    """GLM-4.7-Flash's config, which has other defaults, and in which `head_dim` is an alias."""

    rms_norm_eps: PositiveFloat = 1e-5
    q_lora_rank: PositiveInt | None = 768
    qk_nope_head_dim: PositiveInt = 192
    qk_rope_head_dim: PositiveInt = Field(
        64, validation_alias=AliasChoices("head_dim", "qk_rope_head_dim")
    )
    v_head_dim: PositiveInt = 256
    first_k_dense_replace: NonNegativeInt = 1
    moe_intermediate_size: PositiveInt = 1536
    n_routed_experts: int = Field(64, gt=0, le=4096, validation_alias=_EXPERT_COUNT_KEYS)
    num_experts_per_tok: PositiveInt = 4
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.8


class HeadColumns:
    """The arguments of `take_columns` that take the heads apart and join them. Layers share them.

    Attributes:
        unrotated: From the queries, each head's part that has no position.
        rotary: From the queries and then the key's rotary part, the columns that RoPE turns. The
            key counts as one more head, and interleaved pairs are put in GPT-NeoX's order.
        query: From the absorbed queries and then the rotated heads, each head's two parts.
        key: From the latent and then the rotated heads, the latent and the last head.
        pairs: From one head's rotary part, its columns in GPT-NeoX's order.
    """

    def __init__(self, config: DeepseekV3Config) -> None:
        heads, latent = config.num_attention_heads, config.kv_lora_rank
        nope, rope = config.qk_nope_head_dim, config.qk_rope_head_dim
        pairs = (*range(0, rope, 2), *range(1, rope, 2)) if config.rope_interleave else range(rope)
        self.pairs = list(pairs)
        self.unrotated: list[int] = []
        self.rotary: list[int] = []
        self.query: list[int] = []
        for head in range(heads):
            start, rotated_start = head * (nope + rope), heads * latent + head * rope
            self.unrotated += range(start, start + nope)
            self.rotary += (start + nope + column for column in pairs)
            self.query += range(head * latent, (head + 1) * latent)
            self.query += range(rotated_start, rotated_start + rope)
        self.rotary += (heads * (nope + rope) + column for column in pairs)
        self.key = [*range(latent), *range(latent + heads * rope, latent + (heads + 1) * rope)]


class LatentAttention:
    """Multi-head latent attention (MLA), which caches one latent and one rotated key a token.

    `kv_b_proj` would expand the latent into each head's key and value. Its key half is applied to
    the query instead, transposed, and its value half to the result of attention.
    """

    def __init__(self, config: DeepseekV3Config, index: int, columns: HeadColumns) -> None:
        prefix, bias = f"model.layers.{index}.self_attn", config.attention_bias
        heads, latent, q_rank = config.num_attention_heads, config.kv_lora_rank, config.q_lora_rank
        nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        q_proj, q_size = f"{prefix}.q_proj", heads * (nope + rope)
        self.columns, self.sizes = columns, [q_rank or q_size, latent, rope]
        parts = {f"{prefix}.q_a_proj": q_rank} if q_rank else {q_proj: q_size}
        parts[f"{prefix}.kv_a_proj_with_mqa"] = latent + rope
        self.qkv_a_proj = LinearSpec(parts, config.hidden_size, bias, parts_without_bias={q_proj})
        self.q_norm = self.q_b_proj = None
        if q_rank:
            self.q_norm = NormSpec(f"{prefix}.q_a_layernorm", q_rank, _LATENT_NORM_EPS)
            self.q_b_proj = LinearSpec({f"{prefix}.q_b_proj": q_size}, q_rank)
        self.kv_norm = NormSpec(f"{prefix}.kv_a_layernorm", latent, _LATENT_NORM_EPS)
        # A GGUF may store the two halves of kv_b_proj apart, under these names.
        k_b, v_b = f"{prefix}.k_b_proj.*", f"{prefix}.v_b_proj.*"
        half = partial(FusedRows, f"{prefix}.kv_b_proj", nope + value)
        fused = {k_b: half(range(nope), is_transposed=True), v_b: half(range(nope, nope + value))}
        per_head = partial(LinearSpec, min_bits=_HEAD_MIN_BITS, num_experts=heads, fused=fused)
        self.k_b_proj, self.v_b_proj = per_head({k_b: latent}, nope), per_head({v_b: value}, latent)
        self.o_proj = LinearSpec({f"{prefix}.o_proj": config.hidden_size}, heads * value, bias)
        self.rope = RopeSpec(config.rope_parameters, rope, rope, config.max_position_embeddings)
        self.spec = AttentionSpec(
            heads, 1, config.head_size, config.attention_scale, latent_size=latent
        )

    def forward(self, ops: Operations, x: Tensor) -> Tensor:
        columns = self.columns
        query, latent, rotary_key = ops.split(ops.linear(x, self.qkv_a_proj), self.sizes)
        if self.q_norm and self.q_b_proj:
            query = ops.linear(ops.norm(query, self.q_norm), self.q_b_proj)
        rotated = ops.apply_rope(ops.take_columns([query, rotary_key], columns.rotary), self.rope)
        absorbed = ops.linear_per_head(ops.take_columns([query], columns.unrotated), self.k_b_proj)
        query = ops.take_columns([absorbed, rotated], columns.query)
        key = ops.take_columns([ops.norm(latent, self.kv_norm), rotated], columns.key)
        return ops.linear_per_head(ops.attention(self.spec, query, key), self.v_b_proj)

    @cached_property
    def kv_a_proj(self) -> LinearSpec:
        """The last part of `qkv_a_proj`. Only a draft head loads this second copy of it."""
        return replace(self.qkv_a_proj, parts=dict([*self.qkv_a_proj.parts.items()][-1:]))

    def write_kv(self, ops: Operations, x: Tensor) -> None:
        """Fill the KV cache without computing any queries."""
        latent, rotary_key = ops.split(ops.linear(x, self.kv_a_proj), self.sizes[1:])
        rotated = ops.apply_rope(ops.take_columns([rotary_key], self.columns.pairs), self.rope)
        parts = [ops.norm(latent, self.kv_norm), rotated]
        ops.write_kv(self.spec, ops.take_columns(parts, range(self.spec.head_size)), None)


def build_moe_block(config: DeepseekV3Config, index: int) -> SparseMoeBlock:
    prefix, size = f"model.layers.{index}.mlp", config.hidden_size
    num_experts, inner_size = config.n_routed_experts, config.moe_intermediate_size
    experts = MoESpec(
        *declare_experts(f"{prefix}.experts", num_experts, size, inner_size),
        config.num_experts_per_tok,
        renormalize=bool(config.norm_topk_prob),
        renormalize_eps=_ROUTER_EPS,
        scoring="sigmoid",
        selection_bias=ParameterSpec(f"{prefix}.gate.e_score_correction_bias", (num_experts,)),
        num_groups=config.n_group,
        top_k_groups=config.topk_group,
        routed_scale=config.routed_scaling_factor,
    )
    block = SparseMoeBlock(declare_router(f"{prefix}.gate", num_experts, size), experts)
    if shared_size := inner_size * (config.n_shared_experts or 0):
        module = "mlp.shared_experts"
        block.shared_expert = GatedMLP(config, index, module=module, inner_size=shared_size)
    return block


class DeepseekV3Model(DecoderModel):
    """A decoder with latent attention, whose first layers have an MLP and the rest experts."""

    config_class: ClassVar[type[DeepseekV3Config]] = DeepseekV3Config
    config: DeepseekV3Config

    def __init__(self, config: DeepseekV3Config) -> None:
        self.columns = HeadColumns(config)
        super().__init__(config)

    def build_attention(self, index: int) -> TokenMixer:
        return LatentAttention(self.config, index, self.columns)

    def build_mlp(self, index: int) -> FeedForward:
        if self.config.has_experts(index):
            return build_moe_block(self.config, index)
        return super().build_mlp(index)

    def build_draft_head(self) -> DraftHead:
        """Declare the head. Its copies of the model's embedding and LM head are not loaded."""
        config, index = self.config, self.config.num_hidden_layers
        attention = LatentAttention(config, index, self.columns)
        mlp = build_moe_block(config, index)
        return DraftHead(self, f"model.layers.{index}", attention, mlp, config.build_norm)


class Glm4MoeLiteModel(DeepseekV3Model):
    """GLM-4.7-Flash."""

    config_class = Glm4MoeLiteConfig

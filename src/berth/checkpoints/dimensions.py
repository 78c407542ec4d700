"""The keys of any decoder's config.json that determine its size, under all their spellings.

This covers every family that an external engine might serve, so it accepts far more than the
config classes of `berth.models`, which describe only what the built-in engine computes. Both read
the output of `normalize_config`.
"""

from typing import Annotated, Any, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from berth.checkpoints.shape import MAX_LAYERS
from berth.utils.validation import JsonSection, reject_bool


def _max_over_layers(value: object) -> object:
    """Take the largest value where a family lists one for each layer."""
    if isinstance(value, list) and value and all(type(item) is int for item in value):
        return max(value)
    return reject_bool(value)


Count = Annotated[int, Field(ge=0, le=2**24), BeforeValidator(_max_over_layers)]
Positive = Annotated[int, Field(gt=0, le=2**24), BeforeValidator(_max_over_layers)]
Tokens = Annotated[int, Field(le=2**31), BeforeValidator(reject_bool)]


def any_key(*keys: str, **options: Any) -> Any:
    """Declare a field that takes its value from the first of these keys that is present."""
    return Field(validation_alias=AliasChoices(*keys), **options)


class RopeScaling(JsonSection):
    """The RoPE settings that affect the context length and the size of the RoPE tables."""

    rope_type: str = any_key("rope_type", "type", default="default")
    factor: float = Field(default=1, gt=0, le=2**20)
    original_max_position_embeddings: Tokens = 0
    partial_rotary_factor: float = Field(default=1, gt=0, le=1)


class EncoderDimensions(JsonSection):
    """The vision or audio encoder of a multimodal model. The defaults are CLIP's."""

    model_type: str = ""
    hidden_size: Positive = any_key("embed_dim", "d_model", "hidden_size", default=1024)
    num_layers: Count = any_key("depth", "encoder_layers", "num_hidden_layers", default=24)
    intermediate_size: Count = any_key("intermediate_size", "encoder_ffn_dim", default=0)
    hidden_act: str = ""
    spatial_merge_size: Positive = 1
    deepstack_visual_indexes: tuple[int, ...] = ()


class LayerOverrides(JsonSection):
    """The attention sizes of one layer, where they differ from the rest. 0 means no change.

    transformers 5 saves `global_head_dim` and `num_global_key_value_heads` in this form.
    """

    head_dim: Count = 0
    num_key_value_heads: Count = 0


class DecoderDimensions(JsonSection):
    """The sizes of a decoder. A count of 0 means that the model lacks that feature."""

    model_type: str = ""
    vocab_size: Positive = any_key("vocab_size", "padded_vocab_size")
    hidden_size: Positive = any_key("hidden_size", "n_embd", "d_model", "n_embed")
    num_layers: Annotated[int, BeforeValidator(reject_bool)] = any_key(
        "num_hidden_layers", "n_layer", "num_layers", "n_layers", gt=0, le=MAX_LAYERS
    )
    context: Tokens = any_key(
        "max_position_embeddings", "n_positions", "seq_length", "max_seq_len", default=2048, gt=1
    )
    tied_embeddings: bool = any_key("tie_word_embeddings", "tie_embedding", default=False)
    dtype: str = any_key("dtype", "torch_dtype", default="bfloat16")
    rope: RopeScaling = any_key("rope_scaling", "rope_parameters", default=RopeScaling())
    partial_rotary_factor: float = any_key("partial_rotary_factor", "rotary_pct", default=1, ge=0)

    # Attention
    heads: Positive = any_key("num_attention_heads", "n_head", "n_heads")
    kv_heads: Count = any_key(
        "num_key_value_heads", "num_kv_heads", "multi_query_group_num", default=0
    )
    multi_query: bool = False
    new_decoder_architecture: bool = False
    head_dim: Count = any_key("head_dim", "attention_head_dim", "kv_channels", default=0)
    attn_output_gate: bool = False
    global_head_dim: Count = 0
    num_global_key_value_heads: Count = 0
    per_layer_config: dict[int, LayerOverrides] = Field({})
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    # Multi-head latent attention (MLA)
    kv_lora_rank: Count = 0
    q_lora_rank: Count = 0
    qk_nope_head_dim: Count = 0
    qk_rope_head_dim: Count = 0
    v_head_dim: Count = 0
    index_head_dim: Count = 0

    # The type of each layer
    layer_types: list[str] = any_key("layer_types", "layers_block_type", default=[])
    hybrid_override_pattern: str = ""
    sliding_window: Tokens = 0
    use_sliding_window: bool = True
    max_window_layers: Count = 0
    sliding_window_pattern: Count | str = 0
    attention_chunk_size: Tokens = 0
    full_attention_interval: Count = 0
    full_attn_idxs: list[int] = any_key("full_attn_idxs", "attn_layer_indices", default=[])
    attn_layer_period: Count = 0
    attn_layer_offset: Count = 0

    # Gated DeltaNet
    linear_num_key_heads: Count = 0
    linear_num_value_heads: Count = 0
    linear_key_head_dim: Count = 0
    linear_value_head_dim: Count = 0
    # Mamba, and short convolutions
    conv_kernel: Positive = any_key(
        "linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel", "conv_L_cache", default=4
    )
    mamba_heads: Count = any_key("mamba_n_heads", "mamba_num_heads", default=0)
    mamba_head_dim: Count = 0
    mamba_expand: Positive = any_key("mamba_expand", "expand", default=2)
    mamba_state: Positive = any_key("mamba_d_state", "ssm_state_size", default=128)
    mamba_groups: Positive = any_key("mamba_n_groups", "n_groups", default=1)
    mamba_ssm_dtype: str = any_key("mamba_ssm_dtype", "mamba_ssm_cache_dtype", default="")

    # Feed-forward
    intermediate_size: Count = any_key(
        "block_ff_dim", "intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size", default=0
    )
    intermediate_size_mlp: Count = 0
    block_auto_adjust_ff_dim: bool = False  # LFM2 states the width of an ungated MLP of equal size.
    block_ffn_dim_multiplier: float = Field(default=1, gt=0, le=64)
    block_multiple_of: Positive = 256
    use_double_wide_mlp: bool = False  # This applies to Gemma 4's layers that share a cache.
    num_experts: Count = any_key(
        "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", default=0
    )
    active_experts: Count = any_key(
        "num_experts_per_tok", "top_k_experts", "experts_per_token", "moe_topk", "moe_k", default=2
    )
    moe_intermediate_size: Count = any_key(
        "moe_intermediate_size", "expert_intermediate_size", default=0
    )
    moe_latent_size: Count = 0  # The width of the experts' input and output, if it is projected.
    num_shared_experts: Count = any_key(
        "n_shared_experts", "num_shared_experts", "moe_num_shared_experts", default=0
    )
    shared_width: Count = any_key(
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
        default=0,
    )
    num_dense_layers: Count = any_key(
        "first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", default=0
    )
    moe_layer_step: Count = any_key(
        "decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period", default=1
    )
    mlp_only_layers: tuple[int, ...] = ()
    mlp_layer_types: tuple[str, ...] = ()
    enable_moe_block: bool = False  # Gemma 4 has experts beside a dense MLP.
    hidden_size_per_layer_input: Count = 0
    vocab_size_per_layer_input: Count = 0

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.kv_heads and self.heads % self.kv_heads:
            raise ValueError("num_attention_heads should be a multiple of num_key_value_heads")
        if not self.head_size:
            raise ValueError("hidden_size should be at least num_attention_heads")
        for name in ("layer_types", "hybrid_override_pattern", "mlp_layer_types"):
            if 0 < len(getattr(self, name)) < self.num_layers:
                raise ValueError(f"{name} should have num_hidden_layers entries")
        return self

    @property
    def family(self) -> str:
        return self.model_type.removesuffix("_text")

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.heads

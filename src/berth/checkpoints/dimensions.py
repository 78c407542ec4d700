"""The keys of any decoder's `config.json` that decide its size, under all their spellings."""

from typing import Annotated, Any, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from berth.utils.files import drop_nulls

MOST_LAYERS = 4096
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256, "vocab_size": 256000}
_GEMMA3 = _GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208}
_GEMMA3 |= {"sliding_window": 4096, "sliding_window_pattern": 6, "max_position_embeddings": 131072}
_LLAMA = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
_LLAMA |= {"num_attention_heads": 32, "vocab_size": 32000}
_QWEN = {"use_sliding_window": False, "max_position_embeddings": 32768}
_TIED = {"tie_word_embeddings": True}
_HYBRID_QWEN = {"full_attention_interval": 4, "attn_output_gate": True, "head_dim": 256}
# What transformers assumes for a key that the file leaves out.
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3": _GEMMA3,
    "gemma4": _TIED,
    "cohere": _TIED,
    "cohere2": _TIED | {"sliding_window_pattern": 4},
    "gpt_oss": {"sliding_window_pattern": 2},
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "qwen3": {"head_dim": 128},
    **dict.fromkeys(["qwen3_next", "qwen3_5", "qwen3_5_moe"], _HYBRID_QWEN),
    **dict.fromkeys(["gpt2", "gpt_bigcode", "opt", "bloom", "falcon", "starcoder2"], _TIED),
}
# A nested config is saved without the values that equal its class's defaults.
_NESTED_DEFAULTS = {"llama": _LLAMA, "mistral": _LLAMA}


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _uniform(value: object) -> object:
    """Some families give a number for each layer."""
    is_list = isinstance(value, list) and value and all(type(item) is int for item in value)
    return max(value) if is_list and isinstance(value, list) else _not_boolean(value)


Count = Annotated[int, Field(ge=0, le=2**24), BeforeValidator(_uniform)]
Positive = Annotated[int, Field(gt=0, le=2**24), BeforeValidator(_uniform)]
Tokens = Annotated[int, Field(le=2**31), BeforeValidator(_not_boolean)]


def _spelt(*names: str, **options: Any) -> Any:
    return Field(validation_alias=AliasChoices(*names), **options)


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, content: object) -> object:
        return drop_nulls(content)


class Rope(_Section):
    kind: str = _spelt("rope_type", "type", default="default")
    factor: float = Field(default=1, gt=0, le=2**20)
    original_max_position_embeddings: Tokens = 0
    partial_rotary_factor: float = Field(default=1, gt=0, le=1)


class Tower(_Section):
    """A vision or audio encoder. The defaults are CLIP's."""

    model_type: str = ""
    hidden_size: Positive = _spelt("embed_dim", "d_model", "hidden_size", default=1024)
    layers: Count = _spelt("depth", "encoder_layers", "num_hidden_layers", default=24)
    intermediate_size: Count = _spelt("intermediate_size", "encoder_ffn_dim", default=0)
    hidden_act: str = ""
    spatial_merge_size: Positive = 1
    deepstack_visual_indexes: list[int] = []


class LayerHeads(_Section):
    head_dim: Count = 0
    num_key_value_heads: Count = 0


class Dimensions(_Section):
    model_type: str = ""
    vocab_size: Positive = _spelt("vocab_size", "padded_vocab_size")
    hidden_size: Positive = _spelt("hidden_size", "n_embd", "d_model", "n_embed")
    layers: Annotated[int, BeforeValidator(_not_boolean)] = _spelt(
        "num_hidden_layers", "n_layer", "num_layers", "n_layers", gt=0, le=MOST_LAYERS
    )
    context: Tokens = _spelt(
        "max_position_embeddings", "n_positions", "seq_length", "max_seq_len", default=2048, gt=1
    )
    tied: bool = _spelt("tie_word_embeddings", "tie_embedding", default=False)
    dtype: str = _spelt("dtype", "torch_dtype", default="bfloat16")
    rope: Rope = _spelt("rope_scaling", "rope_parameters", default=Rope())
    partial_rotary_factor: float = _spelt("partial_rotary_factor", "rotary_pct", default=1, ge=0)

    # Attention
    heads: Positive = _spelt("num_attention_heads", "n_head", "n_heads")
    kv_heads: Count = _spelt(
        "num_key_value_heads", "num_kv_heads", "multi_query_group_num", default=0
    )
    multi_query: bool = False
    new_decoder_architecture: bool = False
    head_dim: Count = _spelt("head_dim", "attention_head_dim", "kv_channels", default=0)
    attn_output_gate: bool = False
    global_head_dim: Count = 0
    num_global_key_value_heads: Count = 0
    per_layer_config: dict[int, LayerHeads] = {}  # how transformers 5 saves those two
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    # MLA
    kv_lora_rank: Count = 0
    q_lora_rank: Count = 0
    qk_nope_head_dim: Count = 0
    qk_rope_head_dim: Count = 0
    v_head_dim: Count = 0
    index_head_dim: Count = 0

    # Which kind each layer is
    layer_types: list[str] = _spelt("layer_types", "layers_block_type", default=[])
    hybrid_override_pattern: str = ""
    sliding_window: Tokens = 0
    use_sliding_window: bool = True
    max_window_layers: Count = 0
    sliding_window_pattern: Count | str = 0
    attention_chunk_size: Tokens = 0
    full_attention_interval: Count = 0
    full_attn_idxs: list[int] = _spelt("full_attn_idxs", "attn_layer_indices", default=[])
    attn_layer_period: Count = 0
    attn_layer_offset: Count = 0

    # Gated DeltaNet
    linear_num_key_heads: Count = 0
    linear_num_value_heads: Count = 0
    linear_key_head_dim: Count = 0
    linear_value_head_dim: Count = 0
    # Mamba, and short convolutions
    conv_kernel: Positive = _spelt(
        "linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel", "conv_L_cache", default=4
    )
    mamba_heads: Count = _spelt("mamba_n_heads", "mamba_num_heads", default=0)
    mamba_head_dim: Count = 0
    mamba_expand: Positive = _spelt("mamba_expand", "expand", default=2)
    mamba_state: Positive = _spelt("mamba_d_state", "ssm_state_size", default=128)
    mamba_groups: Positive = _spelt("mamba_n_groups", "n_groups", default=1)
    mamba_ssm_dtype: str = _spelt("mamba_ssm_dtype", "mamba_ssm_cache_dtype", default="")

    # Feed-forward
    intermediate_size: Count = _spelt(
        "intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size", default=0
    )
    intermediate_size_mlp: Count = 0
    experts: Count = _spelt(
        "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", default=0
    )
    active_experts: Count = _spelt(
        "num_experts_per_tok", "top_k_experts", "experts_per_token", "moe_topk", "moe_k", default=2
    )
    moe_intermediate_size: Count = 0
    shared_experts: Count = _spelt(
        "n_shared_experts", "num_shared_experts", "moe_num_shared_experts", default=0
    )
    shared_width: Count = _spelt(
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
        default=0,
    )
    dense_layers: Count = _spelt(
        "first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", default=0
    )
    expert_step: Count = _spelt(
        "decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period", default=1
    )
    mlp_only_layers: list[int] = []
    mlp_layer_types: list[str] = []
    enable_moe_block: bool = False  # Gemma 4: experts beside a dense MLP
    hidden_size_per_layer_input: Count = 0
    vocab_size_per_layer_input: Count = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kv_heads and self.heads % self.kv_heads:
            raise ValueError("num_attention_heads should be a multiple of num_key_value_heads")
        if not self.head_size:
            raise ValueError("hidden_size should be at least num_attention_heads")
        for name in ("layer_types", "hybrid_override_pattern", "mlp_layer_types"):
            if 0 < len(getattr(self, name)) < self.layers:
                raise ValueError(f"{name} should have num_hidden_layers entries")
        return self

    @property
    def family(self) -> str:
        return self.model_type.removesuffix("_text")

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.heads


def decoder_section(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's own keys, over its family's defaults."""
    nested = (config.get(key) for key in ("text_config", "llm_config", "language_config"))
    inner = next((section for section in nested if isinstance(section, dict)), config)
    family = str(inner.get("model_type") or config.get("model_type")).removesuffix("_text")
    defaults = _FAMILY_DEFAULTS.get(family, {})
    if family.startswith("qwen"):
        defaults = _QWEN | defaults
    if isinstance(kinds := inner.get("layers_block_type"), list):
        defaults = defaults | {"num_hidden_layers": len(kinds)}
    if inner is not config:
        shared = ("model_type", "dtype", "torch_dtype", "tie_word_embeddings", "vocab_size")
        inherited = {key: config[key] for key in shared if config.get(key) is not None}
        defaults = _NESTED_DEFAULTS.get(family, {}) | defaults | inherited
    return defaults | inner | ({"sliding_window": None} if family == "llama" else {})

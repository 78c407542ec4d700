"""From a decoder's dimensions to the shape of each layer: its attention and its matrices."""

from berth.checkpoints.dimensions import DecoderDimensions
from berth.checkpoints.shape import (
    AttentionShape,
    LayerShape,
    MatrixRole,
    MatrixShape,
    RecurrentShape,
)
from berth.utils.units import round_up

# The MLP of these families has no gate projection.
_UNGATED_FAMILIES = {
    *("apertus", "arcee", "bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "mpt"),
    *("nemotron", "nemotron_h", "opt", "persimmon", "phi", "starcoder2"),
}
_PATTERN_LAYER_TYPES = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_RECURRENT_LAYER_TYPES = ("linear_attention", "mamba", "conv")
KNOWN_LAYER_TYPES = (*_RECURRENT_LAYER_TYPES, *_PATTERN_LAYER_TYPES.values())
KNOWN_LAYER_TYPES += ("full_attention", "sliding_attention", "chunked_attention")


def get_layer_type(dims: DecoderDimensions, index: int) -> str:
    """Return a layer's type as `layer_types` names it, however the family declares it."""
    if dims.layer_types:
        return dims.layer_types[index]
    if dims.hybrid_override_pattern:
        return _PATTERN_LAYER_TYPES.get(dims.hybrid_override_pattern[index], "attention")
    if dims.full_attention_interval and (index + 1) % dims.full_attention_interval:
        return "linear_attention"
    if dims.attn_layer_period and index % dims.attn_layer_period != dims.attn_layer_offset:
        return "mamba"
    if dims.full_attn_idxs and index not in dims.full_attn_idxs:
        return "mamba" if dims.mamba_heads else "conv"
    if dims.attention_chunk_size and (index + 1) % 4:
        return "chunked_attention"
    pattern = dims.sliding_window_pattern
    period = len(pattern) if isinstance(pattern, str) else pattern  # A string looks like `LLLG`.
    is_sliding = (index + 1) % period != 0 if period else index >= dims.max_window_layers
    return "sliding_attention" if is_sliding else "full_attention"


def build_layer(dims: DecoderDimensions, index: int) -> LayerShape:
    layer_type, hidden = get_layer_type(dims, index), dims.hidden_size
    is_mlp_only = layer_type in ("mlp", "moe")
    attention = recurrence = None
    matrices: list[MatrixShape] = []
    other_params = 2 * hidden + 3 * hidden * dims.hidden_size_per_layer_input
    if layer_type in _RECURRENT_LAYER_TYPES:
        recurrence, matrices = _build_recurrent(dims, layer_type)
        other_params += recurrence.conv_values // max(1, dims.conv_kernel - 1) * dims.conv_kernel
    elif not is_mlp_only and dims.kv_lora_rank:
        attention, matrices = _build_mla(dims)
    elif not is_mlp_only:
        attention, matrices = _build_gqa(dims, layer_type, index)

    # A Nemotron-H layer is either attention, Mamba or an MLP, and never two of them.
    has_mlp = is_mlp_only or dims.family != "nemotron_h"
    if has_mlp and layer_type != "mlp" and _has_experts(dims, index):
        matrices += _build_mlp(dims, "expert", expert_width(dims), dims.num_experts)
        matrices += _build_mlp(dims, "shared_expert", _shared_expert_width(dims))
        other_params += dims.num_experts * hidden  # This is the router.
        other_params += 2 * hidden * dims.moe_latent_size
        if dims.family == "gpt_oss":  # Its experts have biases.
            other_params += dims.num_experts * (2 * expert_width(dims) + hidden)
    elif has_mlp:
        matrices += _build_mlp(dims, "mlp", _dense_width(dims, index))
    return LayerShape(attention, recurrence, tuple(matrices), other_params)


def expert_width(dims: DecoderDimensions) -> int:
    """Return the intermediate size of one routed expert."""
    return dims.moe_intermediate_size or dims.intermediate_size or 4 * dims.hidden_size


def _dense_width(dims: DecoderDimensions, index: int) -> int:
    if dims.family == "granitemoehybrid" and dims.shared_width:
        return dims.shared_width
    width = dims.intermediate_size_mlp or dims.intermediate_size or 4 * dims.hidden_size
    if dims.block_auto_adjust_ff_dim:
        width = int(dims.block_ffn_dim_multiplier * (2 * width // 3))
        return round_up(width, dims.block_multiple_of)
    shares_cache = index >= dims.num_layers - dims.num_kv_shared_layers
    return 2 * width if dims.use_double_wide_mlp and shares_cache else width


def _shared_expert_width(dims: DecoderDimensions) -> int:
    if dims.enable_moe_block or dims.family == "llama4":
        return dims.intermediate_size
    return dims.shared_width or dims.num_shared_experts * expert_width(dims)


def _has_experts(dims: DecoderDimensions, index: int) -> bool:
    if dims.mlp_layer_types:
        return dims.num_experts > 0 and dims.mlp_layer_types[index] != "dense"
    is_dense = index < dims.num_dense_layers or index in dims.mlp_only_layers
    return dims.num_experts > 1 and not is_dense and (index + 1) % (dims.moe_layer_step or 1) == 0


def _build_mlp(
    dims: DecoderDimensions, role: MatrixRole, width: int, count: int = 1
) -> list[MatrixShape]:
    num_up = count if dims.family in _UNGATED_FAMILIES else 2 * count
    outer = (role == "expert" and dims.moe_latent_size) or dims.hidden_size
    up = MatrixShape(role, width, outer, "outputs", num_up)
    return [up, MatrixShape(role, outer, width, "inputs", count)] if width else []


def _build_gqa(
    dims: DecoderDimensions, layer_type: str, index: int
) -> tuple[AttentionShape, list[MatrixShape]]:
    """Build grouped-query attention, which includes multi-head and multi-query attention."""
    size, kv_heads, kv_projections, window = dims.head_size, dims.kv_heads or dims.heads, 2, 0
    if dims.multi_query and not dims.new_decoder_architecture and dims.family != "chatglm":
        kv_heads = 1
    if layer_type == "sliding_attention" and dims.use_sliding_window:
        window = dims.sliding_window
    elif layer_type == "chunked_attention":
        window = dims.attention_chunk_size
    else:  # Gemma 4's full-attention layers have fewer and wider heads.
        size = dims.global_head_dim or size
        if dims.attention_k_eq_v:
            kv_heads, kv_projections = dims.num_global_key_value_heads or kv_heads, 1
    if overrides := dims.per_layer_config.get(index):
        size, kv_heads = overrides.head_dim or size, overrides.num_key_value_heads or kv_heads
    if index >= dims.num_layers - dims.num_kv_shared_layers:
        kv_heads = 0
    hidden, width = dims.hidden_size, dims.heads * size
    matrices = [
        MatrixShape("attention", width, hidden, "outputs", 2 if dims.attn_output_gate else 1),
        MatrixShape("attention", kv_heads * size, hidden, "kv", kv_projections),
        MatrixShape("attention", hidden, width, "inputs"),
    ]
    span, is_chunked = window if window > 0 else None, layer_type == "chunked_attention"
    return AttentionShape(dims.heads, kv_heads, size, size, span, is_chunked), matrices


def _build_mla(dims: DecoderDimensions) -> tuple[AttentionShape, list[MatrixShape]]:
    """Build multi-head latent attention, which caches one latent vector for each token."""
    hidden, heads, rank = dims.hidden_size, dims.heads, dims.kv_lora_rank
    latent_size = rank + dims.qk_rope_head_dim
    query_size = dims.qk_nope_head_dim + dims.qk_rope_head_dim
    kv_size = dims.qk_nope_head_dim + dims.v_head_dim
    matrices = [
        MatrixShape("attention", dims.q_lora_rank + latent_size, hidden, "none"),
        MatrixShape("attention", heads * query_size, dims.q_lora_rank or hidden, "outputs"),
        MatrixShape("attention", heads * kv_size, rank, "outputs"),
        MatrixShape("attention", hidden, heads * dims.v_head_dim, "inputs"),
    ]
    return AttentionShape(heads, 1, latent_size + dims.index_head_dim, 0), matrices


def _build_recurrent(
    dims: DecoderDimensions, layer_type: str
) -> tuple[RecurrentShape, list[MatrixShape]]:
    """Build a Gated DeltaNet, short convolution or Mamba layer."""
    hidden = dims.hidden_size
    if dims.linear_num_value_heads:
        heads = dims.linear_num_key_heads or dims.linear_num_value_heads
        inner = dims.linear_num_value_heads * dims.linear_value_head_dim
        channels = inner + 2 * heads * dims.linear_key_head_dim
        state_values = inner * dims.linear_key_head_dim
        projected = channels + inner + 2 * dims.linear_num_value_heads
    elif layer_type == "conv":
        heads, inner, channels, state_values, projected = hidden, hidden, hidden, 0, 3 * hidden
    else:
        inner = dims.mamba_heads * dims.mamba_head_dim or dims.mamba_expand * hidden
        heads = dims.mamba_heads or inner
        channels = inner + 2 * dims.mamba_groups * dims.mamba_state
        state_values = inner * dims.mamba_state
        projected = channels + inner + dims.mamba_heads
    conv_values = channels * (dims.conv_kernel - 1)
    recurrence = RecurrentShape(heads, conv_values, state_values, dims.mamba_ssm_dtype == "float32")
    in_proj = MatrixShape("recurrent", projected, hidden, "outputs")
    return recurrence, [in_proj, MatrixShape("recurrent", hidden, inner, "inputs")]

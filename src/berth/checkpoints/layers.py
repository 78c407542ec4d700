"""A config's dimensions, laid out as layers of matrices."""

from berth.checkpoints.dimensions import Dimensions
from berth.checkpoints.shape import (
    AttentionShape,
    LayerShape,
    MatrixRole,
    MatrixShape,
    RecurrentShape,
)

# Families whose MLP has two matrices, where the rest have a gate as well.
_UNGATED = {"gpt2", "gpt_neox", "gptj", "gpt_bigcode", "opt", "bloom", "falcon", "phi", "mpt"}
_UNGATED |= {"starcoder2", "nemotron", "nemotron_h", "arcee", "apertus", "persimmon"}
_PATTERN_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
RECURRENT_KINDS = ("linear_attention", "mamba", "conv")
KNOWN_KINDS = (*RECURRENT_KINDS, *_PATTERN_LETTERS.values())
KNOWN_KINDS += ("full_attention", "sliding_attention", "chunked_attention")


def kind_of(dims: Dimensions, index: int) -> str:
    def is_every(period: int) -> bool:
        return (index + 1) % period == 0

    if dims.layer_types:
        return dims.layer_types[index]
    if dims.hybrid_override_pattern:
        return _PATTERN_LETTERS.get(dims.hybrid_override_pattern[index], "attention")
    if dims.full_attention_interval and not is_every(dims.full_attention_interval):
        return "linear_attention"
    if dims.attn_layer_period and index % dims.attn_layer_period != dims.attn_layer_offset:
        return "mamba"
    if dims.full_attn_idxs and index not in dims.full_attn_idxs:
        return "mamba" if dims.mamba_heads else "conv"
    if dims.attention_chunk_size and not is_every(4):
        return "chunked_attention"
    pattern = dims.sliding_window_pattern
    period = len(pattern) if isinstance(pattern, str) else pattern  # as `LLLG`
    slides = not is_every(period) if period else index >= dims.max_window_layers
    return "sliding_attention" if slides else "full_attention"


def build_layer(dims: Dimensions, index: int) -> LayerShape:
    kind = kind_of(dims, index)
    attention = recurrence = None
    matrices: list[MatrixShape] = []
    if kind in RECURRENT_KINDS:
        recurrence, matrices = _recurrent(dims, kind)
    elif kind not in ("mlp", "moe"):
        attention, matrices = _latent(dims) if dims.kv_lora_rank else _grouped(dims, kind, index)

    # Nemotron-H's layers each do one thing.
    mixes_only = dims.family == "nemotron_h" and kind not in ("mlp", "moe")
    routed = not mixes_only and kind != "mlp" and _has_experts(dims, index)
    if routed:
        matrices += _mlp(dims, "expert", expert_width(dims), dims.experts)
        matrices += _mlp(dims, "shared_expert", _shared_width(dims))
    elif not mixes_only:
        matrices += _mlp(dims, "mlp", dense_width(dims))

    plain_weights = 2 * dims.hidden_size + routed * dims.experts * dims.hidden_size
    if recurrence:
        plain_weights += recurrence.conv_values // max(1, dims.conv_kernel - 1) * dims.conv_kernel
    if routed and dims.family == "gpt_oss":  # its experts have biases
        plain_weights += dims.experts * (2 * expert_width(dims) + dims.hidden_size)
    plain_weights += 3 * dims.hidden_size * dims.hidden_size_per_layer_input
    return LayerShape(attention, recurrence, tuple(matrices), plain_weights)


def dense_width(dims: Dimensions) -> int:
    return dims.intermediate_size_mlp or dims.intermediate_size or 4 * dims.hidden_size


def expert_width(dims: Dimensions) -> int:
    return dims.moe_intermediate_size or dims.intermediate_size or 4 * dims.hidden_size


def _shared_width(dims: Dimensions) -> int:
    if dims.enable_moe_block or dims.family == "llama4":
        return dims.intermediate_size
    return dims.shared_width or dims.shared_experts * expert_width(dims)


def _has_experts(dims: Dimensions, index: int) -> bool:
    if dims.mlp_layer_types:
        return bool(dims.experts) and dims.mlp_layer_types[index] != "dense"
    dense = index < dims.dense_layers or index in dims.mlp_only_layers
    return dims.experts > 1 and not dense and (index + 1) % (dims.expert_step or 1) == 0


def _mlp(dims: Dimensions, role: MatrixRole, width: int, count: int = 1) -> list[MatrixShape]:
    ups = 1 if dims.family in _UNGATED else 2
    up = MatrixShape(role, width, dims.hidden_size, "outputs", ups * count)
    return [up, MatrixShape(role, dims.hidden_size, width, "inputs", count)] if width else []


def _grouped(dims: Dimensions, kind: str, index: int) -> tuple[AttentionShape, list[MatrixShape]]:
    size, kv_heads, projections = dims.head_size, dims.kv_heads or dims.heads, 2
    if dims.multi_query and not dims.new_decoder_architecture and dims.family != "chatglm":
        kv_heads = 1
    window = 0
    if kind == "sliding_attention" and (dims.use_sliding_window or dims.family == "mistral"):
        window = dims.sliding_window
    elif kind == "chunked_attention":
        window = dims.attention_chunk_size
    else:  # Gemma 4's full layers have fewer and wider heads
        size = dims.global_head_dim or size
        if dims.attention_k_eq_v:
            kv_heads, projections = dims.num_global_key_value_heads or kv_heads, 1
    if own := dims.per_layer_config.get(index):
        size, kv_heads = own.head_dim or size, own.num_key_value_heads or kv_heads
    if index >= dims.layers - dims.num_kv_shared_layers:
        kv_heads = 0
    hidden, width = dims.hidden_size, dims.heads * size
    matrices = [
        MatrixShape("attention", width, hidden, "outputs", 1 + dims.attn_output_gate),
        MatrixShape("attention", kv_heads * size, hidden, "kv", projections),
        MatrixShape("attention", hidden, width, "inputs"),
    ]
    chunked = kind == "chunked_attention"
    return AttentionShape(
        dims.heads, kv_heads, size, size, max(window, 0) or None, chunked
    ), matrices


def _latent(dims: Dimensions) -> tuple[AttentionShape, list[MatrixShape]]:
    hidden, heads, rank = dims.hidden_size, dims.heads, dims.kv_lora_rank
    cached = rank + dims.qk_rope_head_dim
    query_size = dims.qk_nope_head_dim + dims.qk_rope_head_dim
    matrices = [
        MatrixShape("attention", dims.q_lora_rank + cached, hidden, "none"),
        MatrixShape("attention", heads * query_size, dims.q_lora_rank or hidden, "outputs"),
        MatrixShape(
            "attention", heads * (dims.qk_nope_head_dim + dims.v_head_dim), rank, "outputs"
        ),
        MatrixShape("attention", hidden, heads * dims.v_head_dim, "inputs"),
    ]
    return AttentionShape(heads, 1, cached + dims.index_head_dim, 0), matrices


def _recurrent(dims: Dimensions, kind: str) -> tuple[RecurrentShape, list[MatrixShape]]:
    hidden = dims.hidden_size
    if dims.linear_num_value_heads:
        heads = dims.linear_num_key_heads or dims.linear_num_value_heads
        inner = dims.linear_num_value_heads * dims.linear_value_head_dim
        channels = inner + 2 * heads * dims.linear_key_head_dim
        state_values = inner * dims.linear_key_head_dim
        projected = channels + inner + 2 * dims.linear_num_value_heads
    elif kind == "conv":
        heads, inner, channels, state_values, projected = hidden, hidden, hidden, 0, 3 * hidden
    else:
        inner = dims.mamba_heads * dims.mamba_head_dim or dims.mamba_expand * hidden
        heads = dims.mamba_heads or inner
        channels = inner + 2 * dims.mamba_groups * dims.mamba_state
        state_values = inner * dims.mamba_state
        projected = channels + inner + dims.mamba_heads
    conv_values = channels * (dims.conv_kernel - 1)
    recurrence = RecurrentShape(heads, conv_values, state_values, dims.mamba_ssm_dtype == "float32")
    into = MatrixShape("recurrent", projected, hidden, "outputs")
    return recurrence, [into, MatrixShape("recurrent", hidden, inner, "inputs")]

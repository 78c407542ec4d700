"""How vLLM shards a model's weights, and which tensor-parallel sizes it accepts."""

from dataclasses import dataclass

from berth.checkpoints.shape import LayerShape, MatrixShape, ModelShape
from berth.utils.units import ceil_div, round_up

_VOCAB_PADDING = 64


@dataclass(frozen=True)
class Sharding:
    """The settings that decide the size of the weights on each rank."""

    tp_size: int
    dtype_bytes: int
    expert_parallel: bool
    expert_tile: int  # MXFP4 kernels pad an expert's width to this, and the hidden size to 256.


def layer_bytes(shape: ModelShape, sharding: Sharding) -> list[int]:
    """Return the size of each layer's weights on one rank."""
    sizes = []
    for layer in shape.layers:
        size_bytes = layer.other_params * float(sharding.dtype_bytes)
        for matrix in layer.matrices:
            param_bytes = shape.bytes_per_param(matrix, sharding.dtype_bytes)
            size_bytes += _params_per_rank(shape, layer, matrix, sharding) * param_bytes
        sizes.append(int(size_bytes * shape.layer_scale))
    return sizes


def _params_per_rank(
    shape: ModelShape, layer: LayerShape, matrix: MatrixShape, sharding: Sharding
) -> float:
    tp_size = sharding.tp_size
    if matrix.shard_axis == "none":
        return matrix.num_params
    if matrix.shard_axis == "kv" and layer.attention:  # A KV head is replicated, never split.
        return matrix.num_params / max(1, min(tp_size, layer.attention.kv_heads))
    if matrix.role == "expert" and shape.quantization and shape.quantization.method == "mxfp4":
        num_shards = 1 if sharding.expert_parallel else tp_size
        width = round_up(ceil_div(shape.expert_width, num_shards), sharding.expert_tile)
        return matrix.count * width * round_up(shape.hidden_size, 256) * num_shards / tp_size
    return matrix.num_params / tp_size


def non_layer_bytes(shape: ModelShape, sharding: Sharding, *, is_first: bool, is_last: bool) -> int:
    """Return the size of the embeddings, LM head, encoders and RoPE tables on a stage's rank.

    The first stage has the embedding and the last has the LM head, even if the two are tied.
    """
    num_tables = [is_first, is_last].count(True)
    if shape.tied_embeddings:
        num_tables = min(1, num_tables)
    sharded = num_tables * round_up(shape.vocab_size, _VOCAB_PADDING) * shape.hidden_size
    if is_first:
        sharded += shape.other_embedding_params
    # Every stage builds the multimodal encoders, and some releases do not shard them.
    replicated = shape.encoder_params + shape.rope_values
    return (sharded // sharding.tp_size + replicated) * sharding.dtype_bytes


def default_partition(num_layers: int, num_stages: int) -> list[int]:
    """Return vLLM's layers per stage. The last stage has the sampler, so it gets no remainder."""
    counts = [num_layers // num_stages] * num_stages
    for index in range(num_layers % num_stages):
        counts[-2 - index] += 1
    return counts


def invalid_tp_reason(shape: ModelShape, tp_size: int, expert_parallel: bool) -> str | None:
    """Return why the model cannot be sharded across `tp_size` devices, or None if it can."""
    if tp_size == 1:
        return None
    quantization = shape.quantization
    for layer in dict.fromkeys(shape.layers):
        if attention := layer.attention:
            if attention.heads % tp_size:
                return f"its {attention.heads} attention heads do not divide by {tp_size}"
            if attention.kv_heads % tp_size and tp_size % attention.kv_heads:
                return f"its {attention.kv_heads} KV heads neither divide by {tp_size} nor into it"
        if layer.recurrence and layer.recurrence.heads % tp_size:
            return f"its {layer.recurrence.heads} recurrent heads do not divide by {tp_size}"
        for matrix in layer.matrices:
            if matrix.role == "expert" and (expert_parallel or tp_size > shape.num_experts):
                if shape.num_experts % tp_size:
                    return f"its {shape.num_experts} experts do not divide by {tp_size}"
            elif matrix.shard_axis == "inputs":
                # The column-parallel matrices before this one are sharded along the same width.
                role = matrix.role.replace("_", " ").replace("mlp", "MLP")
                width = f"its {role} width of {matrix.in_features}"
                if matrix.in_features % tp_size:
                    return f"{width} does not divide by {tp_size}"
                if quantization and not matrix.unquantized:
                    method = quantization.method.upper() or "quantization"
                    group = f"{method} group of {quantization.input_multiple}"
                    if matrix.in_features // tp_size % quantization.input_multiple:
                        return f"{width} over {tp_size} is not a multiple of the {group}"
    if round_up(shape.vocab_size, _VOCAB_PADDING) % tp_size:
        return f"its padded vocabulary does not divide by {tp_size}"
    if quantization and quantization.method == "bitsandbytes":
        return "bitsandbytes checkpoints do not support tensor parallelism"
    return None

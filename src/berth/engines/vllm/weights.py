"""How vLLM divides a model's weights, and which divisions it takes."""

from collections.abc import Iterator
from dataclasses import dataclass

from berth.checkpoints.shape import LayerShape, MatrixShape, ModelShape
from berth.utils.units import ceil_div, round_up

_VOCAB_STEP = 64


@dataclass(frozen=True)
class Sharding:
    tensor: int
    dtype_bytes: int
    whole_experts: bool  # expert parallelism
    expert_tile: int  # MXFP4 kernels pad an expert's width to this, and the hidden size to 256


def layer_bytes(shape: ModelShape, layer: LayerShape, sharding: Sharding) -> int:
    """On each rank."""
    size_bytes = layer.other_params * float(sharding.dtype_bytes)
    for matrix in layer.matrices:
        value_bytes = shape.bytes_per_param(matrix, sharding.dtype_bytes)
        size_bytes += _rank_weights(shape, layer, matrix, sharding) * value_bytes
    return int(size_bytes * shape.layer_scale)


def _rank_weights(
    shape: ModelShape, layer: LayerShape, matrix: MatrixShape, sharding: Sharding
) -> float:
    parts = sharding.tensor
    if matrix.shard_axis == "none":
        return matrix.num_params
    if matrix.shard_axis == "kv" and layer.attention:
        return matrix.num_params / max(1, min(parts, layer.attention.kv_heads))
    if matrix.role == "expert" and shape.quantization and shape.quantization.method == "mxfp4":
        cuts = 1 if sharding.whole_experts else parts
        width = round_up(ceil_div(shape.expert_width, cuts), sharding.expert_tile)
        return matrix.count * width * round_up(shape.hidden_size, 256) * cuts / parts
    return matrix.num_params / parts


def outer_bytes(shape: ModelShape, sharding: Sharding, *, first: bool, last: bool) -> int:
    """What a rank holds beside its layers. A tied embedding is on both ends of a pipeline."""
    tables = (first or last) if shape.tied_embeddings else first + last
    values = tables * round_up(shape.vocab_size, _VOCAB_STEP) * shape.hidden_size
    values += first * shape.other_embedding_params
    # Every stage builds the towers, and some versions do not split them.
    values = values // sharding.tensor + shape.encoder_params + shape.rope_values
    return values * sharding.dtype_bytes


def default_stages(layers: int, stages: int) -> list[int]:
    """vLLM gives the remainder to the stages before the last, which also has the sampler."""
    counts = [layers // stages] * stages
    for index in range(layers % stages):
        counts[-2 - index] += 1
    return counts


def obstacles(shape: ModelShape, tensor: int, whole_experts: bool) -> Iterator[str]:
    """Why the model cannot be split so many ways."""
    if tensor == 1:
        return
    scheme = shape.quantization
    for layer in dict.fromkeys(shape.layers):
        if attention := layer.attention:
            if attention.heads % tensor:
                yield f"its {attention.heads} attention heads do not divide by {tensor}"
            if attention.kv_heads % tensor and tensor % attention.kv_heads:
                yield f"its {attention.kv_heads} KV heads neither divide by {tensor} nor into it"
        if layer.recurrence and layer.recurrence.heads % tensor:
            yield f"its {layer.recurrence.heads} recurrent heads do not divide by {tensor}"
        for matrix in layer.matrices:
            if matrix.role == "expert" and (whole_experts or tensor > shape.num_experts):
                if shape.num_experts % tensor:
                    yield f"its {shape.num_experts} experts do not divide by {tensor}"
            elif (
                matrix.shard_axis == "inputs"
            ):  # the matrices before it are cut along the same width
                step = 1 if matrix.unquantized or not scheme else scheme.input_multiple
                part = f"{matrix.role.replace('_', ' ').replace('mlp', 'MLP')} width"
                if matrix.in_features % tensor:
                    yield f"its {part} of {matrix.in_features} does not divide by {tensor}"
                elif scheme and matrix.in_features // tensor % step:
                    yield (
                        f"its {part} of {matrix.in_features} over {tensor} is not a multiple of the "
                        f"{scheme.method.upper()} group of {step}"
                    )
    if round_up(shape.vocab_size, _VOCAB_STEP) % tensor:
        yield f"its padded vocabulary does not divide by {tensor}"
    if scheme and scheme.method == "bitsandbytes":
        yield "bitsandbytes checkpoints cannot be split by tensor"

"""A model's shape from its GGUF headers, read by the conventions of llama.cpp's converter."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from berth.checkpoints.gguf_header import GgufHeader
from berth.checkpoints.shape import (
    MAX_LAYERS,
    AttentionShape,
    LayerShape,
    ModelShape,
    RecurrentShape,
)

# One layer in this many has full attention. Files omit these, since llama.cpp hard-codes them.
_SLIDING_PERIODS = {"gemma2": 2, "gpt-oss": 2, "cohere2": 4, "olmo2": 4, "exaone4": 4, "llama4": 4}
_SLIDING_PERIODS |= {"gemma3n": 5, "gemma3": 6}
_DEFAULT_WINDOWS = {"llama4": 8192}
_FULL_ATTENTION_INTERVALS = {"qwen3next": 4, "qwen35": 4, "qwen35moe": 4}


class _Hyperparameters:
    """The header's keys under the prefix of its architecture, such as `llama.block_count`."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        if not isinstance(family := metadata.get("general.architecture"), str):
            raise ValueError("it has no general.architecture")
        self.family, self._metadata = family, metadata

    def get(self, key: str) -> Any:
        return self._metadata.get(f"{self.family}.{key}")

    def get_int(self, key: str, default: int | None = 0, layer: int | None = None) -> int:
        """Return a count. With a `default` of None, the key must be present and positive.

        For an array with an item for each layer, return the item of `layer`, or else the largest.
        """
        value = self.get(key)
        if isinstance(value, list) and value and all(isinstance(item, int) for item in value):
            if layer is not None and layer >= len(value):
                raise ValueError(f"{self.family}.{key} has fewer entries than there are layers")
            value = max(value) if layer is None else value[layer]
        value = default if value is None else value
        if not isinstance(value, int) or not (1 if default is None else 0) <= value <= 2**31:
            raise ValueError(f"{self.family}.{key} is missing, or is not a plausible number")
        return value


def shape_from_gguf(
    shards: Sequence[GgufHeader], projector: GgufHeader | None = None
) -> ModelShape:
    """Build the shape. Raise ValueError, with a clause about the first shard."""
    params = _Hyperparameters(shards[0].metadata)
    # Multi-token prediction layers only draft tokens, and are not loaded.
    num_stored_layers = params.get_int("block_count", None)
    num_layers = num_stored_layers - params.get_int("nextn_predict_layers")
    if not 0 < num_layers <= num_stored_layers <= MAX_LAYERS:
        raise ValueError(f"it claims {num_layers} layers")

    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    if not tensors:
        raise ValueError("it lists no tensors")
    layer_bytes: Counter[int] = Counter()
    expert_bytes: Counter[int] = Counter()
    embedding_bytes = output_bytes = 0
    for name, tensor in tensors.items():
        if match := re.match(r"blk\.([0-9]{1,6})\.", name):
            layer_bytes[int(match[1])] += tensor.size_bytes
            expert_bytes[int(match[1])] += tensor.size_bytes if "_exps" in name else 0
        elif "token_embd" in name or "position_embd" in name:
            embedding_bytes += tensor.size_bytes
        else:
            output_bytes += tensor.size_bytes

    layers = []
    for index in range(num_layers):
        attention = _read_attention(params, index, num_layers)
        # A Nemotron-H layer has one block, so one with an MLP or experts keeps no state.
        has_one_block = params.family.startswith("nemotron_h")
        is_mlp = has_one_block and params.get_int("feed_forward_length", 0, index)
        recurrence = None if attention or is_mlp else _read_recurrence(params)
        stored, experts = layer_bytes[index], expert_bytes[index]
        layers.append(LayerShape(attention, recurrence, stored_bytes=stored, expert_bytes=experts))
    if "rwkv" not in params.family and not any(x.attention or x.recurrence for x in layers):
        raise ValueError(f"{params.family}.attention.head_count is missing, or is 0")

    embedding = tensors.get("token_embd.weight")
    is_tied = "output.weight" not in tensors
    tied_bytes = embedding.size_bytes if embedding and is_tied else 0
    tokens = shards[0].metadata.get("tokenizer.ggml.tokens")
    num_tokens = len(tokens) if isinstance(tokens, list | range) else 0
    embedding_rows = embedding.shape[1] if embedding and len(embedding.shape) > 1 else 0
    mlp_width = params.get_int("feed_forward_length")
    return ModelShape(
        format="gguf",
        family=params.family,
        context=params.get_int("context_length", None),
        vocab_size=num_tokens or params.get_int("vocab_size") or embedding_rows,
        hidden_size=params.get_int("embedding_length", None),
        layers=tuple(layers),
        tied_embeddings=is_tied,
        mlp_width=mlp_width,
        num_experts=params.get_int("expert_count"),
        active_experts=params.get_int("expert_used_count"),
        expert_width=params.get_int("expert_feed_forward_length", mlp_width),
        is_embedding=params.get_int("pooling_type") > 0 or params.get("attention.causal") is False,
        embedding_bytes=embedding_bytes,
        output_bytes=output_bytes + tied_bytes,
        tied_bytes=tied_bytes,
        projector_bytes=sum(t.size_bytes for t in projector.tensors.values()) if projector else 0,
    )


def _read_attention(params: _Hyperparameters, index: int, num_layers: int) -> AttentionShape | None:
    """Return the attention of one layer, or None if the layer has none."""
    heads = params.get_int("attention.head_count", 0, index)
    kv_heads = params.get_int("attention.head_count_kv", heads, index)
    default_interval = _FULL_ATTENTION_INTERVALS.get(params.family, 0)
    interval = params.get_int("full_attention_interval", default_interval)
    by_interval = int(interval > 0 and (index + 1) % interval > 0)
    is_recurrent = params.get_int("attention.recurrent_layers", by_interval, index)
    if not heads or not kv_heads or is_recurrent:
        return None

    window, sizes = _read_window(params, index), []
    for key in ("attention.key_length", "attention.value_length"):
        size = params.get_int(key, params.get_int("embedding_length") // heads)
        sizes.append(params.get_int(f"{key}_swa", size) if window else size)
    key_size, value_size = sizes
    if params.get_int("attention.key_length_mla") and params.get_int("attention.value_length_mla"):
        value_size = 0  # With MLA, one latent vector serves as both key and value.
    if index >= num_layers - params.get_int("attention.shared_kv_layers"):
        kv_heads = 0
    return AttentionShape(heads, kv_heads, key_size, value_size, window, params.family == "llama4")


def _read_window(params: _Hyperparameters, index: int) -> int | None:
    window = params.get_int("attention.sliding_window", _DEFAULT_WINDOWS.get(params.family, 0))
    key = "attention.sliding_window_pattern"
    if isinstance(params.get(key), list):
        is_sliding = bool(params.get_int(key, 0, index))
    else:
        period = params.get_int(key, _SLIDING_PERIODS.get(params.family, 1)) or 1
        is_sliding = (index + 1) % period != 0
    return window if window and is_sliding else None


def _read_recurrence(params: _Hyperparameters) -> RecurrentShape | None:
    inner_size, state_size = params.get_int("ssm.inner_size"), params.get_int("ssm.state_size")
    channels = inner_size + 2 * params.get_int("ssm.group_count") * state_size
    conv_values = max(0, params.get_int("ssm.conv_kernel") - 1) * channels
    short_conv_positions = max(0, params.get_int("shortconv.l_cache") - 1)
    conv_values += short_conv_positions * params.get_int("embedding_length")
    return RecurrentShape(1, conv_values, inner_size * state_size, True) if conv_values else None

"""A model's shape from its GGUF headers, with the layers that llama.cpp would make of them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from berth.checkpoints.dimensions import MOST_LAYERS
from berth.checkpoints.gguf_header import Header
from berth.checkpoints.shape import AttentionShape, LayerShape, ModelShape, RecurrentShape

# Every so many layers one sees everything. llama.cpp has these built in, where files are silent.
_SLIDING_PERIODS = {"gemma2": 2, "gpt-oss": 2, "cohere2": 4, "olmo2": 4, "exaone4": 4, "llama4": 4}
_SLIDING_PERIODS |= {"gemma3n": 5, "gemma3": 6}
_LLAMA4_CHUNK = 8192
_GATED_DELTA_FAMILIES = ("qwen3next", "qwen35", "qwen35moe")


class _Keys:
    """The metadata under the architecture's own prefix."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.family = metadata.get("general.architecture")
        if not isinstance(self.family, str):
            raise ValueError("it has no general.architecture")

    def raw(self, key: str) -> Any:
        return self._metadata.get(f"{self.family}.{key}")

    def number(self, key: str, default: int | None = 0, layer: int | None = None) -> int:
        """Of an array with an item for each layer, that layer's, or else the largest."""
        value = self.raw(key)
        if isinstance(value, list) and value and all(isinstance(item, int) for item in value):
            if layer is not None and layer >= len(value):
                raise ValueError(f"{self.family}.{key} has fewer entries than there are layers")
            value = max(value) if layer is None else value[layer]
        value = default if value is None else value
        if not isinstance(value, int) or not (default is None) <= value <= 2**31:
            raise ValueError(f"{self.family}.{key} is missing, or is not a plausible number")
        return value


def shape_from_gguf(shards: Sequence[Header], projector: Header | None = None) -> ModelShape:
    """Raises ValueError, with a phrase about the first file."""
    metadata = shards[0].metadata
    keys = _Keys(metadata)
    stored = keys.number("block_count", None)
    count = stored - keys.number("nextn_predict_layers")  # those only draft, and are not loaded
    if not 0 < count <= stored <= MOST_LAYERS:
        raise ValueError(f"it claims {count} layers")

    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    if not tensors:
        raise ValueError("it lists no tensors")
    layer_bytes: Counter[int] = Counter()
    expert_bytes: Counter[int] = Counter()
    embedding_bytes = output_bytes = 0
    for name, tensor in tensors.items():
        if match := re.match(r"blk\.([0-9]{1,6})\.", name):
            layer_bytes[int(match[1])] += tensor.size_bytes
            expert_bytes[int(match[1])] += tensor.size_bytes * ("_exps" in name)
        elif "token_embd" in name or "position_embd" in name:
            embedding_bytes += tensor.size_bytes
        else:
            output_bytes += tensor.size_bytes

    embedding = tensors.get("token_embd.weight")
    tied = "output.weight" not in tensors
    tied_bytes = embedding.size_bytes if embedding and tied else 0
    tokens = metadata.get("tokenizer.ggml.tokens")
    listed = len(tokens) if isinstance(tokens, list | range) else 0
    embedded = embedding.shape[1] if embedding and embedding.shape[1:] else 0
    layers = [
        LayerShape(*_mixer(keys, index, count), (), 0, layer_bytes[index], expert_bytes[index])
        for index in range(count)
    ]
    if not any(layer.attention or layer.recurrence for layer in layers) and "rwkv" not in str(
        keys.family
    ):
        raise ValueError(f"{keys.family}.attention.head_count is missing, or is 0")
    return ModelShape(
        "gguf",
        str(keys.family),
        keys.number("context_length", None),
        listed or keys.number("vocab_size") or embedded,
        keys.number("embedding_length", None),
        tuple(layers),
        tied,
        mlp_width=keys.number("feed_forward_length"),
        num_experts=keys.number("expert_count"),
        active_experts=keys.number("expert_used_count"),
        expert_width=keys.number("expert_feed_forward_length", keys.number("feed_forward_length")),
        is_embedding=keys.number("pooling_type") > 0 or keys.raw("attention.causal") is False,
        embedding_bytes=embedding_bytes,
        output_bytes=output_bytes + tied_bytes,
        tied_bytes=tied_bytes,
        projector_bytes=sum(t.size_bytes for t in projector.tensors.values()) if projector else 0,
    )


def _mixer(
    keys: _Keys, index: int, count: int
) -> tuple[AttentionShape | None, RecurrentShape | None]:
    heads = keys.number("attention.head_count", 0, index)
    kv_heads = keys.number("attention.head_count_kv", heads, index)
    interval = keys.number("full_attention_interval", 4 * (keys.family in _GATED_DELTA_FAMILIES))
    if not heads or not kv_heads or (interval and (index + 1) % interval):
        return None, _recurrence(keys)

    window = _window(keys, index)
    sizes = []
    for key in ("attention.key_length", "attention.value_length"):
        size = keys.number(key, keys.number("embedding_length") // heads)
        sizes.append(keys.number(f"{key}_swa", size) if window else size)
    if keys.number("attention.key_length_mla") and keys.number("attention.value_length_mla"):
        sizes[1] = 0  # the latent is both
    if index >= count - keys.number("attention.shared_kv_layers"):
        kv_heads = 0
    return AttentionShape(
        heads, kv_heads, sizes[0], sizes[1], window, keys.family == "llama4"
    ), None


def _window(keys: _Keys, index: int) -> int | None:
    window = keys.number("attention.sliding_window", _LLAMA4_CHUNK * (keys.family == "llama4"))
    key = "attention.sliding_window_pattern"
    if isinstance(keys.raw(key), list):
        slides = bool(keys.number(key, 0, index))
    else:
        period = keys.number(key, _SLIDING_PERIODS.get(str(keys.family), 1)) or 1
        slides = (index + 1) % period != 0
    return window if window and slides else None


def _recurrence(keys: _Keys) -> RecurrentShape | None:
    inner, state = keys.number("ssm.inner_size"), keys.number("ssm.state_size")
    channels = inner + 2 * keys.number("ssm.group_count") * state
    conv_values = max(0, keys.number("ssm.conv_kernel") - 1) * channels
    conv_values += max(0, keys.number("shortconv.l_cache") - 1) * keys.number("embedding_length")
    return RecurrentShape(1, conv_values, inner * state, True) if conv_values else None

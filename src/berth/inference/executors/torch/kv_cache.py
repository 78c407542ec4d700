"""The KV cache's tensors. Layers of one shape share a tensor, so one call copies their blocks."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from berth.inference.executor_interface import KVCacheSpec
from berth.protocol.engine_limits import BLOCK_SIZE

Pool = KVCacheSpec | Literal["cross"]  # the block pool that a layer's cache is addressed by


class CacheShape(NamedTuple):
    """What layers must have in common to share a tensor."""

    pool: Pool
    num_kv_heads: int
    head_size: int


@dataclass(eq=False)
class LayerKVCache:
    """One layer's keys and values, each [slots, KV heads, head size] once they are allocated."""

    shape: CacheShape
    keys: Tensor
    values: Tensor

    @property
    def sliding_window(self) -> int:
        """The window's length, or 0 if the layer attends to every position."""
        return 0 if self.shape.pool == "cross" else self.shape.pool.sliding_window or 0

    def write(self, slot_mapping: Tensor, keys: Tensor, values: Tensor) -> None:
        self.keys.index_copy_(0, slot_mapping, keys.unflatten(1, self.keys.shape[1:]))
        self.values.index_copy_(0, slot_mapping, values.unflatten(1, self.keys.shape[1:]))


class KVCache:
    """Every layer's cache. Layers are added as the model is recorded, and allocated together."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.layers: list[LayerKVCache] = []
        # Each is [layers, 2, blocks, BLOCK_SIZE, KV heads, head size].
        self._tensors: dict[CacheShape, Tensor] = {}

    @property
    def padding_slot(self) -> int:
        """The slot that padding rows write to, in an extra block that the scheduler never uses."""
        return self.num_blocks * BLOCK_SIZE

    @property
    def specs(self) -> list[KVCacheSpec]:
        pools = dict.fromkeys(layer.shape.pool for layer in self.layers)
        return [pool for pool in pools if pool != "cross"]

    def add_layer(self, shape: CacheShape) -> LayerKVCache:
        self.layers.append(LayerKVCache(shape, torch.empty(0), torch.empty(0)))
        return self.layers[-1]

    def allocate(
        self, dtype: torch.dtype, device: torch.device, num_cross_attn_blocks: int = 0
    ) -> None:
        for shape, num_layers in Counter(layer.shape for layer in self.layers).items():
            num_blocks = num_cross_attn_blocks if shape.pool == "cross" else self.num_blocks + 1
            size = (num_layers, 2, num_blocks, BLOCK_SIZE, shape.num_kv_heads, shape.head_size)
            self._tensors[shape] = tensor = torch.zeros(size, dtype=dtype, device=device)
            layers = (layer for layer in self.layers if layer.shape == shape)
            for layer, keys_and_values in zip(layers, tensor, strict=True):
                layer.keys, layer.values = keys_and_values.flatten(1, 2)

    def copy_blocks(self, spec: KVCacheSpec, sources: Tensor, targets: Tensor) -> None:
        """Copy blocks in every layer of one pool. All are read before any is written."""
        for shape, tensor in self._tensors.items():
            if shape.pool == spec:
                tensor.index_copy_(2, targets, tensor.index_select(2, sources))

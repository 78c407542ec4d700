"""The KV cache's tensors. Layers of one shape share a tensor, so one call copies their blocks."""

from collections import Counter
from collections.abc import Callable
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
    latent_size: int | None = None  # if it is set, a value is the start of its key

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size


@dataclass(eq=False)
class LayerKVCache:
    """One layer's keys and values, each [slots, KV heads, head size] once they are allocated.

    In a latent cache, `values` is the same tensor as `keys`.
    """

    shape: CacheShape
    keys: Tensor
    values: Tensor

    @property
    def sliding_window(self) -> int:
        """The window's length, or 0 if the layer attends to every position."""
        return 0 if self.shape.pool == "cross" else self.shape.pool.sliding_window or 0

    def write(self, slot_mapping: Tensor, keys: Tensor, values: Tensor | None = None) -> None:
        self.keys.index_copy_(0, slot_mapping, keys.unflatten(1, self.keys.shape[1:]))
        if values is not None:
            self.values.index_copy_(0, slot_mapping, values.unflatten(1, self.keys.shape[1:]))


class KVCache:
    """Every layer's cache. Layers are added as the model is recorded, and allocated together."""

    def __init__(self, count_pool_blocks: Callable[[KVCacheSpec], int]) -> None:
        self.count_pool_blocks = count_pool_blocks
        self.layers: list[LayerKVCache] = []
        # Each is [layers, 2, blocks, BLOCK_SIZE, KV heads, head size], with 1 for 2 if latent.
        self._tensors: dict[CacheShape, Tensor] = {}

    def find_padding_slot(self, pool: Pool) -> int:
        """Return where padding rows write: in an extra block that the scheduler never uses."""
        return 0 if pool == "cross" else self.count_pool_blocks(pool) * BLOCK_SIZE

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
            pool, num_parts = shape.pool, 1 if shape.latent_size else 2
            blocks = num_cross_attn_blocks if pool == "cross" else self.count_pool_blocks(pool) + 1
            size = (num_layers, num_parts, blocks, BLOCK_SIZE, shape.num_kv_heads, shape.head_size)
            self._tensors[shape] = tensor = torch.zeros(size, dtype=dtype, device=device)
            layers = (layer for layer in self.layers if layer.shape == shape)
            for layer, parts in zip(layers, tensor.flatten(2, 3), strict=True):
                layer.keys, layer.values = parts[0], parts[-1]

    def copy_blocks(self, spec: KVCacheSpec, sources: Tensor, targets: Tensor) -> None:
        """Copy blocks in every layer of one pool. All are read before any is written."""
        for shape, tensor in self._tensors.items():
            if shape.pool == spec:
                tensor.index_copy_(2, targets, tensor.index_select(2, sources))

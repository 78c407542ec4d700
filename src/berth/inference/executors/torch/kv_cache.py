"""The paged cache's memory. Layers of one shape share a tensor, so a block is copied in one go."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from berth.inference.executor_interface import BLOCK_SIZE, KVCacheSpec

Pool = KVCacheSpec | Literal["cross"]


class Shape(NamedTuple):
    pool: Pool
    heads: int
    head_size: int


@dataclass(eq=False)
class LayerCache:
    shape: Shape
    # Each is [slots, heads, head size], once `Caches.allocate` has run.
    keys: Tensor
    values: Tensor

    @property
    def window(self) -> int:
        """0 if it sees everything."""
        return 0 if self.shape.pool == "cross" else self.shape.pool.sliding_window or 0

    def store(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        self.keys.index_copy_(0, slots, keys.unflatten(1, self.keys.shape[1:]))
        self.values.index_copy_(0, slots, values.unflatten(1, self.keys.shape[1:]))


class Caches:
    def __init__(self, blocks: int, cross_blocks: int) -> None:
        self.blocks = blocks
        self._cross_blocks = cross_blocks
        self.layers: list[LayerCache] = []
        self._tensors: dict[Shape, Tensor] = {}  # [layers, 2, blocks, tokens, heads, head size]

    @property
    def spare_slot(self) -> int:
        """In a block beyond the scheduler's, where the rows that pad a batch write."""
        return self.blocks * BLOCK_SIZE

    @property
    def kinds(self) -> list[KVCacheSpec]:
        pools = dict.fromkeys(layer.shape.pool for layer in self.layers)
        return [pool for pool in pools if pool != "cross"]

    def add(self, shape: Shape) -> LayerCache:
        self.layers.append(LayerCache(shape, torch.empty(0), torch.empty(0)))
        return self.layers[-1]

    def allocate(self, dtype: torch.dtype, device: torch.device) -> None:
        for shape, count in Counter(layer.shape for layer in self.layers).items():
            blocks = self._cross_blocks if shape.pool == "cross" else self.blocks + 1
            size = (count, 2, blocks, BLOCK_SIZE, shape.heads, shape.head_size)
            self._tensors[shape] = tensor = torch.zeros(size, dtype=dtype, device=device)
            own = (layer for layer in self.layers if layer.shape == shape)
            for layer, pair in zip(own, tensor, strict=True):
                layer.keys, layer.values = pair.flatten(1, 2)

    def copy_blocks(self, kind: KVCacheSpec, sources: Tensor, targets: Tensor) -> None:
        """All are read before any is written."""
        for shape, tensor in self._tensors.items():
            if shape.pool == kind:
                tensor.index_copy_(2, targets, tensor.index_select(2, sources))

"""The operations of a model with an encoder. Each stage of that has a tape of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from berth.checkpoints.weight_reader import WeightReader
from berth.inference.executor_interface import BLOCK_SIZE, EncoderStage, KVCacheSpec
from berth.inference.executors.torch.attention import slots_of
from berth.inference.executors.torch.graph_builder import Matrix, Recorder
from berth.inference.executors.torch.kv_cache import Caches, LayerCache, Shape
from berth.inference.executors.torch.tape import Handle, Tape

_TAPS = 3


class _Watched(NamedTuple):
    queries: LayerCache  # of the heads from the first watched to the last
    cross: LayerCache
    heads: Sequence[int]


class EncoderRecorder(Recorder):
    """Its handles hold one encoding at a time, from stage to stage."""

    def __init__(
        self,
        weights: WeightReader,
        caches: Caches,
        dtype: torch.dtype,
        device: torch.device,
        positions: int,
    ) -> None:
        super().__init__(weights, caches, dtype, device)
        self.stages: list[Tape] = []
        self._positions = positions
        self._features = Handle()
        self._cross_slots = torch.empty(0)
        self._watched: list[_Watched] = []

    def load_convolution(self, name: str, outputs: int, inputs: int) -> Matrix:
        weight = self.load_vector(f"{name}.weight", outputs, inputs, _TAPS).flatten(1)
        return Matrix(weight, self.load_vector(f"{name}.bias", outputs), functional.gelu)

    def new_cross_cache(self, heads: int, head_size: int) -> LayerCache:
        return self._caches.add(Shape("cross", heads, head_size))

    def features(self, frames: int, channels: int) -> Handle:
        self.next_stage()
        return self._features

    def next_stage(self) -> None:
        self._recording = Tape()
        self.stages.append(self._recording)

    def end_encoder(self) -> None:
        self._recording = self.tape

    def convolve(
        self, x: Handle, matrix: Matrix, stride: int, *, add: Handle | None = None
    ) -> Handle:
        """As a matrix product, which needs no library of convolutions on any device."""

        def patches(x: Tensor) -> Tensor:
            return functional.pad(x, (0, 0, 1, 1)).unfold(0, _TAPS, stride).flatten(1)

        return self.linear(self._recording.record(patches, x), matrix, add=add)

    def attend_all(self, queries: Handle, keys: Handle, values: Handle, heads: int) -> Handle:
        def attend(*parts: Tensor) -> Tensor:
            q, k, v = (part.unflatten(1, (heads, -1)).transpose(0, 1)[None] for part in parts)
            return functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)

        return self._recording.record(attend, queries, keys, values)

    def store_cross(self, keys: Handle, values: Handle, cache: LayerCache) -> None:
        self._recording.record(lambda *pair: cache.store(self._cross_slots, *pair), keys, values)

    def embed_at_positions(self, table: Matrix, positions: Handle) -> Handle:
        def add(embedded: Tensor, by_position: Tensor) -> Tensor:
            return embedded.add_(by_position.index_select(0, self.batch.positions))

        return self._recording.record(add, self.embed(table), positions)

    def attend_cross(self, queries: Handle, cache: LayerCache, watched: Sequence[int]) -> Handle:
        if watched:  # their queries are kept with the sequence, as its keys and values are
            size, first, count = cache.shape.head_size, watched[0], watched[-1] + 1 - watched[0]
            _, span = self.split(queries, [first * size, count * size])
            self._watched.append(
                _Watched(self.new_cache(KVCacheSpec(), count, size), cache, watched)
            )
            self._append(span, span, self._watched[-1].queries)
        return self._attend(queries, cache)

    def encode(self, stage: EncoderStage, tapes: Sequence[Tape]) -> None:
        if stage.stage_index == 0:
            features = torch.from_numpy(np.ascontiguousarray(stage.features))
            self._features.value = features.to(self._device, self._dtype)
            slots = np.add.outer(np.array(stage.block_ids) * BLOCK_SIZE, range(BLOCK_SIZE))
            self._cross_slots = torch.from_numpy(slots.ravel()[: self._positions]).to(self._device)
        for tape in tapes:
            tape.play()

    def watched_scores(self, row: int, length: int) -> Tensor:
        """For each of the `length` positions of the row's sequence."""
        own, cross = (
            slots_of(reading, reading.starts[row], torch.arange(count, device=self._device))
            for reading, count in (
                (self.batch.readings[KVCacheSpec()], length),
                (self.batch.readings["cross"], self._positions),
            )
        )
        scores = []
        for watched in self._watched:
            for head in watched.heads:
                queries = watched.queries.keys[own, head - watched.heads[0]].float()
                keys = watched.cross.keys[cross, head].float()
                scores.append(queries @ keys.T * keys.shape[1] ** -0.5)
        return torch.stack(scores)

"""Runs an embedding model under PyTorch."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from berth.checkpoints.bert import BertConfig
from berth.checkpoints.weight_reader import WeightReader
from berth.inference.executor_interface import DeviceOutOfMemory
from berth.inference.executors.torch.executor import is_out_of_memory, usable
from berth.inference.executors.torch.graph_builder import Matrix, Recorder
from berth.inference.executors.torch.kv_cache import Caches
from berth.inference.executors.torch.tape import Handle
from berth.models import bert


class _Recorder(Recorder):
    def fill(self, texts: Sequence[Sequence[int]], first_position: int) -> None:
        """Rows lie end to end. Only attention sees them padded, as [texts, longest]."""
        lengths = np.array([len(text) for text in texts])[:, None]
        real = np.arange(lengths.max()) < lengths
        padded = (real.cumsum() - 1).reshape(real.shape)
        arrays = (np.concatenate(texts), real.nonzero()[1] + first_position, padded, real)
        self._tokens, self._positions, self._padded, self._real, self._unpadded = (
            torch.from_numpy(array).to(self._device) for array in (*arrays, np.flatnonzero(real))
        )

    def embed_texts(self, table: Matrix, positions: Handle, types: Handle) -> Handle:
        def embed(by_position: Tensor, by_type: Tensor) -> Tensor:
            return table.weight[self._tokens] + by_position[self._positions] + by_type[0]

        return self._recording.record(embed, positions, types)

    def attend_within(self, queries: Handle, keys: Handle, values: Handle, heads: int) -> Handle:
        def attend(*parts: Tensor) -> Tensor:
            q, k, v = (p[self._padded].unflatten(2, (heads, -1)).transpose(1, 2) for p in parts)
            attended = functional.scaled_dot_product_attention(q, k, v, self._real[:, None, None])
            return attended.transpose(1, 2).flatten(2).flatten(0, 1)[self._unpadded]

        return self._recording.record(attend, queries, keys, values)


class TorchEmbedder:
    def __init__(
        self, folder: Path, config: BertConfig, *, device: str, precision: str, threads: int
    ) -> None:
        torch.set_num_threads(threads)
        self.description = f"PyTorch on {device}"
        self._first_position = config.first_position
        dtype = getattr(torch, precision)
        self._ops = _Recorder(WeightReader(folder), Caches(0, 0), dtype, usable(device))
        self._hidden: Handle = bert.record(config, self._ops)

    @torch.inference_mode()
    def hidden_states(self, texts: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        try:
            self._ops.fill(texts, self._first_position)
            self._ops.tape.play()
            assert self._hidden.value is not None
            return self._hidden.value.float().cpu().numpy()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise DeviceOutOfMemory from error
            raise
        finally:
            self._ops.tape.forget()

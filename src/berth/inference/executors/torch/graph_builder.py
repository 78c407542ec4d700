"""The model's operations in PyTorch. Loading happens at once; computing is recorded on a tape."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from berth.checkpoints.weight_reader import WeightReader
from berth.errors import InputError
from berth.inference.executor_interface import KVCacheSpec
from berth.inference.executors.torch import attention
from berth.inference.executors.torch.batch import Batch
from berth.inference.executors.torch.kv_cache import Caches, LayerCache, Shape
from berth.inference.executors.torch.tape import Handle, Tape


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    activation: Callable[[Tensor], Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        out = functional.linear(x, self.weight, self.bias)
        return self.activation(out) if self.activation else out


class Recorder:
    """Before a tape is played, `batch` is set to its step."""

    batch: Batch

    def __init__(
        self, weights: WeightReader, caches: Caches, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._weights = weights
        self._caches = caches
        self._dtype = dtype
        self._device = device
        self.waits_for_device = False  # in the middle of a step, which no graph can hold
        self.tape = self._recording = Tape()
        self.attend_lone: attention.AttendLone = attention.attend_lone_plainly

    def load_matrix(
        self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False, least_bits: int = 4
    ) -> Matrix:
        def stacked(part: str, *rest: int) -> Tensor:
            parts = [self.load_vector(f"{n}.{part}", size, *rest) for n, size in outputs.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return Matrix(stacked("weight", inputs), stacked("bias") if bias else None)

    def load_biased(
        self, outputs: Mapping[str, int], inputs: int, *, unbiased: str = "", gelu: bool = False
    ) -> Matrix:
        weight = self.load_matrix(outputs, inputs).weight
        biases = [
            weight.new_zeros(size) if name == unbiased else self.load_vector(f"{name}.bias", size)
            for name, size in outputs.items()
        ]
        return Matrix(weight, torch.cat(biases), functional.gelu if gelu else None)

    def load_gated(
        self,
        names: Sequence[str],
        outputs: int,
        inputs: int,
        *,
        bias: bool = False,
        gelu: bool = False,
    ) -> Matrix:
        both = self.load_matrix(dict.fromkeys(names, 2 * outputs // len(names)), inputs, bias=bias)
        gate = partial(functional.gelu, approximate="tanh") if gelu else functional.silu
        return Matrix(both.weight, both.bias, partial(_gated, gate))

    def load_experts(self, names: Sequence[str], inner: int, width: int) -> list[Sequence[Matrix]]:
        return [
            (
                self.load_gated([f"{name}.gate_proj", f"{name}.up_proj"], inner, width),
                self.load_matrix({f"{name}.down_proj": width}, inner),
            )
            for name in names
        ]

    def load_table(self, name: str, rows: int, width: int) -> Handle:
        return Handle(self.load_vector(name, rows, width), is_constant=True)

    def load_scale(self, name: str, size: int, offset: float, factor: float = 1) -> Tensor:
        return ((self.load_vector(name, size).float() + offset) * factor).to(self._dtype)

    def tied_name(self, names: tuple[str, str], outputs: int, inputs: int) -> str | None:
        return self._weights.tied_name(names, outputs, inputs)

    def load_vector(self, name: str, *shape: int) -> Tensor:
        array = self._weights.read(name, *shape)
        if array.dtype.name == "bfloat16":  # PyTorch does not know NumPy's
            stored = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            stored = torch.from_numpy(array.astype(np.float32) if array.itemsize > 4 else array)
        tensor = stored.to(self._device, self._dtype)
        if all(extreme.isfinite() for extreme in tensor.aminmax()):
            return tensor
        if not stored.isfinite().all():
            raise self._weights.not_finite(name)
        raise InputError(
            f"{name} holds values beyond float16. Use --precision bfloat16 or float32."
        )

    def constant(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._device)

    def new_cache(self, kind: KVCacheSpec, heads: int, head_size: int) -> LayerCache:
        return self._caches.add(Shape(kind, heads, head_size))

    def embed(self, table: Matrix) -> Handle:
        return self._recording.record(lambda: table.weight.index_select(0, self.batch.tokens))

    def angles(self, frequencies: Tensor, scale: float) -> Handle:
        # A head's first half turns by minus the sine, so that one product serves both halves.
        signed = torch.cat([-frequencies, frequencies])

        def angles() -> Tensor:
            turned = self.batch.positions[:, None, None] * signed
            return (torch.stack([turned.cos(), turned.sin()]) * scale).to(self._dtype)

        return self._recording.record(angles)

    def linear(self, x: Handle, matrix: Matrix, *, add: Handle | None = None) -> Handle:
        return self._plus(matrix, x, add)

    def _plus(self, function: Callable[[Tensor], Tensor], x: Handle, add: Handle | None) -> Handle:
        if add is None:
            return self._recording.record(function, x)
        return self._recording.record(lambda x, residual: function(x).add_(residual), x, add)

    def mix_experts(
        self,
        x: Handle,
        scores: Handle,
        experts: Sequence[Sequence[Matrix]],
        active: int,
        among_chosen: bool,
        add: Handle,
    ) -> Handle:
        def mix(x: Tensor, scores: Tensor, residual: Tensor) -> Tensor:
            shares, chosen = scores.float().softmax(1).topk(active)
            shares = shares / shares.sum(1, keepdim=True) if among_chosen else shares
            order = chosen.flatten().argsort()
            counts = chosen.flatten().bincount(minlength=len(experts)).tolist()
            results = x.new_empty(len(order), x.shape[1])
            for (gate_up, down), places in zip(experts, order.split(counts), strict=True):
                if len(places):
                    results[places] = down(gate_up(x[places // active]))
            weighted: Tensor = results.unflatten(0, (len(x), active)) * shares[:, :, None]
            return residual + weighted.sum(1).to(x.dtype)

        self.waits_for_device = True
        return self._recording.record(mix, x, scores, add)

    def rms_norm(
        self, x: Handle, weight: Tensor, epsilon: float, *, add: Handle | None = None
    ) -> Handle:
        def rms_norm(x: Tensor) -> Tensor:
            runs = x.unflatten(1, (x.shape[1] // len(weight), len(weight)))
            return functional.rms_norm(runs, weight.shape, weight, epsilon).flatten(1)

        return self._plus(rms_norm, x, add)

    def layer_norm(self, x: Handle, weight: Tensor, bias: Tensor, epsilon: float) -> Handle:
        return self._recording.record(
            lambda x: functional.layer_norm(x, weight.shape, weight, bias, epsilon), x
        )

    def split(self, x: Handle, widths: Sequence[int]) -> list[Handle]:
        def columns(start: int, end: int) -> Handle:
            return self._recording.record(lambda x: x[:, start:end], x)

        ends = accumulate(widths)
        return [columns(end - width, end) for width, end in zip(widths, ends, strict=True)]

    def rotate(self, x: Handle, angles: Handle, head_size: int) -> Handle:
        def rotate(x: Tensor, angles: Tensor) -> Tensor:
            size, heads = angles.shape[-1], x.unflatten(1, (-1, head_size))
            part: Tensor = heads[:, :, :size]
            part = (part * angles[0]).addcmul_(part.roll(size // 2, 2), angles[1])
            return (torch.cat([part, heads[:, :, size:]], 2) if size < head_size else part).flatten(
                1
            )

        return self._recording.record(rotate, x, angles)

    def attend(self, queries: Handle, keys: Handle, values: Handle, cache: LayerCache) -> Handle:
        self._append(keys, values, cache)
        return self._attend(queries, cache)

    def _append(self, keys: Handle, values: Handle, cache: LayerCache) -> None:
        def append(keys: Tensor, values: Tensor) -> None:
            cache.store(self.batch.readings[cache.shape.pool].slots, keys, values)

        self._recording.record(append, keys, values)

    def _attend(self, queries: Handle, cache: LayerCache) -> Handle:
        def attend(queries: Tensor) -> Tensor:
            heads = queries.unflatten(1, (-1, cache.shape.head_size))
            reading = self.batch.readings[cache.shape.pool]
            return attention.attend(heads, cache, reading, self.attend_lone).flatten(1)

        return self._recording.record(attend, queries)

    def output_rows(self, x: Handle) -> Handle:
        return self._recording.record(lambda x: x.index_select(0, self.batch.output_rows), x)


def _gated(activation: Callable[[Tensor], Tensor], both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=1)
    return activation(gate).mul_(up)

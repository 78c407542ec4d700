"""Records the operations that treat each row alone, and have no matrix."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from berth.inference.config import EngineConfig
from berth.inference.executors.cpu import packing
from berth.inference.executors.cpu.inputs import TokenInputs
from berth.inference.executors.cpu.recorder import Buffer, Recorder, get_array
from berth.models.layers import Activation, EmbeddingSpec, NormSpec, ParameterSpec
from berth.models.rope import RopeSpec


class RowOperations(Recorder):
    """Norms, RoPE, elementwise functions, and selections of rows and columns."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._cos_sin: dict[tuple[RopeSpec, TokenInputs], Buffer] = {}

    def add_embeddings(self, x: Buffer, spec: EmbeddingSpec) -> Buffer:
        positions = self._current_inputs.tokens.positions.values
        indices = positions if spec.index == "position" else np.zeros_like(positions)
        table = self._loader.read_embeddings(spec)
        self._current_program.gather_add(x.counter, x.array, indices, table)
        return x

    def norm(self, x: Buffer, spec: NormSpec, residual: Buffer | None = None) -> Buffer:
        out = self._allocate(x.width, x.counter)
        arguments = (*self._loader.read_norm(spec), spec.eps, get_array(residual))
        self._current_program.norm(x.counter, out.array, x.array, *arguments)
        return out

    def multiply(
        self,
        x: Buffer,
        gate: Buffer,
        activation: Activation = Activation.NONE,
        residual: Buffer | None = None,
    ) -> Buffer:
        out = self._allocate(x.width, x.counter)
        arrays = (out.array, x.array, gate.array, get_array(residual))
        self._current_program.multiply(x.counter, *arrays, packing.KERNEL_ACTIVATIONS[activation])
        return out

    def scale(
        self, x: Buffer, factor: float | ParameterSpec, residual: Buffer | None = None
    ) -> Buffer:
        values = (
            self._loader.read_parameter(factor) if isinstance(factor, ParameterSpec) else factor
        )
        row = np.ravel(values).astype(np.float32)
        gate = Buffer(np.broadcast_to(row, (len(x.array), len(row))), x.counter)
        return self.multiply(x, gate, residual=residual)

    def softcap(self, x: Buffer, cap: float) -> Buffer:
        self._current_program.softcap(x.counter, x.array, cap)
        return x

    def take_columns(self, inputs: Sequence[Buffer], columns: Sequence[int]) -> Buffer:
        out = self._allocate(len(columns), inputs[0].counter)
        for x, end in zip(inputs, accumulate(x.width for x in inputs), strict=True):
            ranges = _find_ranges(np.array(columns) - (end - x.width), x.width)
            self._current_program.copy_columns(x.counter, out.array, x.array, ranges)
        return out

    def split(self, x: Buffer, widths: Sequence[int]) -> list[Buffer]:
        return [
            Buffer(x.array[:, end - width : end], x.counter, base=x)
            for width, end in zip(widths, accumulate(widths), strict=True)
        ]

    def apply_rope(self, x: Buffer, spec: RopeSpec) -> Buffer:
        tokens = self._current_inputs.describe_rows(x.counter)
        if (cos_sin := self._cos_sin.get((spec, tokens))) is None:
            frequencies, scale = spec.compute_frequencies(self._config.max_model_len)
            cos_sin = self._cos_sin[spec, tokens] = self._allocate(spec.rotary_size, x.counter)
            arrays = (cos_sin.array, tokens.positions.values, np.array(frequencies, np.float32))
            self._current_program.rope_cos_sin(x.counter, *arrays, scale, *spec.position_scale)
        out, head_size = self._allocate(x.width, x.counter), spec.head_size
        self._current_program.apply_rope(x.counter, out.array, x.array, cos_sin.array, head_size)
        return out

    def select_logits_rows(self, x: Buffer) -> Buffer:
        indices = self._current_inputs.logits_indices
        out = self._allocate(x.width, indices.counter)
        self._current_program.gather(out.counter, out.array, indices.values, x.array)
        return out


def _find_ranges(sources: NDArray[np.int_], width: int) -> NDArray[np.int32]:
    """Join the copies from the columns below `width` into flat (target, source, length) triples."""
    (targets,) = np.nonzero((sources >= 0) & (sources < width))
    sources = sources[targets]
    is_break = (np.diff(targets, prepend=-2) != 1) | (np.diff(sources, prepend=-2) != 1)
    (starts,) = np.nonzero(is_break)
    lengths = np.diff(starts, append=len(targets))
    return np.stack([targets[starts], sources[starts], lengths], axis=1, dtype=np.int32).ravel()

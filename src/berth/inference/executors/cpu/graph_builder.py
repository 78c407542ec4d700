"""Implements a model's operations on the CPU, by recording kernel calls in a `Program`."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from berth.inference.config import EngineConfig
from berth.inference.executor_interface import ForwardBatch
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.attention_operations import AttentionOperations
from berth.inference.executors.cpu.inputs import BatchInputs, KVCacheInputs
from berth.inference.executors.cpu.memory import allocate_lazily
from berth.inference.executors.cpu.placement import start_threads
from berth.inference.executors.cpu.product_operations import ProductOperations
from berth.inference.executors.cpu.recorder import Buffer, Encoder
from berth.inference.executors.cpu.recurrent_operations import RecurrentOperations
from berth.inference.executors.cpu.row_operations import RowOperations
from berth.inference.executors.cpu.weights import load_packed_weights
from berth.inference.executors.loader import Floats
from berth.models.layers import LinearSpec
from berth.models.tracing import collect_layer_specs


class CpuGraphBuilder(ProductOperations, RowOperations, AttentionOperations, RecurrentOperations):
    """Loads a checkpoint, and records its model's forward pass.

    The methods, most of them inherited, implement `berth.models.operations` and compute nothing.
    For example, `Program.norm` is `record_norm` in csrc/record_rows.c, which appends an
    operation, and `run_norm` runs that operation in each step.

    The builder is kept after loading, since it owns what was recorded. To run a batch, call
    `run` and read `output`.
    """

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        start_threads(config.threads)
        specs = collect_layer_specs(self._loader.model, self._loader.draft_head)
        matrices = [spec for spec in specs if isinstance(spec, LinearSpec)]
        self._weights = load_packed_weights(self._loader, matrices, config.precision)
        self.output = self._record_model()

    def _record_model(self) -> Floats:
        output: Floats = self._loader.model.forward(self).array
        return output

    def run(self, batch: ForwardBatch) -> None:
        self.inputs.fill(batch)
        self.program.run()

    def begin_encoder(self, num_frames: int, num_channels: int, num_positions: int) -> Buffer:
        features = _allocate_padded(num_frames, num_channels)
        cross_kv = KVCacheInputs(self.inputs.max_num_tokens, num_positions)
        slot_mapping = np.zeros(num_positions, np.int32)
        self.encoder = Encoder(num_positions, features.array, slot_mapping, cross_kv)
        self._current_inputs = BatchInputs(num_positions, num_positions)
        self._current_inputs.fill_sequences([num_positions])
        self.next_encoder_stage()
        return features

    def next_encoder_stage(self) -> None:
        assert self.encoder
        self._current_program = _kernels.Program(self.instruction_set)
        self.encoder.stages.append(self._current_program)

    def conv1d(self, x: Buffer, spec: LinearSpec, stride: int) -> Buffer:
        """Run a linear layer over overlapping views of the padded frames, with no copy."""
        assert x.base
        windows = sliding_window_view(x.base.array.ravel(), spec.in_features)
        out = _allocate_padded(len(x.array) // stride, spec.output_width)
        return self._record_linear(out, windows[:: stride * x.width], spec, None)

    def end_encoder(self) -> None:
        self._current_program, self._current_inputs = self.program, self.inputs
        self._free_arrays.clear()  # the decoder runs between stages, so it shares no buffer


def _allocate_padded(num_frames: int, width: int) -> Buffer:
    """Allocate frames between two rows of zeros, which are a convolution's padding."""
    counter = np.array([num_frames], np.int32)
    padded = Buffer(allocate_lazily((num_frames + 2, width), np.float32), counter)
    return Buffer(padded.array[1:-1], counter, base=padded)
